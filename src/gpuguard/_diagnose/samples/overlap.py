"""Compares the values of two tensors whose dtypes, shapes and orders may differ."""

import math

import torch
from torch import Tensor

#: The label that torch's losses ignore unless they are told otherwise.
USUAL_IGNORE_INDEX = -100
# Stands for NaN, which equals nothing, not even itself.
_NAN = -3.0e38
_MAX_BINS = 2**20


def comparable(values: Tensor, other: Tensor | None = None) -> Tensor:
    """Return the values flattened, as int64 or float32, and in the dtype of `other` if that is given."""
    flat = values.reshape(-1)
    if (values if other is None else other).is_floating_point():
        return flat.float().nan_to_num(_NAN, math.inf, -math.inf)
    return flat.long()


def positions_of(flat: Tensor, value: Tensor | float) -> Tensor:
    return (flat == value).nonzero().reshape(-1)


def count_shared(first: Tensor, second: Tensor) -> int:
    """Return how many values the two flat tensors have in common, counting repeats."""
    if not len(first) or not len(second):
        return 0
    both = torch.cat([first, second])
    lowest, highest = (extreme.item() for extreme in both.aminmax())
    # Sorting the two million labels of a batch of masks would take too long.
    is_narrow = not both.is_floating_point() and highest - lowest < min(_MAX_BINS, 8 * len(both))
    bins = both - lowest if is_narrow else both.unique(return_inverse=True)[1]
    size = int(bins.max()) + 1
    counts = [part.bincount(minlength=size) for part in bins.split([len(first), len(second)])]
    return int(torch.minimum(*counts).sum())
