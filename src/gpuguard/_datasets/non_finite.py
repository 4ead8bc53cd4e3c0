"""Finds a NaN or an infinity in any field of a sample."""

import cmath
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._diagnose.files.introspect import is_a
from .fields import is_numpy_like, leaves


class Place(NamedTuple):
    """Where a sample holds values that are not finite."""

    #: Whether the first of them is a NaN, and not an infinity.
    is_nan: bool
    #: The position of the first in its field, and how many the field has.
    position: tuple[int, ...] = ()
    total: int = 1
    #: The keys that lead to the field, such as `("target", "boxes")`.
    keys: tuple[object, ...] = ()


def find_non_finite(sample: Any) -> Place | None:
    """Return the first field that holds a NaN or an infinity.

    A PIL image is decoded on the way, so a truncated file raises here and not later in the collate function.
    """
    for keys, leaf in leaves(sample):
        if isinstance(leaf, float):
            place = None if math.isfinite(leaf) else Place(math.isnan(leaf))
        elif isinstance(leaf, Tensor):
            place = _find_in_tensor(leaf)
        else:
            place = _find_in_array(leaf) if is_numpy_like(leaf) else None
        if place is not None:
            return place._replace(keys=(*keys, *place.keys))
    return None


def _find_in_tensor(tensor: Tensor) -> Place | None:
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex) or tensor.is_meta:
        return None
    if tensor.is_nested:
        return find_non_finite(tensor.unbind())
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if dtype.itemsize == 1:  # The 8-bit floats have no sum.
        tensor = tensor.float()
    # A sum is far faster than `isfinite`. It can overflow, which in half precision it often would.
    total = tensor.sum(dtype=torch.float32) if dtype is torch.float16 else tensor.sum()
    if cmath.isfinite(total.item()):
        return None
    positions = (~tensor.isfinite()).nonzero()
    if not len(positions):
        return None
    first = tuple(positions[0].tolist())
    return Place(bool(tensor[first].isnan()), first, len(positions))


def _find_in_array(value: Any) -> Place | None:
    if is_a(value, "PIL.Image", "Image"):
        value.load()
        if value.mode != "F":
            return None
    import numpy as np

    array = np.asarray(value)
    if array.dtype.kind not in "fc" or np.count_nonzero(is_finite := np.isfinite(array)) == array.size:
        return None
    positions = np.argwhere(~is_finite)
    first = tuple(positions[0].tolist())
    return Place(bool(np.isnan(array[first])), first, len(positions))
