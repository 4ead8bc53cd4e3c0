"""A recorded batch, and which of its samples each of its values belongs to.

A sample's slot is its place among the indices that the loader asked for. An answer is a list of slots, and if there are
several, it could be any of them. A custom collate function may sort, pad, drop or concatenate, so there a row's number
says nothing. But each sample's small fields were noted before it ran, and those can be looked for in the batch.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._record.delivery import Delivery
from ..._record.plain_values import unpack
from ..._record.recorded_fields import Field, read_fields
from ..._record.snapshot import EACH, Path, unpack_samples
from ..files import files
from ..files.wrappers import delivered_indices
from .overlap import USUAL_IGNORE_INDEX, comparable, count_shared, equals, positions_of

_MAX_POSITIONS = 256  # A value that stands in more places shows a mistake in the set-up, and tracing each is slow.
Column = list[Field | None]

_MIN_SHARE = 0.8  # Truncation and masked language modelling change some of the tokens.
_MAX_REPEATS = 4  # How often a function may repeat a sample, as for several crops of it.


class Batch:
    """A delivery, which is decoded as far as it is needed."""

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self.source = delivery.source
        self._asked = unpack(delivery.indices)
        self.is_one_sample = not self.source.collates and type(self._asked) is not list
        #: What `_find_source` has found. It is kept, since a batch may have many bad values.
        self._sources: dict[Field, tuple[Tensor, list[Tensor]] | None] = {}

    @functools.cached_property
    def fields(self) -> dict[Path, Field]:
        return read_fields(self.delivery.leaves, self.delivery.large)

    @functools.cached_property
    def indices(self) -> list[int | None]:
        """Return the index in each slot. It is None for a stream's, and for one that is not known."""
        asked = [self._asked] if self.is_one_sample else self._asked if isinstance(self._asked, list) else []
        if self.is_one_sample or (asked and not self.source.is_stream):
            return delivered_indices(self.source.dataset(), asked)  # `skip_bad` may have put in another sample.
        # A stream's last batch may be short.
        if self.source.has_custom_collate:
            return [None] * len(self.noted_samples or asked)
        shapes = (field.shape for field in self.fields.values() if not field.is_list)
        return [None] * next((shape[0] for shape in shapes if shape), len(asked))

    @property
    def size(self) -> int:
        """Return the number of samples, or 0 if nothing tells."""
        return len(self.indices)

    @functools.cached_property
    def noted_samples(self) -> list[dict[Path, Field]]:
        """Return the fields of each slot's sample as a custom collate function got it, or nothing if unknown."""
        if not self.source.has_custom_collate or not self.delivery.samples or self._has_unknown_order:
            return []
        samples = [read_fields(leaves) for leaves in unpack_samples(self.delivery.samples)]
        is_unpaired = isinstance(self._asked, list) and not self.source.is_stream and len(self._asked) != len(samples)
        return [] if is_unpaired else samples

    @functools.cached_property
    def _noted_columns(self) -> list[Column]:
        """Return each field of the noted samples, across all of them."""
        paths = dict.fromkeys(path for sample in self.noted_samples for path in sample)
        return [[sample.get(path) for sample in self.noted_samples] for path in paths]

    @functools.cached_property
    def _has_unknown_order(self) -> bool:
        """Return True if the dataset got all indices at once. HDF5 and many databases then sort them."""
        if self.source.is_stream or self.is_one_sample:
            return False
        dataset = self.source.dataset()
        if dataset is None:
            return self.source.reads_batches or not self.source.collates
        return files.has_unknown_order(dataset, "__getitems__" if self.source.collates else "__getitem__")

    def slots_of_value(self, field: Field, position: int) -> list[int]:
        """Return the samples that may have given the value at a position of a flattened field.

        The list is empty if the collate function made the value itself, as padding for example.
        """
        if self.noted_samples:
            return self._slots_by_notes(field, position)
        # The default collate function transposes the samples' lists, so there an item is no row.
        is_transposed = field.is_list and self.source.collates
        row = None if is_transposed or field.row_count != self.size else field.row_at(position)
        return self.slots_of_row(row, self.size)

    def _slots_by_notes(self, field: Field, position: int) -> list[int]:
        if field not in self._sources:
            self._sources[field] = _find_source(self._noted_columns, field)
        row = None if field in self._joined_fields else field.row_at(position)
        if (source := self._sources[field]) is None:
            # The function made the numbers itself. If they are tokens, a row may be a time step, or pack several texts.
            may_be_tokens = len(field.shape) == 2 and field.shape[1] > 1 and not field.is_list
            return self.slots_of_row(None if may_be_tokens else row, field.row_count)

        flat, rows = source
        sizes = torch.tensor(list(map(len, rows)), device="cpu")
        holders: list[int] = torch.repeat_interleave(sizes)[torch.cat(rows) == flat[position]].unique().tolist()
        if len(holders) > 1:
            return sorted(set(self.slots_of_row(row, field.row_count)).intersection(holders)) or holders
        return holders

    @functools.cached_property
    def _joined_fields(self) -> list[Field]:
        """Return the fields whose rows may be the samples' objects or tokens, and not the samples themselves."""
        counts = ([own.row_count if own else 0 for own in column] for column in self._noted_columns)
        totals = {sum(rows) for rows in counts if max(rows) > 1}
        return [field for field in self.fields.values() if not field.is_list and field.row_count in totals]

    def slots_of_values(self, field: Field, is_wanted: Tensor) -> list[list[int]]:
        """Return `slots_of_value` for each place at which a mask over the field's recorded values is true."""
        positions = positions_of(is_wanted) * field.recorded_values()[1]
        if self.size == 1 or (field.shape[:1] == (self.size,) and not field.is_list):
            # A mask's bad region has thousands of positions, and the first in each row is enough.
            rows = positions // (math.prod(field.shape) // self.size)
            positions = positions[rows != torch.cat([rows[:1] - 1, rows[:-1]])]
        if len(positions) > _MAX_POSITIONS:
            return [list(range(self.size))]
        return [self.slots_of_value(field, position) for position in positions.tolist()]

    def slots_of_row(self, row: int | None, row_count: int) -> list[int]:
        """Return the samples that one of so many rows may be. If the row is None or nothing tells, that is all of them.

        Each field that has one row for each noted sample narrows them down to those whose own values are in that row.
        """
        everyone = list(range(self.size))
        if row is None or row >= row_count or self.is_one_sample or self._has_unknown_order:
            return everyone
        if not self.source.has_custom_collate:
            return [row]
        slots = set(everyone)
        for field in self.fields.values():
            if field.row_count == row_count and not field.is_list and field not in self._joined_fields:
                for column in self._noted_columns:
                    # A second row shows that the first did not fit by chance.
                    if (fitting := _in_corner(field, column, row)) and _in_corner(field, column, row - 1):
                        slots &= fitting
        return sorted(slots) or everyone

    def carried(self, slot: int) -> dict[str, object]:
        """Return a sample's own fields that are one string or one number, by their paths, such as `mask.path`."""
        if self.source.has_custom_collate and not self.is_one_sample:
            own = _columns(self.noted_samples[slot], 1) if self.noted_samples else {}
            return {name: items[0] for name, items in own.items()}
        return {name: items[slot] for name, items in self._columns.items()}

    @functools.cached_property
    def _columns(self) -> dict[str, list[object]]:
        return {} if self._has_unknown_order else _columns(self.fields, self.size)

    def key_of(self, field: Field) -> str | int | None:
        """Return the `key` with which `audit` would find a field in the dataset's samples, if that is certain."""
        path = tuple(step for step in field.path if step != EACH)
        is_in_target_dict = len(path) == 2 and path[0] == 1 and type(path[1]) is str
        if not self.source.has_custom_collate:
            return path[-1] if len(path) == 1 or is_in_target_dict else None
        samples = self.noted_samples
        # A collate function may return the fields in any order, so only a name can be trusted.
        return path[-1] if path and type(path[-1]) is str and samples and path in samples[0] else None


