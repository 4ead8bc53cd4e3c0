"""A row of a table of hints, and the questions that several tables ask."""

from collections.abc import Callable
from typing import NamedTuple

from ..._report.out_of_range import Finding

#: The operators that losses and metrics give labels to as indices.
BY_CLASS = ("gather", "scatter", "scatter_")

_MANY_CALLS = 5
_LONG_RUN = 32


class Hint(NamedTuple):
    name: str
    fits: Callable[[Finding], object]
    text: str  # `message` fills in its fields


def all_bad_are(found: Finding, *values: float) -> bool:
    return any(found.bad == (value, value) for value in values)


def is_one_past(found: Finding) -> bool:
    return all_bad_are(found, found.size)


def has_zero(found: Finding) -> bool:
    return found.good is not None and found.good[0] <= 0


def is_marker(found: Finding) -> bool:
    """A value that usually stands for "no label". Close to the range, 255 is just a number."""
    return all_bad_are(found, -100, -1) or (all_bad_are(found, 255) and found.size < 250)


def may_be_binary_mask(found: Finding) -> bool:
    """Its 255 would be the foreground, which must never be ignored."""
    return found.size <= 2 and all_bad_are(found, 255) and found.good in (None, (0, 0))


def has_run_clean(found: Finding) -> bool:
    return found.clean_calls >= _MANY_CALLS


def counts_up_from(found: Finding) -> int | None:
    if found.survey:
        return found.survey.counts_up_from
    # A lone value rarely matches its place in a long row by chance.
    column = found.position[-1] if found.position else 0
    return int(found.value - column) if column >= _LONG_RUN else None
