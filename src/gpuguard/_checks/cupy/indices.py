"""Finds the integer arrays among a call's indices, and the axis that each one indexes. The rules are NumPy's.

A call that is wrong in any other way, such as one with too many indices, gives none. CuPy then raises its own error.
"""

import math
import operator
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..._signals import comes_from_signal_handler
from ..device_array import DeviceArray, current_cupy_stream

#: An index of one of these types gives a view, and CuPy checks it on the host.
BASIC_TYPES = frozenset({slice, int, NoneType, EllipsisType, np.int64, np.int32})


class DefaultMode(str):
    """Stands in for the default mode of `cupy.put`, so that we can tell it from an explicit `mode="wrap"`."""


class IndexArray(NamedTuple):
    #: A `DeviceArray` or a NumPy array, of integers or of booleans.
    values: Any
    #: None if it indexes the flattened array.
    axis: int | None
    #: The length of that axis.
    size: int


def _as_array(index: Any, indexed: Any) -> Any:
    """Return an index as a `DeviceArray` or a NumPy array, or None if CuPy would not take it for an array either."""
    if isinstance(index, cupy.ndarray):
        return DeviceArray.of_cupy(index)
    try:
        interface = getattr(index, "__cuda_array_interface__", None)
        if interface is not None:  # Without a stream of its own, it is read where CuPy is about to read it.
            stream = interface.get("stream") or current_cupy_stream(indexed.data.device_id)
            return DeviceArray(index, {**interface, "stream": stream})
        is_sequence = isinstance(index, list | tuple)
        if is_sequence and index and isinstance(index[0], cupy.ndarray):
            return DeviceArray.of_cupy(cupy.asarray(index))
        array = np.asarray(index)
    except Exception as error:
        if comes_from_signal_handler(error):
            raise
        return None
    return array.astype(np.int64) if is_sequence and not array.size else array


def _is_basic(index: object) -> bool:
    return type(index) in BASIC_TYPES or (isinstance(index, int | np.integer) and not isinstance(index, bool))


def of_subscript(array: Any, key: Any) -> list[IndexArray]:
    """Return the integer arrays and the masks in `array[key]`."""
    # For each index that uses up axes: its values if it is an array, the number of axes, and whether it follows `...`.
    parts: list[tuple[Any, int, bool]] = []
    has_ellipsis = False
    for index in key if isinstance(key, tuple) else (key,):
        if index is Ellipsis:
            if has_ellipsis:
                return []
            has_ellipsis = True
        elif _is_basic(index):
            parts.append((None, 0 if index is None else 1, has_ellipsis))
        else:
            values = _as_array(index, array)
            if values is None or values.dtype.kind not in "iub":
                return []
            parts.append((values, len(values.shape) if values.dtype.kind == "b" else 1, has_ellipsis))

    axes_in_ellipsis = array.ndim - sum(axes for _, axes, _ in parts)
    if axes_in_ellipsis < 0:
        return []
    found = []
    axes_before = 0
    for values, axes, follows_ellipsis in parts:
        axis = axes_before + axes_in_ellipsis if follows_ellipsis else axes_before
        if values is not None:
            found.append(IndexArray(values, axis, array.shape[axis] if axes else 1))
        axes_before += axes
    return found


def _along(array: Any, indices: Any, axis: Any) -> list[IndexArray]:
    values = _as_array(indices, array)
    if values is None or values.dtype.kind not in "iu":
        return []
    if axis is None or array.ndim == 0:
        return [IndexArray(values, 0 if array.ndim == 1 else None, array.size)]
    if not isinstance(axis, int | np.integer) or not -array.ndim <= axis < array.ndim:
        return []
    return [IndexArray(values, operator.index(axis) % array.ndim, array.shape[axis])]


# These have the parameters of CuPy's own functions, so that they take the same arguments.


def of_take(a: Any, indices: Any, axis: Any = None, out: object = None) -> list[IndexArray]:
    # NumPy does not look at the indices if an axis before theirs is empty.
    return [index for index in _along(a, indices, axis) if math.prod(a.shape[: index.axis or 0])]


def of_put(a: Any, indices: Any, values: Any, mode: object = "raise") -> list[IndexArray]:
    if mode != "raise" and not isinstance(mode, DefaultMode):
        return []
    is_empty = not len(values) if isinstance(values, list | tuple) else getattr(values, "size", 1) == 0
    return [] if is_empty else _along(a, indices, None)


def of_take_along_axis(a: Any, indices: Any, axis: Any) -> list[IndexArray]:
    if not isinstance(a, cupy.ndarray) or getattr(indices, "ndim", None) != (1 if axis is None else a.ndim):
        return []
    return [index for index in _along(a, indices, axis) if index.axis is None or _fits_other_axes(a, index)]


def of_put_along_axis(arr: Any, indices: Any, values: object, axis: Any) -> list[IndexArray]:
    return of_take_along_axis(arr, indices, axis)


def of_scatter(a: Any, slices: Any, value: object, op: object) -> list[IndexArray]:
    return of_subscript(a, slices)


def _fits_other_axes(array: Any, index: IndexArray) -> bool:
    other_axes = [1 if axis == index.axis else size for axis, size in enumerate(array.shape)]
    return _broadcast_to_something([other_axes, index.values.shape])


def _broadcast_to_something(shapes: Sequence[Sequence[int]]) -> bool:
    try:
        return 0 not in np.broadcast_shapes(*shapes)
    except ValueError:
        return False


def are_used(indices: Sequence[IndexArray]) -> bool:
    """Return whether index arrays on the host select anything together. If not, NumPy does not check their values."""
    shapes = [
        (int(np.count_nonzero(values)),) if values.dtype.kind == "b" else values.shape for values, _, _ in indices
    ]
    return _broadcast_to_something(shapes)
