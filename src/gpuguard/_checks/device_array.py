"""Reads CuPy's arrays, and others that describe themselves by `__cuda_array_interface__`, with no torch."""

import math
import sys
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from typing import Any, Self

import numpy as np

from .._cuda import driver
from .._kernel import layout
from .._kernel.launcher import Capturing, ForeignContext
from .._kernel.loader import KernelGuard
from .call import RangeCheck

_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


def current_cupy_stream(device: int) -> int:
    """Return the stream on which CuPy works on a device. Its interface names the current device's instead."""
    cuda = sys.modules["cupy"].cuda
    try:
        return int(cuda.get_current_stream(device).ptr)
    except cuda.runtime.CUDARuntimeError:  # CuPy's runtime cannot start, so it has queued nothing anywhere.
        return 0


class DeviceArray:
    def __init__(self, array: Any, interface: dict[str, Any]) -> None:
        if interface.get("mask") is not None:
            raise TypeError("check_targets cannot read a masked array. Fill it with ignore_index first.")
        self._array = array  # This keeps the memory alive.
        self.address = interface["data"][0]
        self.shape = tuple(interface["shape"])
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(interface["typestr"])
        #: In bytes, or None if the array is dense.
        self.strides = interface.get("strides") or None
        # The interface's 1 and 2 stand for the two default streams, as they do in the driver.
        self.stream = interface.get("stream") or 0
        if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
            self.stream = current_cupy_stream(self.device)

    @classmethod
    def of_cupy(cls, array: Any) -> Self:
        """Read a CuPy array's attributes, since its interface can be configured to leave out the stream."""
        strides = None if array.flags.c_contiguous else array.strides
        return cls(array, {"data": (array.data.ptr,), "shape": array.shape, "typestr": array.dtype, "strides": strides})

    @property
    def device(self) -> int:
        index = getattr(getattr(self._array, "device", None), "id", None)
        if isinstance(index, int):
            return index
        return driver.integer("cuPointerGetAttribute", _DEVICE_ORDINAL, c_void_p(self.address))

    def _context(self) -> c_void_p:
        return driver.foreign_context(self.device) or driver.primary_context(self.device)

    def is_being_captured(self) -> bool:
        """Return whether its stream is being captured in a CUDA graph, in which case nothing may wait for it."""
        with driver.inside(self._context()):
            return driver.is_capturing(self.stream)

    def operand(self, check: RangeCheck) -> layout.Operand | None:
        """Return the array as the kernel takes it, or None if the kernel cannot read it."""
        width = self.dtype.itemsize
        is_aligned = all(offset % width == 0 for offset in (self.address, *(self.strides or ())))
        if not (is_aligned and self.dtype.isnative and len(self.shape) <= layout.MAX_RANK):
            return None
        strides = [stride // width for stride in self.strides] if self.strides else None
        element = layout.ELEMENT_TYPES[self.dtype.name]
        low = max(check.low, 0) if self.dtype.kind == "u" else check.low  # The kernel reads a huge uint64 as negative.
        description = layout.describe(
            check.kind.test, check.kind.number, element, self.shape, strides, low, check.high, check.ignored
        )
        return layout.Operand(self.address, 0, description)

    def to_numpy(self) -> Any:
        """Return a copy of all the memory that the array spans, viewed with the same strides."""
        # With a negative stride, some elements lie before the first.
        extents = [(size - 1) * stride for size, stride in zip(self.shape, self.strides or (), strict=False)]
        offset = -sum(extent for extent in extents if extent < 0)
        span = sum(map(abs, extents)) + self.dtype.itemsize if self.strides else self.size * self.dtype.itemsize
        copy = np.empty(span, np.uint8)
        with driver.inside(self._context()):
            if driver.is_capturing(self.stream):
                raise RuntimeError("check_targets waits for the GPU, so call it outside the graph capture.")
            driver.call("cuStreamSynchronize", c_void_p(self.stream))
            driver.call("cuMemcpyDtoH_v2", c_void_p(copy.ctypes.data), c_void_p(self.address - offset), c_size_t(span))
        return np.ndarray(self.shape, self.dtype, copy, offset, self.strides)


def are_surely_clean(checks: Sequence[RangeCheck], kernel: KernelGuard | None) -> bool:
    """Return True if these NumPy arrays and `DeviceArray`s have no bad value. False means that one may have."""
    on_device = [check for check in checks if check.array.size and isinstance(check.array, DeviceArray)]
    on_host = [check for check in checks if check.array.size and not isinstance(check.array, DeviceArray)]
    if any(int(check.array.min()) < check.low or int(check.array.max()) > check.high for check in on_host):
        return False
    return not on_device or (kernel is not None and _passes_kernel(on_device, kernel))


def _passes_kernel(checks: Sequence[RangeCheck], kernel: KernelGuard) -> bool:
    """One launch reads all arrays, on their own device and stream. During a graph capture nothing is launched."""
    first: DeviceArray = checks[0].array
    operands = [check.array.operand(check) for check in checks]
    places = {(check.array.device, check.array.stream) for check in checks}
    if kernel.failure or None in operands or len(operands) > layout.MAX_OPERANDS or len(places) > 1:
        return False
    launcher = kernel.launchers.get(first.device)
    # Loading the kernel syncs, and would create the primary context for a program that works in another.
    if not launcher and (driver.foreign_context(first.device) or first.is_being_captured()):
        return False
    try:
        return (launcher or kernel.load(first.device)).check(first.stream, operands) is None
    except (Capturing, ForeignContext):
        return False
    except Exception as error:
        # If the program had already lost its context, this raises, and the kernel is not to blame.
        with driver.inside(driver.primary_context(first.device)):
            driver.call("cuStreamSynchronize", c_void_p(first.stream))
        kernel.disable(error)
        return False
