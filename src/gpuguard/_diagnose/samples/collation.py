"""Works out which sample ended up where in a batch that a custom collate function made.

Such a function may sort, pad, drop or concatenate, so a row's number says nothing. But each sample's small fields were
noted before it ran, and those can be looked for in the batch. Each answer is a list of slots, which are positions in
the list of samples that the function was given. If there are several, it could be any of them.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..._record.recorded_fields import Field
from ..._record.snapshot import Path
from .overlap import USUAL_IGNORE_INDEX, comparable, count_shared, equals, positions_of

Fields = Mapping[Path, Field]

_MIN_SHARE = 0.8  # Truncation and masked language modelling change some of the tokens.
_MAX_STARTS = 64
_MIN_ORDERS = 100  # If labels have fewer possible orders, a sorted batch too often looks as if it had kept its own.
_MAX_REPEATS = 4  # How often a function may repeat a sample, as for several crops of it.


def slots_of_value(fields: Fields, samples: Sequence[Fields], field: Field, position: int) -> list[int]:
    """Return the samples that may have given the value at a position of a flattened field.

    The list is empty if the collate function made the value itself, as padding for example.
    """
    values = field.tensor()
    row = field.row_at(position)
    has_rows = row is not None and not _is_joined(field, samples)
    source = None if values is None else _find_source(comparable(values), samples)
    if values is None or source is None:
        # The function made the numbers itself. If they are tokens, a row may be a time step, or pack several texts.
        may_be_tokens = len(field.shape) == 2 and field.shape[1] > 1 and not field.is_list and not field.is_float
        if row is None or not has_rows or may_be_tokens:
            return list(range(len(samples)))
        return slots_of_row(fields, samples, row, field.row_count)

    flat = comparable(values)
    holders = [slot for slot, own in enumerate(source) if flat[position] in own]
    if len(holders) > 1:
        holders = [slot for slot in holders if _lies_around(source[slot], flat, position)] or holders
    if len(holders) > 1 and row is not None and has_rows:
        return [slot for slot in slots_of_row(fields, samples, row, field.row_count) if slot in holders] or holders
    return holders


def _lies_around(own: Tensor, flat: Tensor, position: int) -> bool:
    """Return True if all of a sample's values lie in order around a position, though some may have been masked."""
    starts = position - positions_of(own == flat[position])[:_MAX_STARTS]
    parts = (flat[start : start + len(own)] for start in starts.tolist() if 0 <= start <= len(flat) - len(own))
    return any(((part == own) | (part == USUAL_IGNORE_INDEX)).all() for part in parts)


def _find_source(flat: Tensor, samples: Sequence[Fields]) -> list[Tensor] | None:
    """Return, for each sample, the field that the batch's values were made of."""
    best = None
    best_score = 0.0
    # Masked language modelling, and training on completions only, leave few of the labels.
    labels = flat[flat != USUAL_IGNORE_INDEX]
    for column in _columns(samples):
        tensors = [field.tensor() if field else flat[:0] for field in column]
        rows = [comparable(values, flat) for values in tensors if values is not None]
        if len(rows) < len(samples):
            continue
        joined = torch.cat(rows)
        offered = joined[joined != USUAL_IGNORE_INDEX]
        shared = count_shared(offered, labels)
        score = shared / max(len(offered), len(labels), 1)
        fewer, more = sorted([len(joined), len(flat)])
        # A mask or a text holds a few numbers by chance, so one number for each sample must be found exactly.
        is_source = shared >= (_MIN_SHARE if fewer > len(samples) else 1) * min(len(offered), len(labels))
        if fewer <= len(samples):
            is_source = is_source and more <= _MAX_REPEATS * len(samples) and bool(torch.isin(labels, joined).all())
        if is_source and score > best_score:
            best = rows
            best_score = score
    return best


def _columns(samples: Sequence[Fields]) -> Iterator[list[Field | None]]:
    """Yield each field of the samples, across all of them."""
    for path in dict.fromkeys(path for sample in samples for path in sample):
        yield [sample.get(path) for sample in samples]


def _is_joined(field: Field, samples: Sequence[Fields]) -> bool:
    """Return True if the field's rows may be the samples' objects or tokens, and not the samples themselves."""
    if field.is_list:
        return False
    for column in _columns(samples):
        counts = [own.row_count if own else 0 for own in column]
        if sum(counts) == field.row_count and max(counts) > 1:
            return True
    return False


def slots_of_row(fields: Fields, samples: Sequence[Fields], row: int, row_count: int) -> list[int]:
    """Return the samples that one of so many rows may be. If nothing tells, that is all of them.

    Each field that has one row for each sample narrows them down to those whose own values are in that row.
    """
    everyone = set(range(len(samples)))
    slots = everyone
    for field in fields.values():
        if field.row_count != row_count or _is_joined(field, samples):
            continue
        for column in _columns(samples):
            if labels := _match_labels(field, column):
                rows, own = labels
                orders = math.factorial(len(rows)) // math.prod(map(math.factorial, Counter(rows).values()))
                if rows == own and orders >= _MIN_ORDERS and row in slots:
                    return [row]
                slots = slots & {slot for slot, label in enumerate(own) if label == rows[row]}
            # A second row shows that the first did not fit by chance.
            elif (fitting := _in_corner(field, column, row)) and _in_corner(field, column, row - 1):
                slots = slots & fitting
    return sorted(slots or everyone)


def _match_labels(field: Field, column: list[Field | None]) -> tuple[list[object], list[object]] | None:
    """Return the rows' and the samples' values, if each has one number or string and they are the same ones."""
    rows: list[object] = list(field.texts())
    own: list[object] = [text for sample in column if sample for text in sample.texts()]
    values = field.tensor()
    if values is not None and values.numel() == field.row_count == len(column):
        flat = comparable(values)
        tensors = [sample.tensor() for sample in column if sample]
        rows = flat.tolist()
        own = [comparable(tensor, flat).item() for tensor in tensors if tensor is not None and tensor.numel() == 1]
    return (rows, own) if len(own) == field.row_count == len(column) and Counter(rows) == Counter(own) else None


def _in_corner(field: Field, column: list[Field | None], row: int) -> set[int]:
    """Return the samples whose array is a row of the field, which may have padded it at the ends."""
    values = field.tensor()
    if values is None or not values.dim():
        return set()
    whole = field.rows()[row] if field.is_list else values[row]
    slots = set()
    for slot, own in enumerate(column):
        if own and math.prod(own.shape) > 1:
            shape = (math.prod(own.shape),) if field.is_list else (1,) * (whole.dim() - len(own.shape)) + own.shape
            if len(shape) == whole.dim() and equals(whole[tuple(map(slice, shape))], own):
                slots.add(slot)
    return slots
