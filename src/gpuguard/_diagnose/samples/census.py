"""What one field has held in a dataset's latest batches. That says how much it means that a tensor agrees with it."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._record.recorded_fields import Field
from .batch import Batch

_MAX_BATCHES = 64
_MAX_VALUES_OF_A_BATCH = 2**12
# More of a field's values than this share are out of range if it holds ids, sizes or pixels, and no labels.
_MAX_SHARE_OUTSIDE = 1 / 4
# A raw id that the loop maps to a class is more common than this, or lies next to the other ids.
_RARE_SHARE = 1 / 48
_RARE_BATCHES = 4
_MIN_GAP = 2
_MIN_GAP_SHARE = 0.1


def history_of(batches: Sequence[Batch], batch: Batch, field: Field) -> Iterator[Field]:
    """Yield a batch's field as each of the batches of the same dataset had it."""
    for other in batches:
        if other.source.dataset_id == batch.source.dataset_id and field.path in other.fields:
            yield other.fields[field.path]


class Census:
    def __init__(self, history: Iterator[Tensor], value: Tensor, low: float, high: float) -> None:
        """Count the values of a field's flat tensors, newest first, for a bad value and the range that it is not in."""
        latest = list(itertools.islice(history, _MAX_BATCHES))
        joined = torch.cat([value[:0], *(flat[:: 1 + len(flat) // _MAX_VALUES_OF_A_BATCH] for flat in latest)])
        self._values, self._counts = torch.cat([joined, value[: int(value not in joined)]]).unique(return_counts=True)
        #: How many values were counted.
        self.total = int(self._counts.sum())
        #: How many of the batches hold the bad value.
        self.holding_batches = sum(value in flat for flat in latest)

        outside = int(self._counts[(self._values < low) | (self._values > high)].sum())
        others = [low, high, *self._values[self._values != value].tolist()]
        gap = min(abs(value.item() - other) for other in others)
        is_rare = outside <= _RARE_SHARE * self.total and self.holding_batches <= _RARE_BATCHES
        #: False for a field that holds the value by chance.
        self.has_labels = outside <= max(1, _MAX_SHARE_OUTSIDE * self.total)
        #: Whether the value lies far from the range, and from all others in the field.
        self.is_far = gap > max(_MIN_GAP, _MIN_GAP_SHARE * (high + 1))
        #: Whether the value is foreign to the field, so that a batch does not hold it by chance.
        self.is_stray = self.has_labels and (self.is_far or is_rare)

    def log_chance(self, values: Tensor) -> float:
        """Return the log of the chance that as many values, drawn from the field, are these."""
        places = torch.searchsorted(self._values, values.contiguous()).clamp(max=len(self._values) - 1)
        counts = self._counts[places].where(self._values[places] == values, 1)
        return float((counts.double() / self.total).log().sum())
