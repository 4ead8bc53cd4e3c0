"""Finds a NaN in any field of a sample."""

import cmath
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._diagnose.files.introspect import is_a
from .fields import fields_of, is_numpy_like

_MAX_DEPTH = 6
_SHORT_LIST = 8
_NEVER_NAN = frozenset({int, bool, str, bytes, type(None)})


class NanPlace(NamedTuple):
    """Where a sample holds NaNs."""

    #: The keys that lead to the field, such as `("target", "boxes")`.
    keys: tuple[object, ...]
    #: The position of the first NaN in that field, and how many the field has.
    position: tuple[int, ...] = ()
    total: int = 1


def find_nan(value: Any, depth: int = 0) -> NanPlace | None:
    """Return the first field that holds a NaN. An infinity is fine, since attention masks are made of them.

    A PIL image is decoded on the way, so a truncated file raises here and not later in the collate function.
    """
    if isinstance(value, Tensor):
        return _find_in_tensor(value)
    if isinstance(value, float):
        return NanPlace(()) if math.isnan(value) else None
    if type(value) not in (tuple, dict, list) and is_numpy_like(value):
        return _find_in_array(value)
    for key, part in _parts(value, depth):
        place = None if type(part) in _NEVER_NAN else find_nan(part, depth + 1)
        if place is not None:
            return place._replace(keys=(key, *place.keys))
    return None


def _parts(value: Any, depth: int) -> Iterable[tuple[object, Any]]:
    if depth > _MAX_DEPTH:
        return ()
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (tuple, list)):
        if len(value) > _SHORT_LIST and type(value[0]) in (int, float):
            with contextlib.suppress(TypeError, OverflowError):
                if not math.isnan(sum(value)):  # This spares a list of token ids the loop.
                    return ()
        return enumerate(value)
    # Any other object inside a sample may be a reference to something vast, such as a tokenizer or the dataset.
    is_graph = hasattr(type(value), "num_nodes")
    if depth == 0 or isinstance(value, Mapping) or dataclasses.is_dataclass(type(value)) or is_graph:
        return fields_of(value).items()
    return ()


def _find_in_tensor(tensor: Tensor) -> NanPlace | None:
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex) or tensor.is_meta:
        return None
    if tensor.is_nested:
        return find_nan(tensor.unbind())
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    # A sum is far faster than `isnan`. It is also NaN if inf meets -inf, and the 8-bit floats have none.
    if dtype.itemsize > 1 and not cmath.isnan(tensor.sum().item()):
        return None
    positions = tensor.isnan().nonzero()
    return NanPlace((), tuple(positions[0].tolist()), len(positions)) if len(positions) else None


def _find_in_array(value: Any) -> NanPlace | None:
    if is_a(value, "PIL.Image", "Image"):
        value.load()
        if value.mode != "F":
            return None
    import numpy as np

    array = np.asarray(value)
    if array.dtype.kind not in "fc" or not array.size or not np.isnan(array.min()):
        return None
    positions = np.argwhere(np.isnan(array))
    return NanPlace((), tuple(positions[0].tolist()), len(positions))
