"""Notices that a training loop has reordered a batch's rows, as mixup and sorting by length do.

Data needs no gradient, so `x[order]` leaves no node in the graph. Only the graph's saved tensors can show it.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .overlap import comparable


def is_reordered(data: Sequence[Tensor], fields: Iterable[Tensor | None], batch_size: int) -> bool:
    """Return True if a tensor that the graph took in has the rows of a batch's field, but in another order."""
    delivered = [field for field in fields if field is not None and field.shape[:1] == (batch_size,) and field.numel()]
    for tensor in data:
        alike = [field.to(tensor.dtype) for field in delivered if _may_be_made_of(tensor, field)]
        for summarize in _ROW_SUMMARIES if alike else ():
            rows = summarize(tensor.reshape(batch_size, -1)).tolist()
            orders = [summarize(field.reshape(batch_size, -1)).tolist() for field in alike]
            if rows not in orders and sorted(rows) in map(sorted, orders):
                return True
    return any(_has_picked_rows(tensor, field) for tensor in data for field in delivered)


def _has_picked_rows(tensor: Tensor, field: Tensor) -> bool:
    """Return True if the tensor's rows are some of the field's vectors in an order of their own, as packed ones are."""
    batch_size = len(field)
    is_vectors = tensor.is_floating_point() and field.is_floating_point() and tensor.dim() == 2 and field.dim() > 2
    if not is_vectors or not 1 < tensor.shape[1] == field.shape[-1] or len(tensor) % batch_size:
        return False
    rows = _sums(tensor)
    by_sample = _sums(field.to(tensor.dtype).flatten(0, -2)).reshape(batch_size, -1)
    if not torch.isin(rows, by_sample).all():
        return False
    layouts = (rows.reshape(batch_size, -1), rows.reshape(-1, batch_size).T)  # Batch first, and time first.
    return not any(all(torch.isin(*pair).all() for pair in zip(layout, by_sample, strict=True)) for layout in layouts)


def _may_be_made_of(tensor: Tensor, field: Tensor) -> bool:
    """Return False also where the first axes differ, since the tensor may then be time first."""
    is_castable = tensor.is_floating_point() or not field.is_floating_point()
    return len(tensor) == len(field) and tensor.numel() == field.numel() and is_castable and not tensor.is_complex()


def _sums(rows: Tensor) -> Tensor:
    return comparable(rows).nan_to_num().reshape(rows.shape).double().sum(1)


def _non_finite_counts(rows: Tensor) -> Tensor:
    """These stay the same when the loop scales or normalizes the values."""
    return (~rows.isfinite()).sum(1)


_ROW_SUMMARIES: tuple[Callable[[Tensor], Tensor], ...] = (_sums, _non_finite_counts)
