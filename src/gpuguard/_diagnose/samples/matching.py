"""Finds the recorded batch and field that a checked tensor was made of.

Neither "the last batch" nor the bare value is evidence: trainers fetch a whole accumulation ahead, and an id column or
an image holds every small number. So the whole tensor is compared. First it is laid over each field in the ways that
loops and models rearrange labels. If none fits, only the values are compared, which allows for filtering, mixup,
concatenation and resizing.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._record import array_copies
from ..._record.recorded_fields import Field
from ..._record.snapshot import Path
from .batch import Batch
from .overlap import USUAL_IGNORE_INDEX, comparable, count_shared, positions_of

_STRONG_EVIDENCE = 4  # Fewer values than these agree by chance too often.
_MIN_AGREEMENT = 0.5  # Masked language modelling replaces some tokens, and a loop may map some labels to others.
_MIN_SHARE_OF_TOKENS = 0.8
_MAX_STRETCH = 32  # How far a model may scale a mask's area, or a loop cut up a batch.
_BATCHES_TO_JUDGE = 32
_VALUES_TO_JUDGE = 2**13
_MAX_POSITIONS = 64


class BadValue(NamedTuple):
    """A finding, as far as the search needs it."""

    value: float
    position: tuple[int, ...]
    shape: tuple[int, ...]
    low: float
    high: float
    ignored: int | None
    #: The checked tensor on the CPU. None for an asynchronous finding, whose tensor is gone.
    tensor: Tensor | None


class Change(NamedTuple):
    """What a loop does to a field's values on their way to the operator."""

    #: It adds this, as in `labels - 1`.
    shift: int = 0
    #: It turns coordinates from 0 to 1 into the cells of a grid of this size.
    grid: int = 0


_UNCHANGED = Change()


class Match(NamedTuple):
    """A recorded field that may be where the bad value came from."""

    batch: Batch
    field: Field
    #: Where the flattened field holds the value. There are several if the order has been lost.
    positions: list[int]
    change: Change
    #: Whether the bad value lies where it would if the tensor were this field.
    is_aligned: bool
    #: The share of the compared values that agree, and how many do.
    agreement: float
    evidence: int

    @property
    def is_strong(self) -> bool:
        return self.evidence >= _STRONG_EVIDENCE


class _Census(NamedTuple):
    """What one field has held in a dataset's latest batches."""

    total: int
    #: How many of the values are the bad one, and how many are out of range.
    equal: int
    outside: int
    #: Whether the field is each sample's own index.
    is_index: bool


