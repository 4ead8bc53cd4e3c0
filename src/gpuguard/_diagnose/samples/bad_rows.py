"""Finds all the samples of a batch that hold a checked tensor's bad values. A finding is only the first of those."""

import math

import torch
from torch import Tensor

from ..._findings.sample import Sample
from .matching import BadValue, Match
from .overlap import comparable

# A batch with more bad places than this shows a mistake in the set-up, and naming each would be slow.
_MAX_LOOKUPS = 256


def all_bad_samples(match: Match, bad: BadValue) -> tuple[Sample, ...]:
    """Return each sample that holds one of the bad values in the matched field, or () if any value has no known sample.

    Only the values that reached the operator count, since a loop may have mapped others, such as 255, to valid ones.
    """
    values = match.field.tensor()
    if values is None or bad.tensor is None or bad.tensor.is_floating_point():
        return ()
    checked = comparable(bad.tensor)
    is_bad = (checked < bad.low) | (checked > bad.high)
    bad_values = [value for value in checked[is_bad].unique().tolist() if value != bad.ignored]
    if len(bad_values) > _MAX_LOOKUPS:
        return ()

    flat = comparable(values)
    positions: list[int] = []
    for value in bad_values:
        holding = _one_for_each_row(match, (flat == value - match.change.shift).nonzero()[:, 0])
        if not len(holding) or len(positions) + len(holding) > _MAX_LOOKUPS:
            return ()
        positions += holding.tolist()

    slots = set()
    for position in positions:
        candidates = match.batch.slots_of_value(match.field, position)
        if len(candidates) != 1:
            return ()
        slots.update(candidates)
    return tuple(match.batch.name([slot]) for slot in sorted(slots))


def _one_for_each_row(match: Match, positions: Tensor) -> Tensor:
    """Keep one position for each sample's row, where the field has such rows. A mask's bad region has thousands."""
    field = match.field
    if match.batch.size == 1:
        return positions[:1]
    if field.is_list or field.shape[:1] != (match.batch.size,):
        return positions
    rows = positions // math.prod(field.shape[1:])
    return torch.cat([positions[:1], positions[1:][rows[1:] != rows[:-1]]])
