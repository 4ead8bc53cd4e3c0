"""Finds an array's first bad value and gathers statistics on the rest, using only what torch and NumPy share."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from .._findings.out_of_range import CallInfo, OutOfRangeFinding, ValueStats
from .call import RangeCheck

# An array is read this many elements at a time, so that a huge one needs little extra memory.
_PIECE_SIZE = 2**17
# How far to look back from a bad value for ids that count upward.
_LONGEST_RUN = 64


def pieces(array: Any, size: int = _PIECE_SIZE) -> Iterator[Any]:
    """Yield views of at most `size` elements that cover the array in order."""
    if math.prod(array.shape) <= size:
        yield array
    elif array.shape[0] == 1:
        yield from pieces(array[0], size)
    else:
        rows = max(1, size // math.prod(array.shape[1:]))
        for start in range(0, array.shape[0], rows):
            yield from pieces(array[start : start + rows], size)


def good_and_bad(values: Any, check: RangeCheck) -> tuple[Any, Any]:
    """Return masks of the good values and of the bad ones. The ignored value is in neither.

    Widen the values first: in a uint8 tensor, 156 compares equal to -100.
    """
    is_good = (values >= check.low) & (values <= check.high)
    if check.ignored is None:
        return is_good, ~is_good
    is_counted = values != check.ignored
    return is_good & is_counted, ~is_good & is_counted


def _extend(extremes: tuple[float, float] | None, values: Any) -> tuple[float, float] | None:
    """Return the smallest and the largest of the extremes so far and of these values."""
    if not len(values):
        return extremes
    smallest = values.min().item()
    largest = values.max().item()
    return (min(extremes[0], smallest), max(extremes[1], largest)) if extremes else (smallest, largest)


def _unravel(flat_index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    position = []
    for size in reversed(shape):
        flat_index, index = divmod(flat_index, size)
        position.append(index)
    return tuple(reversed(position))


def _counts_up_from(array: Any, position: tuple[int, ...]) -> int | None:
    """Return the value at which the row would start, if it counts up by one to this position."""
    if not position or position[-1] < 2:
        return None
    *row, column = position
    run = array[tuple(row)][max(0, column - _LONGEST_RUN) : column + 1].tolist()
    counts_up = isinstance(run[0], int) and run == list(range(run[0], run[0] + len(run)))
    return run[-1] - column if counts_up else None


def _widen_numpy(piece: Any) -> Any:
    return piece if piece.itemsize == 8 else piece.astype("int64")


def examine(check: RangeCheck, call: CallInfo, widen: Callable[[Any], Any] = _widen_numpy) -> OutOfRangeFinding | None:
    """Return the finding for an array on the host, or None if it has no bad value."""
    array = check.array
    elements_read = bad_count = first_bad = 0
    bad = good = bad_below_255 = None
    has_ignored = False
    for piece in pieces(array):
        values = widen(piece).reshape(-1)
        is_good, is_bad = good_and_bad(values, check)
        bad_values = values[is_bad]
        if len(bad_values) and not bad_count:
            first_bad = elements_read + int(is_bad.nonzero()[0][0])
        elements_read += len(values)
        bad_count += len(bad_values)
        bad = _extend(bad, bad_values)
        good = _extend(good, values[is_good])
        bad_below_255 = _extend(bad_below_255, bad_values[bad_values < 255])
        has_ignored = has_ignored or not (is_good | is_bad).all()
    if bad is None:
        return None

    shape = tuple(array.shape)
    position = _unravel(first_bad, shape)
    value = array[position].item()
    if isinstance(value, bool):
        value = int(value)
    largest_below_255 = bad_below_255[1] if bad_below_255 else None
    stats = ValueStats(bad_count, bad, good, largest_below_255, _counts_up_from(array, position), has_ignored)
    return OutOfRangeFinding(
        call, check.kind, value, position, shape, check.low, check.high, check.ignored, stats=stats
    )
