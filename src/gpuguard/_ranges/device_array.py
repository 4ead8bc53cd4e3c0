"""Checks CuPy arrays, and others that describe themselves by `__cuda_array_interface__`."""

import math
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np

from .._cuda import driver
from .._kernel.layout import FORMATS, MAX_RANK, describe
from .._kernel.loader import Kernel
from .range_check import Bound

_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


class DeviceArray:
    def __init__(self, array: Any, interface: dict[str, Any]) -> None:
        if interface.get("mask") is not None:
            raise TypeError("check_targets cannot read a masked array. Fill it with ignore_index first.")
        self._array = array
        self.address, self.shape = interface["data"][0], tuple(interface["shape"])
        self.dtype, self.strides = np.dtype(interface["typestr"]), interface.get("strides")
        # The interface's 1 and 2 are also the driver's handles for the two default streams.
        self.stream = interface.get("stream") or 0
        if self.stream > 2 and type(array).__module__.startswith("cupy"):
            with array.device:  # CuPy names the current device's stream, wherever the array lies
                self.stream = array.__cuda_array_interface__["stream"]
        self.size = math.prod(self.shape)

    @property
    def device(self) -> int:
        known = getattr(getattr(self._array, "device", None), "id", None)
        if isinstance(known, int):
            return known
        return driver.integer("cuPointerGetAttribute", _DEVICE_ORDINAL, c_void_p(self.address))

    def passes(self, bound: Bound, kernel: Kernel) -> bool:
        """Whether the fused kernel, on the array's own stream, vouches for every value."""
        width = self.dtype.itemsize
        aligned = all(offset % width == 0 for offset in (self.address, *(self.strides or ())))
        if kernel.failure or not aligned or not self.dtype.isnative or len(self.shape) > MAX_RANK:
            return False
        strides = self.strides and [stride // width for stride in self.strides]
        facts = describe(
            bound.role, FORMATS[self.dtype.name], self.shape, strides or None, 0, bound.high, bound.ignored
        )
        with driver.inside(driver.primary_context(self.device)):
            if driver.is_capturing(self.stream):
                raise RuntimeError("check_targets waits for the GPU, so call it outside the graph capture.")
            try:
                return kernel.load(self.device).check(self.stream, [(self.address, 0, facts)]) is None
            except Exception as error:
                driver.call("cuStreamSynchronize", c_void_p(self.stream))  # raises an earlier fault
                kernel.give_up(error)
        return False

    def to_numpy(self) -> Any:
        """A copy of the memory that the array spans, viewed with the same strides."""
        steps = [(size - 1) * stride for size, stride in zip(self.shape, self.strides or (), strict=False)]
        before = -sum(step for step in steps if step < 0)
        span = sum(map(abs, steps)) + self.dtype.itemsize if self.strides else self.size * self.dtype.itemsize
        copy = np.empty(span, np.uint8)
        with driver.inside(driver.primary_context(self.device)):
            driver.call("cuStreamSynchronize", c_void_p(self.stream))
            driver.call("cuMemcpyDtoH_v2", c_void_p(copy.ctypes.data), c_void_p(self.address - before), c_size_t(span))
        return np.ndarray(self.shape, self.dtype, copy, before, self.strides or None)