class Search:
    def __init__(self, bad: BadValue, batches: Sequence[Batch]) -> None:
        self._bad = bad
        self._batches = batches
        self._count = math.prod(bad.shape)
        self._position = 0
        for index, size in zip(bad.position, bad.shape, strict=True):
            self._position = self._position * size + index
        dtype = torch.float64 if isinstance(bad.value, float) else torch.int64
        self._value = comparable(torch.tensor(bad.value, dtype=dtype, device="cpu"))
        self._checked = None if bad.tensor is None else comparable(bad.tensor, self._value)
        # A gather by label gets its labels clamped, and knows nothing of the -100 in the dataset.
        self._ignored = [number for number in {bad.ignored, USUAL_IGNORE_INDEX} if number not in (None, bad.value)]
        self._censuses: dict[object, _Census] = {}

    def matches(self) -> list[Match]:
        """Return the fields that explain the finding best. If there are several, the evidence cannot choose."""
        matches = self._matches_with(_UNCHANGED)
        if any(match.is_strong for match in matches) or self._value.is_floating_point():
            return matches
        shifted = [match for shift in (-1, 1) for match in self._matches_with(Change(shift=shift))]
        if any(match.is_strong for match in shifted) or not matches:
            return shifted or self._matches_with(Change(grid=int(self._bad.high) + 1))
        # Labels from 1 hold the class count all the time, and that is no fault if the loop subtracts 1.
        fewest = min(self._census(match).outside for match in matches)
        return [match for match in shifted if self._census(match).outside < fewest] or matches

    def _matches_with(self, change: Change) -> list[Match]:
        holders = [
            (batch, field, values)
            for batch in self._batches
            for field in batch.fields.values()
            if (values := self._read(field, change)) is not None
        ]
        aligned = [match for holder in holders if (match := self._align(*holder, change))]
        strong = [match for match in aligned if match.is_strong]
        if strong:
            best = max(match.agreement for match in strong)
            matches = [match for match in strong if match.agreement == best]
            if best == 1:
                return matches
        else:
            matches = [match for match in aligned if self._is_label_field(match)]
            if matches and self._checked is None:
                return matches
        taken = {id(match.field) for match in matches}
        unordered = [self._contain(*holder, change) for holder in holders if id(holder[1]) not in taken]
        return matches + [match for match in unordered if match and self._is_label_field(match)]

    def _read(self, field: Field, change: Change) -> Tensor | None:
        """Return the field's values as the loop would have made them, if the bad value is among them."""
        if not self._count <= _MAX_STRETCH * _MAX_STRETCH * math.prod(field.shape):
            return None
        values = field.tensor()
        if values is None or not values.numel() or values.dtype is torch.bool:
            return None
        if change.grid and not values.is_floating_point():
            return None
        if self._bad.tensor is not None and values.is_floating_point() and self._value.is_floating_point():
            values = values.to(self._bad.tensor.dtype)  # The loop may have rounded them to float16.
        if values.is_floating_point() and not self._value.is_floating_point() and not change.grid:
            # Pixels and features are told from labels by their first few values, at little cost.
            start = values.reshape(-1)[:_MAX_POSITIONS]
            if not torch.equal(start, start.floor()):
                return None
        flat = self._apply(change, values.reshape(-1))
        return flat.reshape(values.shape) if bool((flat == self._value).any()) else None

    def _apply(self, change: Change, flat: Tensor) -> Tensor:
        if change.grid:
            # A whole number among coordinates is the box's class.
            is_class = (flat == flat.floor()) & (flat > 1)
            return (flat.float() * change.grid).long().masked_fill(is_class, USUAL_IGNORE_INDEX)
        flat = comparable(flat, self._value)
        return torch.where(self._is_counted(flat), flat + change.shift, flat) if change.shift else flat

    def _is_counted(self, values: Tensor) -> Tensor:
        return functools.reduce(
            torch.logical_and, [values != number for number in self._ignored], torch.ones_like(values, dtype=torch.bool)
        )

    def _views(self, values: Tensor, batch_size: int, change: Change) -> Iterator[Tensor]:
        """Yield the views of a field that the checked tensor may be, when both are flattened."""
        count = self._count
        if values.numel() == count:
            yield values
            if count > batch_size:  # A language model's labels are moved one to the left, and padded at the end.
                yield values.reshape(-1)[1:]
            if values.dim() == 2:
                yield values.T
        elif values.dim() == 1 and 1 < count < len(values):
            yield from (values[:count], values[1 : count + 1], values[-count:])
        elif values.dim() == 2 and count < values.numel() and count % len(values) == 0:
            width = count // len(values)
            if width > 1:
                yield from (values[:, :width], values[:, 1 : width + 1], values[:, -width:])
            elif self._checked is not None or change.grid:  # One column of a table of categories, or of boxes.
                columns = positions_of(values[self._position], self._value)[:_MAX_POSITIONS]
                yield from (values[:, column] for column in columns.tolist())

    def _align(self, batch: Batch, field: Field, values: Tensor, change: Change) -> Match | None:
        values = values.clone(memory_format=torch.contiguous_format) if values.storage_offset() else values.contiguous()
        best = None
        for view in self._views(values, batch.size, change):
            if self._position >= view.numel():
                continue
            position = _position_in_base(view, self._position)
            if values.reshape(-1)[position] != self._value:
                continue
            agreement, evidence = self._compare_in_order(view.reshape(-1))
            needed = 1 if values.numel() <= batch.size else _MIN_AGREEMENT
            if agreement >= needed and (best is None or agreement > best.agreement):
                best = Match(batch, field, [position], change, True, agreement, evidence)
        return best

    def _compare_in_order(self, flat: Tensor) -> tuple[float, int]:
        if self._checked is None:
            return 1, 1
        checked = self._checked[: len(flat)]
        counted = self._is_counted(checked) & self._is_counted(flat)
        # Masks agree on most of their background by chance, but not on where the bad value is.
        if bool((((checked == self._value) != (flat == self._value)) & counted).any()):
            return 0, 0
        evidence = int(((checked == flat) & counted).sum())
        return evidence / int(counted.sum()), evidence

    def _contain(self, batch: Batch, field: Field, values: Tensor, change: Change) -> Match | None:
        """Return a match if the values of the tensor are among those of the field, or the other way round."""
        flat = values.reshape(-1)
        is_sequences = values.dim() <= 2 and len(flat) > batch.size
        if not _sizes_fit(self._count, len(flat), batch.size, is_sequences):
            return None
        evidence = 0
        if self._checked is not None:
            checked = self._checked[self._is_counted(self._checked)]
            offered = flat[self._is_counted(flat)]
            evidence = count_shared(checked, offered)
            fewest = min(len(checked), len(offered))
            has_slack = is_sequences and int((checked == self._value).sum()) == int((flat == self._value).sum())
            if evidence < (_MIN_SHARE_OF_TOKENS * fewest if has_slack else fewest):
                return None
        elif change != _UNCHANGED:
            return None
        positions = positions_of(flat, self._value)
        # A bad region of a mask has thousands of positions, and one in each row is enough.
        rows = positions if field.is_list or values.dim() < 3 else positions // values[0].numel()
        firsts = torch.cat([positions[:1], positions[1:][rows[1:] != rows[:-1]]])
        if len(firsts) > _MAX_POSITIONS:
            return None
        return Match(batch, field, firsts.tolist(), change, False, 1, evidence)

    def _is_label_field(self, match: Match) -> bool:
        """Return False for a field that holds the value by chance: an index, a size, or pixels."""
        total, equal, outside, is_index = self._census(match)
        return not is_index and 4 * (outside - equal) <= total and (2 * equal <= total or total == 1)

    def _census(self, match: Match) -> _Census:
        key = (match.batch.source.dataset_id, match.field.path, match.change)
        if key not in self._censuses:
            self._censuses[key] = self._take_census(*key)
        return self._censuses[key]

    def _take_census(self, dataset_id: int, path: Path, change: Change) -> _Census:
        is_index = True
        pieces = []
        for batch, values in itertools.islice(history_of(self._batches, dataset_id, path), _BATCHES_TO_JUDGE):
            flat = values.reshape(-1)[:: 1 + values.numel() // _VALUES_TO_JUDGE]
            is_index = is_index and len(flat) == batch.size and flat.tolist() == batch.indices
            pieces.append(self._apply(change, flat))
        joined = torch.cat(pieces)
        counted = joined[self._is_counted(joined)]
        outside = (counted < self._bad.low) | (counted > self._bad.high)
        return _Census(len(joined), int((counted == self._value).sum()), int(outside.sum()), is_index)


def history_of(batches: Sequence[Batch], dataset_id: int, path: Path) -> Iterator[tuple[Batch, Tensor]]:
    """Yield one field's values in each of a dataset's batches."""
    for batch in batches:
        field = batch.fields.get(path) if batch.source.dataset_id == dataset_id else None
        if field is not None and (values := field.tensor()) is not None:
            yield batch, values


def _position_in_base(view: Tensor, position: int) -> int:
    """Return where the contiguous tensor that a view was taken from holds one of the flattened view's values."""
    offset = int(view.storage_offset())
    for size, stride in zip(reversed(view.shape), reversed(view.stride()), strict=True):
        position, index = divmod(position, size)
        offset += index * stride
    return offset


def _sizes_fit(checked: int, offered: int, batch_size: int, is_sequences: bool) -> bool:
    """Return False where the numbers of values rule a field out: one label for each sample is no image."""
    if offered <= batch_size:
        return checked <= 8 * batch_size
    if checked == batch_size:
        return is_sequences and offered <= 2 * batch_size
    return offered <= _MAX_STRETCH * checked and (is_sequences or checked <= _MAX_STRETCH * offered)


def find_batch(tensors: Sequence[Tensor], batches: Sequence[Batch]) -> Batch | None:
    """Return the one batch that has the given CPU tensors as fields. Those that no batch has are passed over."""
    candidates = None
    for tensor in tensors:
        holders = [batch for batch in batches if any(_equals(field, tensor) for field in batch.fields.values())]
        if holders:
            candidates = [batch for batch in holders if candidates is None or batch in candidates]
    if not candidates:
        return None
    newest = candidates[0]
    # A loader that does not shuffle delivers the same batch in every epoch.
    is_repeat = (
        batch.source.dataset_id == newest.source.dataset_id and batch.indices == newest.indices for batch in candidates
    )
    return newest if len(candidates) == 1 or (not newest.source.is_stream and all(is_repeat)) else None


def _equals(field: Field, tensor: Tensor) -> bool:
    count = tensor.numel()
    if math.prod(field.shape) != count or count < (1 if tensor.is_floating_point() else 2):
        return False
    values = field.probe()
    if values is None:
        values = field.tensor()
    else:
        tensor = tensor.reshape(-1)[:: array_copies.probe_step(count)]
    if values is None or (values.is_floating_point() and not tensor.is_floating_point()):
        return False
    return torch.equal(comparable(values.to(tensor.dtype)), comparable(tensor))