def history_of(batches: Sequence[Batch], batch: Batch, field: Field) -> Iterator[Field]:
    """Yield a batch's field as each of the batches of the same dataset had it."""
    for other in batches:
        if other.source.dataset_id == batch.source.dataset_id and field.path in other.fields:
            yield other.fields[field.path]


def _columns(fields: dict[Path, Field], rows: int) -> dict[str, list[object]]:
    """Return the fields that have one string or one number for each of so many rows."""
    columns: dict[str, list[object]] = {}
    for path, field in fields.items():
        items: list[object] = list(field.texts())
        if not items and math.prod(field.shape) == rows and (values := field.tensor()) is not None:
            items = values.reshape(-1).tolist()
        if len(items) == rows:
            columns[".".join(map(str, path))] = items
    return columns


def _find_source(columns: Sequence[Column], field: Field) -> tuple[Tensor, list[Tensor]] | None:
    """Return a field's values, and for each sample the values that they were made of. All are flattened."""
    if (values := field.tensor()) is None:
        return None
    flat = comparable(values)
    best = None
    best_score = 0.0
    # Masked language modelling, and training on completions only, leave few of the labels.
    labels = flat[flat != USUAL_IGNORE_INDEX]
    for column in columns:
        tensors = [own.tensor() if own else flat[:0] for own in column]
        rows = [comparable(tensor, flat) for tensor in tensors if tensor is not None]
        if len(rows) < len(column):
            continue
        joined = torch.cat(rows)
        fewer, more = sorted([len(joined), len(flat)])
        # A mask or a text holds a few numbers by chance, so one number for each sample must be found exactly.
        must_be_exact = fewer <= len(rows)
        if must_be_exact and not (more <= _MAX_REPEATS * len(rows) and torch.isin(labels, joined).all()):
            continue
        offered = joined[joined != USUAL_IGNORE_INDEX]
        shared = count_shared(offered, labels)
        score = shared / max(len(offered), len(labels), 1)
        is_source = shared >= (1 if must_be_exact else _MIN_SHARE) * min(len(offered), len(labels))
        if is_source and score > best_score:
            best = flat, rows
            best_score = score
    return best


def _in_corner(field: Field, column: Column, row: int) -> set[int]:
    """Return the samples whose array is a row of the field, which may have padded it at the ends."""
    values = field.tensor()
    if values is None or not values.dim():
        return set()
    whole = values[row]
    slots = set()
    for slot, own in enumerate(column):
        if own and math.prod(own.shape) > 1 and len(own.shape) <= whole.dim():
            shape = (1,) * (whole.dim() - len(own.shape)) + own.shape
            if equals(whole[tuple(map(slice, shape))], own):
                slots.add(slot)
    return slots
