"""Finds the first bad value of an array and surveys the rest, with what tensors and NumPy arrays have in common."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from .._report.out_of_range import Finding, Site, Survey
from .range_check import Bound

_PIECE = 2**17  # elements at a time, so that a huge array needs little extra memory
_RUN = 64  # how far back to look for ids that count upward


def pieces(array: Any, size: int = _PIECE) -> Iterator[Any]:
    """Views that cover the array in order."""
    if math.prod(array.shape) <= size:
        yield array
    elif array.shape[0] == 1:
        yield from pieces(array[0], size)
    else:
        step = max(1, size // math.prod(array.shape[1:]))
        for start in range(0, array.shape[0], step):
            yield from pieces(array[start : start + step], size)


def good_and_bad(values: Any, bound: Bound) -> tuple[Any, Any]:
    """Two masks. The ignored value is in neither. The values must be widened first: as uint8, 156 equals -100."""
    good = (values >= bound.low) & (values <= bound.high)
    if bound.ignored is None:
        return good, ~good
    counted = values != bound.ignored
    return good & counted, ~good & counted


def _extremes(known: tuple[float, float] | None, values: Any) -> tuple[float, float] | None:
    if not len(values):
        return known
    low, high = values.min().item(), values.max().item()
    return (min(known[0], low), max(known[1], high)) if known else (low, high)


def _counts_up_from(array: Any, position: tuple[int, ...]) -> int | None:
    if not position or position[-1] < 2:
        return None
    *row, column = position
    run = array[tuple(row)][max(0, column - _RUN) : column + 1].tolist()
    counts_up = isinstance(run[0], int) and run == list(range(run[0], run[0] + len(run)))
    return run[-1] - column if counts_up else None


def examine(bound: Bound, site: Site, widened: Callable[[Any], Any]) -> Finding | None:
    """The array must be on the host."""
    array = bound.array
    first, seen, count, bad, good, below = 0, 0, 0, None, None, None
    has_ignored = False
    for piece in pieces(array):
        values = widened(piece).reshape(-1)
        is_good, is_bad = good_and_bad(values, bound)
        found = values[is_bad]
        if len(found) and not count:
            first = seen + int(is_bad.nonzero()[0][0])
        seen, count = seen + len(values), count + len(found)
        bad, good = _extremes(bad, found), _extremes(good, values[is_good])
        below = _extremes(below, found[found < 255])
        has_ignored = has_ignored or not (is_good | is_bad).all()
    if bad is None:
        return None

    position: tuple[int, ...] = ()
    for size in reversed(array.shape):
        first, index = divmod(first, size)
        position = (index, *position)
    value = array[position].item()
    survey = Survey(count, bad, good, below and below[1], _counts_up_from(array, position), has_ignored)
    facts = position, tuple(array.shape), bound.low, bound.high, bound.ignored
    return Finding(site, bound.role, int(value) if isinstance(value, bool) else value, *facts, survey=survey)
