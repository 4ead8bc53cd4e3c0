"""Finds the integer arrays among a call's indices, and the axis that each one indexes. The rules are NumPy's.

A call that is wrong in any other way, such as one with too many indices, gives none. CuPy then raises its own error.
"""

import math
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..._findings import kinds
from ..._signals import pass_on_signal
from ..call import RangeCheck
from ..device_array import DeviceArray, current_cupy_stream

#: An index of one of these types gives a view, and CuPy checks it on the host.
BASIC_TYPES = frozenset({slice, int, NoneType, EllipsisType, *(np.dtype(code).type for code in "bhilqBHILQ")})


class DefaultMode(str):
    """Stands in for the default mode of `cupy.put`, so that we can tell it from an explicit `mode="wrap"`."""


class IndexArray(NamedTuple):
    #: A `DeviceArray` or a NumPy array, of integers or of booleans.
    values: Any
    #: None if it indexes the flattened array.
    axis: int | None
    #: The length of that axis.
    size: int

    @property
    def is_mask(self) -> bool:
        return bool(self.values.dtype.kind == "b")

    def range(self) -> RangeCheck:
        return RangeCheck(
            kinds.FLAT_INDEX if self.axis is None else kinds.INDEX, self.values, -self.size, self.size - 1
        )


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
        pass_on_signal(error)
        return None
    return array.astype(np.int64) if is_sequence and not array.size else array


def of_subscript(array: Any, key: Any, *_: object) -> list[IndexArray]:
    """Return the integer arrays and the masks in `array[key]`."""
    # For each index that uses up axes: its values if it is an array, the number of axes, and whether it follows `...`.
    parts: list[tuple[Any, int, bool]] = []
    has_ellipsis = False
    for index in key if isinstance(key, tuple) else (key,):
        if index is Ellipsis:
            if has_ellipsis:
                return []
            has_ellipsis = True
        elif type(index) in BASIC_TYPES:
            parts.append((None, 0 if index is None else 1, has_ellipsis))
        else:
            values = _as_array(index, array)
            if values is None or values.dtype.kind not in "iub":
                return []
            parts.append((values, len(values.shape) if values.dtype.kind == "b" else 1, has_ellipsis))

    axes_in_ellipsis = array.ndim - sum(axes for _values, axes, _follows in parts)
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
    return [IndexArray(values, int(axis) % array.ndim, array.shape[axis])]


# These take the arguments of CuPy's own functions. They accept wrong ones too, which CuPy will then refuse.


def of_take(a: Any, indices: Any = None, axis: Any = None, *_: object, **options: object) -> list[IndexArray]:
    if options.get("mode") in ("wrap", "clip"):
        return []
    # NumPy does not look at the indices if an axis before theirs is empty.
    return [index for index in _along(a, indices, axis) if math.prod(a.shape[: index.axis or 0])]


def of_put(
    a: Any, indices: Any = None, values: Any = (), mode: object = "raise", *_: object, **__: object
) -> list[IndexArray]:
    is_empty = not values if isinstance(values, list | tuple) else getattr(values, "size", 1) == 0
    return _along(a, indices, None) if not is_empty and (mode == "raise" or isinstance(mode, DefaultMode)) else []


def of_take_along_axis(
    a: Any = None, indices: Any = None, axis: Any = None, *_: object, **__: object
) -> list[IndexArray]:
    if getattr(indices, "ndim", None) != (1 if axis is None else a.ndim):
        return []
    found = _along(a, indices, axis)
    if found and axis is not None:
        other_axes = [1 if other == found[0].axis else size for other, size in enumerate(a.shape)]
        return found if select_something([other_axes, indices.shape]) else []
    return found


def of_put_along_axis(
    arr: Any = None, indices: Any = None, values: object = None, axis: Any = None, *_: object, **__: object
) -> list[IndexArray]:
    return of_take_along_axis(arr, indices, axis)


def select_something(shapes: Sequence[Sequence[int]]) -> bool:
    """Return whether index arrays of these shapes select anything together. If not, NumPy does not check them."""
    try:
        return 0 not in np.broadcast_shapes(*shapes)
    except ValueError:
        return False
