"""Copies what a sampler yields into plain ints, strings and lists, and puts those into words.

A sampler may reuse its list, yield views of a whole epoch's order, or yield objects that carry the data itself. So
nothing that it yields is kept.
"""

from collections.abc import Sequence
from typing import Any

from .._text import printable
from . import array_copies
from .layouts import ARRAY, LIST, NUMBER, NUMPY_NUMBER, TENSOR, TEXT, TUPLE, items_of, kind_of
from .snapshot import BATCH_LIMITS

_MAX_PARTS = 8  # of one index, such as (video, frame)
_MAX_DEPTH = 2
_MAX_TEXT = 512
_MAX_RANGE = 2**18
_MAX_LISTED = 64
# A stream's sampler yields None for each sample.
_PLAIN_TYPES = frozenset({int, type(None)})


def copy_indices(indices: Any, *, is_batch: bool) -> object:
    """Return a list with an index for each sample of a batch, or one sample's index. What is unknown becomes None.

    With `batch_size=None`, `is_batch` is False. A list is then still taken for a batch, but a tuple for one index.
    """
    is_plain = type(indices) is list and indices and (type(indices[0]) is int or indices[0] is None)
    if is_plain and _PLAIN_TYPES.issuperset(map(type, indices)):
        return indices.copy()
    if type(indices) is range:
        return None if indices[_MAX_RANGE:] else list(indices)
    kind = kind_of(indices)
    if kind is LIST or (kind is TUPLE and is_batch):
        return [copy_index(index) for index in items_of(indices)]
    if kind is TENSOR or kind is ARRAY:
        return array_copies.read_integers(indices, BATCH_LIMITS)
    return copy_index(indices)


def copy_index(index: Any, depth: int = 0) -> object:
    """Return one sample's index if it is a number, a string or a short sequence of those, and else None."""
    kind = kind_of(index)
    if kind is NUMBER or kind is NUMPY_NUMBER:
        number = index if kind is NUMBER else index.item()
        return None if type(number) is bool and not depth else number  # A list of booleans is a mask.
    if kind is TEXT:
        return str.__str__(index) if str.__len__(index) <= _MAX_TEXT else None
    if kind is TENSOR or kind is ARRAY:
        values = array_copies.read_integers(index, BATCH_LIMITS)
        return None if isinstance(values, list) and len(values) > _MAX_PARTS else values
    if (kind is LIST or kind is TUPLE) and depth < _MAX_DEPTH and len(items := items_of(index)) <= _MAX_PARTS:
        parts = [copy_index(part, depth + 1) for part in items]
        if None not in parts:
            return parts if kind is LIST else tuple(parts)
    return None


def list_indices(indices: Sequence[object]) -> str:
    """Return a printable, bounded list of indices."""
    shown = ", ".join(printable(repr(index), 40) for index in indices[:_MAX_LISTED])
    return f"{shown} and {len(indices) - _MAX_LISTED:,} more" if len(indices) > _MAX_LISTED else shown
