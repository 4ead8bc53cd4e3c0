"""Looks for an index that is out of range: with the fused kernel first, and on the host once it has seen one."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

from ..._findings import kinds
from ..._findings.out_of_range import CallInfo, OutOfRangeFinding
from ..._kernel.loader import KernelGuard
from ..._torch import frames
from .. import device_array, stats
from ..device_array import DeviceArray
from ..range_check import RangeCheck
from .indices import IndexArray, are_used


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
    return not on_device or (kernel is not None and device_array.are_surely_clean(on_device, kernel))


def _widen(values: Any) -> Any:
    return values if values.itemsize == 8 else values.astype("int64")


def _describe(array: Any) -> str:
    return f"{array.dtype.name} {list(array.shape)}"


def _may_be_labels(finding: OutOfRangeFinding, shape: tuple[int, ...], index_count: int) -> bool:
    """Return True for the places of `probabilities[rows, labels]`, `table[:, labels]` and `eye[labels]`."""
    numbers_the_rows = finding.stats is not None and finding.stats.counts_up_from == 0
    if finding.axis is None or numbers_the_rows:
        return False
    return index_count > 1 or finding.axis > 0 or len(set(shape)) == 1


def find_bad_index(op: str, array: Any, indices: Sequence[IndexArray], caller: FrameType) -> OutOfRangeFinding | None:
    """Copy the indices to the host, and return the first bad value. During a graph capture, use only those there."""
    on_host = []
    for index in indices:
        if not isinstance(index.values, DeviceArray):
            on_host.append(index)
        elif not index.values.is_being_captured():
            on_host.append(index._replace(values=index.values.to_numpy()))
    call = CallInfo(op, frames.line_of(caller), frames.caller_of(caller))
    for index in on_host:
        # NumPy takes an array of no dimensions for a plain integer, which it always checks.
        if index.values.dtype.kind == "b" or not (index.values.ndim == 0 or are_used(on_host)):
            continue
        if finding := stats.examine(_range_of(index), call, _widen):
            tensors = f"array {_describe(array)}, index {_describe(index.values)}, cuda:{array.data.device_id}"
            finding = finding._replace(tensors=tensors, axis=index.axis)
            return finding._replace(in_label_position=_may_be_labels(finding, array.shape, len(indices)))
    return None
