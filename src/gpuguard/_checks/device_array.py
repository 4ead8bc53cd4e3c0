"""Reads CuPy's arrays, and others that describe themselves by `__cuda_array_interface__`, for `check_targets`."""

import math
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np

from .._cuda import driver
from .._kernel import layout
from .._kernel.loader import KernelGuard
from .range_check import RangeCheck

_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
# The interface's 1 and 2 stand for the two default streams, as they do in the driver.
_LAST_DEFAULT_STREAM = 2


class DeviceArray:
    def __init__(self, array: Any, interface: dict[str, Any]) -> None:
        if interface.get("mask") is not None:
            raise TypeError("check_targets cannot read a masked array. Fill it with ignore_index first.")
        self._array = array
        self.address = interface["data"][0]
        self.shape = tuple(interface["shape"])
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(interface["typestr"])
        #: In bytes, or None if the array is dense.
        self.strides = interface.get("strides") or None
        self.stream = interface.get("stream") or 0
        if self.stream > _LAST_DEFAULT_STREAM and type(array).__module__.startswith("cupy"):
            with array.device:  # CuPy names the current device's stream, wherever the array lies.
                self.stream = array.__cuda_array_interface__["stream"]

    @property
    def device(self) -> int:
        index = getattr(getattr(self._array, "device", None), "id", None)
        if isinstance(index, int):
            return index
        return driver.integer("cuPointerGetAttribute", _DEVICE_ORDINAL, c_void_p(self.address))

    def is_surely_clean(self, check: RangeCheck, kernel: KernelGuard) -> bool:
        """Return True if the fused kernel can read the array, on the array's own stream, and finds no bad value."""
        width = self.dtype.itemsize
        is_aligned = all(offset % width == 0 for offset in (self.address, *(self.strides or ())))
        is_readable = is_aligned and self.dtype.isnative and len(self.shape) <= layout.MAX_RANK
        if kernel.failure or not is_readable or driver.foreign_context(self.device):
            return False
        strides = [stride // width for stride in self.strides] if self.strides else None
        element = layout.ELEMENT_TYPES[self.dtype.name]
        description = layout.describe(
            check.kind.test, check.kind.number, element, self.shape, strides, check.low, check.high, check.ignored
        )
        with driver.inside(driver.primary_context(self.device)):
            if driver.is_capturing(self.stream):
                raise RuntimeError("check_targets waits for the GPU, so call it outside the graph capture.")
            try:
                launcher = kernel.load(self.device)
                return launcher.check(self.stream, [layout.Operand(self.address, 0, description)]) is None
            except Exception as error:
                # If the program had already lost its context, this raises, and the kernel is not to blame.
                driver.call("cuStreamSynchronize", c_void_p(self.stream))
                kernel.disable(error)
        return False

    def to_numpy(self) -> Any:
        """Return a copy of all the memory that the array spans, viewed with the same strides."""
        # With a negative stride, some elements lie before the first.
        extents = [(size - 1) * stride for size, stride in zip(self.shape, self.strides or (), strict=False)]
        offset = -sum(extent for extent in extents if extent < 0)
        span = sum(map(abs, extents)) + self.dtype.itemsize if self.strides else self.size * self.dtype.itemsize
        copy = np.empty(span, np.uint8)
        with driver.inside(driver.foreign_context(self.device) or driver.primary_context(self.device)):
            driver.call("cuStreamSynchronize", c_void_p(self.stream))
            driver.call("cuMemcpyDtoH_v2", c_void_p(copy.ctypes.data), c_void_p(self.address - offset), c_size_t(span))
        return np.ndarray(self.shape, self.dtype, copy, offset, self.strides)
