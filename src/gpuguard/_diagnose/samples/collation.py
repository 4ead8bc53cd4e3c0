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

from ..._record import array_copies
from ..._record.recorded_fields import Field
from ..._record.snapshot import Path
from .overlap import USUAL_IGNORE_INDEX, comparable, count_shared, positions_of

Fields = Mapping[Path, Field]

_MIN_SHARE = 0.8  # Truncation and masked language modelling change some of the tokens.
_RUN_LENGTH = 128
_MIN_ARRANGEMENTS = 100  # With fewer, a sorted batch too often looks as if it had kept its order.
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
    if len(holders) > 1 and len(flat) > len(samples) and _is_in_order(torch.cat(source), flat, position):
        ends = torch.tensor([len(own) for own in source], device="cpu").cumsum(0)
        return [int((ends <= position).sum())]
    if len(holders) > 1 and row is not None and has_rows:
        return [slot for slot in slots_of_row(fields, samples, row, field.row_count) if slot in holders] or holders
    return holders


def _is_in_order(joined: Tensor, flat: Tensor, position: int) -> bool:
    """Return True if the batch's values are the samples' one after the other, though some may have been masked."""
    if len(joined) != len(flat) or joined[position] != flat[position]:
        return False
    return bool(((joined == flat) | (flat == USUAL_IGNORE_INDEX)).all())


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
        fewest = min(len(offered), len(labels))
        if len(joined) <= len(samples):
            # Each sample has one number. The function may drop or repeat samples, but makes no other number of them.
            is_source = shared == fewest and len(flat) <= _MAX_REPEATS * len(samples)
            is_source = is_source and bool(torch.isin(labels, joined).all())
        else:
            # A field with one number for each sample is not made of a mask or a text, which holds any by chance.
            is_picked = len(flat) <= len(samples) and len(joined) > _MAX_REPEATS * len(samples)
            is_source = shared >= _MIN_SHARE * fewest and not is_picked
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
    keeps_order = False
    for field in fields.values():
        if field.row_count != row_count or _is_joined(field, samples):
            continue
        for column in _columns(samples):
            labels = _match_labels(field, column)
            if labels is not None:
                rows, own = labels
                slots = slots & {slot for slot, label in enumerate(own) if label == rows[row]}
                keeps_order |= rows == own and _count_arrangements(rows) >= _MIN_ARRANGEMENTS
            elif (fitting := _match_arrays(field, column, row)) is not None:
                slots = slots & fitting
    if keeps_order and row in slots:
        return [row]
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


def _count_arrangements(labels: list[object]) -> int:
    return math.factorial(len(labels)) // math.prod(map(math.factorial, Counter(labels).values()))


def _match_arrays(field: Field, column: list[Field | None], row: int) -> set[int] | None:
    """Return the samples whose array lies in the row. None unless the field is made of these arrays."""
    values = field.tensor()
    rows = field.rows()
    if values is None or not row < len(rows) <= len(column) or len(rows[row]) < 2:
        return None

    def fitting(number: int) -> set[int]:
        whole = comparable(rows[number] if field.is_list or values.dim() < 3 else values[number])
        shape = (len(whole),) if field.is_list or values.dim() < 3 else values.shape[1:]
        return {slot for slot, own in enumerate(column) if own and _lies_in(own, whole.reshape(shape))}

    # A second row shows that the first did not fit by chance.
    slots = fitting(row)
    return slots if slots and fitting((row + 1) % len(rows)) else None


def _lies_in(own: Field, row: Tensor) -> bool:
    """Return True if a sample's array is in a row of the batch, which may have padded it or cut its end."""
    values = own.tensor()
    if values is not None and row.dim() == 1:
        run = comparable(values, row)[: min(_RUN_LENGTH, len(row))]
        if len(run) < 2:
            return False
        starts = positions_of(row[: len(row) - len(run) + 1] == run[0])
        return bool((row.unfold(0, len(run), 1)[starts] == run).all(1).any())
    probe = own.probe() if values is None else values.reshape(-1)[:: array_copies.probe_step(values.numel())]
    shape = (1,) * (row.dim() - len(own.shape)) + own.shape
    if (
        probe is None
        or len(shape) != row.dim()
        or any(size > room for size, room in zip(shape, row.shape, strict=True))
    ):
        return False
    corner = row[tuple(slice(size) for size in shape)].reshape(-1)
    return torch.equal(corner[:: array_copies.probe_step(len(corner))], comparable(probe, row))
