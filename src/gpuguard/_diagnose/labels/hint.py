"""A row of a table of hints, and the choice of a row."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

Facts = TypeVar("Facts")


class Hint(NamedTuple, Generic[Facts]):
    """A likely cause: the evidence for it, and what to tell the user."""

    name: str
    #: Returns a true value if the facts point to this cause.
    fits: Callable[[Facts], object]
    #: A template for `str.format`.
    text: str


def first_that_fits(hints: Iterable[Hint[Facts]], facts: Facts, fields: Mapping[str, object]) -> str | None:
    """Return the text of the first hint that fits the facts, with its fields filled in, or None if none fits."""
    for hint in hints:
        if hint.fits(facts):
            return hint.text.format_map(fields).strip()
    return None
