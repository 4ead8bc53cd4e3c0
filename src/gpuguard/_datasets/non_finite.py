"""Finds a NaN or an infinity in any field of a sample."""

import cmath
import math
from typing import Any

import torch
from torch import Tensor

from .._diagnose.files.introspect import is_a
from .bad_sample import BadSample, describe_place
from .fields import is_numpy_like, leaves, show_key

#: The first value that is not finite, its position in its field, and how many the field has.
_Found = tuple[complex, tuple[int, ...], int]


def find_non_finite(index: int, sample: Any) -> BadSample | None:
    """Return the record of the first field that holds a NaN or an infinity.

    A PIL image is decoded on the way, so a truncated file raises here and not later in the collate function.
    """
    for keys, leaf in leaves(sample):
        if isinstance(leaf, Tensor):
            found = _find_in_tensor(leaf)
        elif isinstance(leaf, float):
            found = None if math.isfinite(leaf) else (leaf, (), 1)
        else:
            found = _find_in_array(leaf) if is_numpy_like(leaf) else None
        if found is not None:
            value, position, count = found
            error = "NaN" if cmath.isnan(value) else "infinity"
            error += " in sample" + "".join(f"[{show_key(key)}]" for key in keys) + describe_place(position, count)
            return BadSample(index, position=position, count=count, error=error)
    return None


def _find_in_tensor(tensor: Tensor) -> _Found | None:
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex) or tensor.is_meta:
        return None
    if tensor.is_nested:
        found = next(filter(None, map(_find_in_tensor, tensor.unbind())), None)
        return found and (found[0], (), found[2])
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if dtype.itemsize == 1:  # The 8-bit floats have no sum.
        tensor = tensor.float()
    # A sum is far faster than `isfinite`. It can overflow, which in half precision it often would.
    total = tensor.sum(dtype=torch.float32) if dtype is torch.float16 else tensor.sum()
    return None if cmath.isfinite(total.item()) else _first(tensor, (~tensor.isfinite()).nonzero())


def _find_in_array(value: Any) -> _Found | None:
    if is_a(value, "PIL.Image", "Image"):
        value.load()
        if value.mode != "F":
            return None
    import numpy as np

    array = np.asarray(value)
    if array.dtype.kind not in "fc" or np.count_nonzero(is_finite := np.isfinite(array)) == array.size:
        return None
    return _first(array, np.argwhere(~is_finite))


def _first(values: Any, positions: Any) -> _Found | None:
    if not len(positions):
        return None
    position = tuple(positions[0].tolist())
    return values[position].item(), position, len(positions)
