"""Looks for an index that is out of range: with the fused kernel first, and on the host once it has seen one."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import numpy as np

from ..._findings import kinds
from ..._findings.out_of_range import CallInfo, OutOfRangeFinding
from ..._kernel.loader import KernelGuard
from ..._torch import frames
from .. import stats
from ..device_array import DeviceArray, are_surely_clean
from ..range_check import RangeCheck
from .indices import IndexArray, select_something


def _range_of(index: IndexArray) -> RangeCheck:
    kind = kinds.FLAT_INDEX if index.axis is None else kinds.INDEX
    return RangeCheck(kind, index.values, -index.size, index.size - 1)


def are_surely_valid(indices: Sequence[IndexArray], kernel: KernelGuard | None) -> bool:
    """Return True if no index is out of range. False means that one may be."""
    on_device = []
    for check in (_range_of(index) for index in indices if index.values.dtype.kind != "b" and index.values.size):
        if isinstance(check.array, DeviceArray):
            on_device.append(check)
        elif int(check.array.min()) < check.low or int(check.array.max()) > check.high:
            return False
    return not on_device or (kernel is not None and are_surely_clean(on_device, kernel))


def find_bad_index(op: str, array: Any, indices: Sequence[IndexArray], caller: FrameType) -> OutOfRangeFinding | None:
    """Copy the indices to the host, and return the first bad value. During a graph capture, use only those there."""
    on_host = []
    for index in indices:
        if not isinstance(index.values, DeviceArray):
            on_host.append(index)
        elif not index.values.is_being_captured():
            on_host.append(index._replace(values=index.values.to_numpy()))
    shapes = [(int(np.count_nonzero(each)),) if each.dtype.kind == "b" else each.shape for each, _, _ in on_host]
    call = CallInfo(op, frames.line_of(caller), frames.caller_of(caller))
    for index in on_host:
        values = index.values
        # NumPy takes an array of no dimensions for a plain integer, which it always checks.
        if values.dtype.kind == "b" or (values.ndim and not select_something(shapes)):
            continue
        if finding := stats.examine(
            _range_of(index), call, lambda part: part if part.itemsize == 8 else part.astype("i8")
        ):
            tensors = f"array {array.dtype} {list(array.shape)}, index {values.dtype} {list(values.shape)}"
            return finding._replace(tensors=f"{tensors}, cuda:{array.data.device_id}", axis=index.axis)
    return None
