"""Works out which sample ended up where in a batch that a custom collate function made.

Such a function may sort, pad, drop or concatenate, so a row's number says nothing. But each sample's small fields were
noted before it ran, and those can be looked for in the batch. Each answer is a list of slots, which are positions in
the list of samples that the function was given. If there are several, it could be any of them.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..._record.recorded_fields import Field
from ..._record.snapshot import Path
from .overlap import USUAL_IGNORE_INDEX, comparable, count_shared, equals

Fields = Mapping[Path, Field]
Column = list[Field | None]

_MIN_SHARE = 0.8  # Truncation and masked language modelling change some of the tokens.
_MAX_REPEATS = 4  # How often a function may repeat a sample, as for several crops of it.


class Collation:
    """A batch's fields and its samples' own. It keeps what it finds, since a batch may have many bad values."""

    def __init__(self, fields: Fields, samples: Sequence[Fields]) -> None:
        self._fields = fields
        self._everyone = list(range(len(samples)))
        paths = dict.fromkeys(path for sample in samples for path in sample)
        #: Each field of the samples, across all of them.
        self._columns = [[sample.get(path) for sample in samples] for path in paths]
        self._source_of = functools.cache(functools.partial(_find_source, self._columns))
        self._is_joined = functools.cache(functools.partial(_is_joined, self._columns))

    def slots_of_value(self, field: Field, position: int) -> list[int]:
        """Return the samples that may have given the value at a position of a flattened field.

        The list is empty if the collate function made the value itself, as padding for example.
        """
        row = None if self._is_joined(field) else field.row_at(position)
        source = self._source_of(field)
        if source is None:
            # The function made the numbers itself. If they are tokens, a row may be a time step, or pack several texts.
            may_be_tokens = len(field.shape) == 2 and field.shape[1] > 1 and not field.is_list
            return self._everyone if row is None or may_be_tokens else self.slots_of_row(row, field.row_count)

        flat, rows = source
        sizes = torch.tensor(list(map(len, rows)), device="cpu")
        holders: list[int] = torch.repeat_interleave(sizes)[torch.cat(rows) == flat[position]].unique().tolist()
        if len(holders) > 1 and row is not None:
            return sorted(set(self.slots_of_row(row, field.row_count)).intersection(holders)) or holders
        return holders

    def slots_of_row(self, row: int, row_count: int) -> list[int]:
        """Return the samples that one of so many rows may be. If nothing tells, that is all of them.

        Each field that has one row for each sample narrows them down to those whose own values are in that row.
        """
        slots = set(self._everyone)
        for field in self._fields.values():
            if field.row_count == row_count and not field.is_list and not self._is_joined(field):
                for column in self._columns:
                    # A second row shows that the first did not fit by chance.
                    if (fitting := _in_corner(field, column, row)) and _in_corner(field, column, row - 1):
                        slots &= fitting
        return sorted(slots) or self._everyone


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


def _is_joined(columns: Sequence[Column], field: Field) -> bool:
    """Return True if the field's rows may be the samples' objects or tokens, and not the samples themselves."""
    counts = ([own.row_count if own else 0 for own in column] for column in columns)
    return not field.is_list and any(sum(rows) == field.row_count and max(rows) > 1 for rows in counts)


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
