"""Compares the values of two tensors whose dtypes, shapes and orders may differ."""

import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._record.recorded_fields import Field

#: The label that torch's losses ignore unless they are told otherwise.
USUAL_IGNORE_INDEX = -100
# Stands for NaN, which equals nothing, not even itself.
_NAN = -3.0e38
_MAX_COLUMNS = 256


def comparable(values: Tensor, other: Tensor | None = None) -> Tensor:
    """Return the values flattened, as int64 or float32, and in the dtype of `other` if that is given."""
    flat = values.reshape(-1)
    if (values if other is None else other).is_floating_point():
        return flat.float().nan_to_num(_NAN, math.inf, -math.inf)
    return flat.long()


def positions_of(mask: Tensor) -> Tensor:
    """Return where a flattened mask is true."""
    return mask.reshape(-1).nonzero()[:, 0]


def count_shared(first: Tensor, second: Tensor) -> int:
    """Return how many values the two flat tensors have in common, counting repeats."""
    return (Counter(first.tolist()) & Counter(second.tolist())).total()


def rearrangements(values: Tensor, count: int) -> Iterator[Tensor]:
    """Yield the views of a field that a loop or a model may have made a tensor of so many values from."""
    size = values.numel()
    if size == count:
        yield values
        if values.dim() > 1:
            yield values.transpose(0, 1)  # Time comes first.
            yield values.reshape(-1)[1:]  # A language model moves its labels one to the left, and pads the end.
    elif values.dim() == 2 and count < size and count % len(values) == 0:
        width = count // len(values)
        if width > 1:
            yield from (values[:, :width], values[:, 1 : width + 1], values[:, -width:])
        else:
            yield from values.T[:_MAX_COLUMNS]  # It is one column of a table of categories.


def equals(tensor: Tensor, field: Field) -> bool:
    """Return True if a tensor has a field's values in order, as far as those are recorded."""
    values, step = field.recorded_values()
    if values is None or math.prod(field.shape) != tensor.numel():
        return False
    return torch.equal(comparable(values.to(tensor.dtype)), comparable(tensor.reshape(-1)[::step]))


def is_made_of(tensor: Tensor, field: Field) -> bool:
    """Return True if a tensor is a field or one of its rearrangements, apart from labels that are ignored."""
    values = field.tensor()
    if not tensor.numel() or tensor.is_complex():
        return False
    if values is None:
        return equals(tensor, field)
    if not values.numel() or (values.is_floating_point() and not tensor.is_floating_point()):
        return False
    for view in rearrangements(values, tensor.numel()):
        own = comparable(tensor)[: view.numel()]
        is_counted = own != USUAL_IGNORE_INDEX
        own = own[is_counted]
        if torch.equal(comparable(view.to(tensor.dtype))[is_counted], own):
            # One whole number is no evidence, however often it is repeated.
            return bool(((own != own[:1]) | (own != own.floor())).any())
    return False
