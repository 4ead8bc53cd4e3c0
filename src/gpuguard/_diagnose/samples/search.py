"""What all the ways of tracing a bad value share: the fields that hold it, and the test of strong evidence.

Neither "the last batch" nor the bare value is evidence. Trainers fetch ahead, an id column holds every small number,
and a loop that maps its labels through a table gets values that other samples hold as their raw ids. So a match counts
only if it would hardly come about by chance, in any of the batches that were tried.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._findings.out_of_range import OutOfRangeFinding
from ..._record.recorded_fields import Field
from .batch import Batch, history_of
from .overlap import USUAL_IGNORE_INDEX, comparable

_MAX_BATCHES = 64
_MAX_VALUES_OF_A_BATCH = 2**12
# More of a field's values than this share are out of range if it holds ids, sizes or pixels, and no labels.
_MAX_SHARE_OUTSIDE = 1 / 4
# A raw id that the loop maps to a class is more common than this, or lies next to the other ids.
_RARE_SHARE = 1 / 48
_RARE_BATCHES = 4
_MIN_GAP = 2
_MIN_GAP_SHARE = 0.1
#: Fewer values than these are too few to show that a tensor was made of a field, whatever value they include.
MIN_VALUES = 4
_MAX_CHANCE = 1e-4
# If a tensor has all the values of the only batch in flight, then no other batch is likely to be the true one.
_DOUBT_OF_THE_ONLY_BATCH = 0.02
_VALUES_TO_TELL_FLOATS = 64


class Census:
    """What one field has held in a dataset's latest batches, which says how much it means to agree with it."""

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


class Holder(NamedTuple):
    """A recorded field that holds the bad value."""

    batch: Batch
    field: Field
    #: The field's values in their own shape, as the loop would have passed them on.
    values: Tensor
    #: What the loop would have added to them.
    shift: int = 0


#: A field, and the samples of its batch that may have delivered the bad value.
Match = tuple[Holder, list[int]]


class Search:
    def __init__(
        self, finding: OutOfRangeFinding, tensor: Tensor | None, recorded: Sequence[Batch], flying: list[Batch]
    ) -> None:
        self.finding = finding
        self.recorded = recorded
        self.flying = flying
        self.count = math.prod(finding.shape)
        #: Where the flattened tensor has the bad value.
        self.position = 0
        for index, size in zip(finding.position, finding.shape, strict=True):
            self.position = self.position * size + index
        dtype = torch.float64 if isinstance(finding.value, float) else torch.int64
        self.value = comparable(torch.tensor(finding.value, dtype=dtype, device="cpu"))
        #: The checked tensor, flattened. It is None for an asynchronous finding, whose tensor is gone.
        self.checked = None if tensor is None else comparable(tensor, self.value)
        self.is_of_unknown_step = tensor is None and finding.step is None
        self._dtype = dtype if tensor is None else tensor.dtype
        # A gather by label gets its labels clamped, and knows nothing of the -100 in the dataset.
        self._ignored = {finding.ignored, USUAL_IGNORE_INDEX} - {None, finding.value}
        self._censuses: dict[object, Census] = {}

    def holders(self, batches: Sequence[Batch], shift: int = 0) -> list[Holder]:
        """Return the fields that hold the bad value, once the shift has been added to them."""
        return [
            Holder(batch, field, values, shift)
            for batch in batches
            for field in batch.fields.values()
            if (values := self.read(field.tensor(), shift)) is not None and self.value in values
        ]

    def read(self, values: Tensor | None, shift: int = 0) -> Tensor | None:
        """Return a field's values as the loop would have passed them on, or None if it cannot have."""
        if values is None or not values.numel() or values.dtype is torch.bool:
            return None
        if values.is_floating_point() and self.value.is_floating_point():
            values = values.to(self._dtype)  # The loop may have rounded them to float16.
        elif values.is_floating_point():
            # Pixels and features are told from labels by their first few values, at little cost.
            start = values.reshape(-1)[:_VALUES_TO_TELL_FLOATS]
            if not torch.equal(start, start.floor()):
                return None
        flat = comparable(values, self.value).contiguous()
        return (flat + shift * self.is_counted(flat) if shift else flat).reshape(values.shape)

    def is_counted(self, values: Tensor) -> Tensor:
        """Return False where a value is one that the loss ignores."""
        is_counted = torch.ones_like(values, dtype=torch.bool)
        for number in self._ignored:
            is_counted &= values != number
        return is_counted

    def census(self, batch: Batch, field: Field, shift: int = 0) -> Census:
        key = (batch.source.dataset_id, field.path, shift)
        if key not in self._censuses:
            arrays = (self.read(own.recorded_values()[0], shift) for own in history_of(self.recorded, batch, field))
            counted = (values[self.is_counted(values)] for values in arrays if values is not None)
            self._censuses[key] = Census(counted, self.value, self.finding.low, self.finding.high)
        return self._censuses[key]

    def slots_holding(self, holder: Holder) -> list[int]:
        """Return all the samples that may hold the bad value in a field."""
        return sorted(set().union(*holder.batch.slots_of_values(holder.field, holder.values == self.value)))

    def is_strong(self, batch: Batch, log_chance: float, *, is_whole: bool) -> bool:
        """Return True if an agreement that has this chance is evidence. Each newer batch was one more try at it."""
        tries = _DOUBT_OF_THE_ONLY_BATCH if is_whole and self.flying == [batch] else self.recorded.index(batch) + 1
        return math.log(tries) + log_chance <= math.log(_MAX_CHANCE)

    def was_rewritten(self, batch: Batch) -> bool:
        """Return True if the tensor is one of a batch's fields in order, but the loop has put the bad value in."""
        for field in batch.fields.values():
            values = self.read(field.tensor()) if math.prod(field.shape) == self.count else None
            if self.checked is None or values is None or values.reshape(-1)[self.position] == self.value:
                continue
            # Two arrangements of a mask agree on its background, so that does not count.
            is_telling = self.checked != self.checked.mode().values
            is_telling |= int((~is_telling).sum()) == 1  # All values differ, so none is a background.
            if 2 * int((values.reshape(-1) == self.checked)[is_telling].sum()) >= max(1, int(is_telling.sum())):
                return True
        return False
