"""Copies what a sampler yields into plain ints and lists, and puts those into words.

A sampler may reuse its list, yield views of a whole epoch's order, or yield objects that carry the data itself. So
nothing that it yields is kept.
"""

from collections.abc import Sequence
from typing import Any

from .._torch.private.state import DisableTorchFunction
from .array_copies import Limits, copy_array, copy_tensor, to_integers
from .layouts import items_of, kind_of
from .plain_values import pack
from .snapshot import BATCH_LIMITS, are_all

_ONE_INTEGER = Limits(flat_integers=8, flat_rank=0, other_integers=0, floats=0)
_MAX_INDICES = 2**17
_MAX_LISTED = 64


def pack_indices(indices: Any, is_batch: bool, are_integers: bool) -> bytes:
    """Return what `copy_indices` does, packed."""
    # A stream's sampler yields None for each sample.
    is_list = type(indices) is list and len(indices) <= _MAX_INDICES
    if is_list and (are_integers or are_all(indices, int) or are_all(indices, type(None))):
        return pack(indices)
    return pack(copy_indices(indices, is_batch=is_batch))


def copy_indices(indices: Any, *, is_batch: bool) -> object:
    """Return a list with an index for each sample of a batch, or one sample's index. What is unknown becomes None.

    With `batch_size=None`, `is_batch` is False. A list is then still taken for a batch, but a tuple for one index.
    """
    if type(indices) is range:
        return None if indices[_MAX_INDICES:] else list(indices)
    kind = kind_of(indices)
    with DisableTorchFunction():
        if kind == "list" or (kind == "tuple" and is_batch):
            return [_copy_index(index, _ONE_INTEGER) for index in items_of(indices, _MAX_INDICES)]
        return _copy_index(indices, BATCH_LIMITS)


def _copy_index(index: Any, limits: Limits) -> object:
    """Return an integer, or the integers of an array. Any other key may be the sample's own text, and gives None."""
    kind = kind_of(index)
    if kind in ("number", "numpy number"):
        number = index if kind == "number" else index.item()
        return number if type(number) is int else None  # A list of booleans is a mask.
    if kind in ("tensor", "array"):
        return to_integers((copy_tensor if kind == "tensor" else copy_array)(index, limits))
    return None


def list_indices(indices: Sequence[object]) -> str:
    """Return a bounded list of indices."""
    shown = ", ".join(map(str, indices[:_MAX_LISTED]))
    return f"{shown} and {len(indices) - _MAX_LISTED:,} more" if len(indices) > _MAX_LISTED else shown
