"""Traces a bad value by laying its tensor over the recorded fields, in the ways that loops rearrange labels."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._findings.sample import Basis
from .overlap import equals, positions_of, rearrangements, recorded_values
from .search import MIN_VALUES, Holder, Match, Search

_MIN_AGREEMENT = 0.5  # Masked language modelling replaces some tokens, and a loop may map some labels to others.
_MAX_STRETCHES = 64
_VALUES_FOR_EACH_CLASS = 5  # After this many, a label that has never occurred is a rarity.


class _Overlay(NamedTuple):
    """A view of a field, laid over the flattened tensor."""

    view: Tensor
    #: Where in the tensor it starts, and in how many places it might have.
    start: int = 0
    places: int = 1
    #: True if it covers only a part of the tensor and only a part of the field.
    is_excerpt: bool = False


class _Fit(NamedTuple):
    holder: Holder
    #: Where the flattened field has the value that lies under the bad one.
    position: int
    #: How many values agree, and whether those are all of the tensor's or all of the field's.
    equal: int
    is_exact: bool


def in_flight(search: Search) -> list[Match]:
    """Find the tensor in a batch in flight."""
    return _best(_fits(search, search.holders_in_flight))


def in_older_batch(search: Search) -> list[Match]:
    """Find the tensor in a batch that the loop has kept, as a replay buffer or a prefetching thread does."""
    older = [batch for batch in search.recorded if batch not in search.flying]
    return _best(_fits(search, search.holders(older)))


def shifted_by_one(search: Search) -> list[Match]:
    """Find a batch whose labels the loop has all moved by 1, as in `labels - 1`."""
    if search.value.is_floating_point() or search.count < MIN_VALUES:
        return []
    fits = _fits(search, [holder for shift in (-1, 1) for holder in search.holders(search.flying, shift)])
    return _best([fit for fit in fits if fit.is_exact and not _holds_ordinary_label(search, fit.holder)])


def by_probe(search: Search) -> list[Match]:
    """Find a mask of which the record has only evenly spaced values."""
    if search.checked is None:
        return []
    matches = []
    for batch in search.flying:
        for field in batch.fields.values():
            if field.tensor() is None and equals(search.checked, field):
                runs = search.checked[:: recorded_values(field)[1]].unique_consecutive()
                log_chance = search.census(batch, field).log_chance(runs)
                if search.is_strong(batch, log_chance, is_whole=True):
                    slots = batch.slots_of_value(field, search.position)
                    matches.append(Match(batch, field, slots, Basis.EQUAL_TENSOR))
    return matches


def _best(fits: Sequence[_Fit]) -> list[Match]:
    most = max((fit.equal for fit in fits), default=0)
    return [
        Match(batch, field, batch.slots_of_value(field, position), Basis.EQUAL_TENSOR, shift)
        for (batch, field, _, shift), position, equal, _ in fits
        if equal == most
    ]


def _fits(search: Search, holders: Sequence[Holder]) -> list[_Fit]:
    """Return each way in which the tensor lies on one of the fields, if that is strong evidence."""
    if search.checked is None:
        return []
    fits = []
    for holder in holders:
        whole = (_judge(search, holder, _Overlay(view)) for view in rearrangements(holder.values, search.count))
        parts = (_judge(search, holder, overlay) for overlay in _common_stretches(search, holder))
        fits += list(filter(None, whole)) or list(filter(None, parts))
    return fits


def _common_stretches(search: Search, holder: Holder) -> Iterator[_Overlay]:
    """Yield the values around the bad one that the field has too. A loop may cut up, join or reorder whole rows."""
    assert search.checked is not None
    if not search.census(holder.batch, holder.field, holder.shift).has_labels:
        return
    flat = holder.values.reshape(-1)
    is_bad = flat == search.value
    is_first_of_run = torch.cat([is_bad[:1], is_bad[1:] & ~is_bad[:-1]])
    for position in positions_of(is_first_of_run)[:_MAX_STRETCHES].tolist():
        offset = position - search.position
        start, end = max(0, -offset), min(search.count, len(flat) - offset)
        differences = start + positions_of(search.checked[start:end] != flat[start + offset : end + offset])
        before, after = differences[differences < search.position], differences[differences > search.position]
        start, end = int(before[-1]) + 1 if len(before) else start, int(after[0]) if len(after) else end
        is_excerpt = end - start < min(search.count, len(flat))
        places = len(flat) * (end - start) if is_excerpt else abs(len(flat) - search.count) + 1
        yield _Overlay(flat[start + offset : end + offset], start, places, is_excerpt)


def _judge(search: Search, holder: Holder, overlay: _Overlay) -> _Fit | None:
    assert search.checked is not None
    position = _position_in_field(holder.values, overlay.view, search.position - overlay.start)
    if position is None or holder.values.reshape(-1)[position] != search.value:
        return None
    offered = overlay.view.reshape(-1)
    checked = search.checked[overlay.start : overlay.start + len(offered)]
    is_counted = search.is_counted(checked) & search.is_counted(offered)
    checked, offered = checked[is_counted], offered[is_counted]
    agrees = checked == offered
    equal = int(agrees.sum())
    # Masks agree on most of their background by chance, but not on where the bad value is.
    if not (checked == search.value).equal(offered == search.value) or equal < max(2, _MIN_AGREEMENT * len(checked)):
        return None

    fit = _Fit(holder, position, equal, is_exact=equal == len(checked) and not overlay.is_excerpt)
    census = search.census(holder.batch, holder.field, holder.shift)
    if fit.is_exact and census.is_stray and (equal >= MIN_VALUES or holder.batch is search.recorded[0]):
        return fit
    is_whole = fit.is_exact and overlay.places == 1
    if is_whole and equal >= MIN_VALUES and search.flying == [holder.batch]:
        return fit
    # A run of one value counts once, since neighbours are alike in a mask and in sorted data.
    runs = checked[agrees].unique_consecutive()
    gaps = int((~agrees.unique_consecutive()).sum())
    log_ways_to_differ = math.lgamma(len(runs) + gaps + 1) - math.lgamma(len(runs) + 1) - math.lgamma(gaps + 1)
    log_chance = census.log_chance(runs) + math.log(overlay.places) + log_ways_to_differ
    return fit if search.is_strong(holder.batch, log_chance, is_whole=is_whole) else None


def _position_in_field(values: Tensor, view: Tensor, position: int) -> int | None:
    """Return where a contiguous field holds one of its flattened view's values, or None if the view is too short."""
    offset = int(view.storage_offset() - values.storage_offset())
    for size, stride in zip(reversed(view.shape), reversed(view.stride()), strict=True):
        position, index = divmod(position, size)
        offset += index * stride
    return None if position else offset


def _holds_ordinary_label(search: Search, holder: Holder) -> bool:
    """Return True if the sample is like all others, and the loop has moved a valid label out of range."""
    low, high = search.finding.low, search.finding.high
    if not low <= search.finding.value - holder.shift <= high:
        return False
    census = search.census(holder.batch, holder.field, holder.shift)
    return census.holding_batches > 1 or census.total < _VALUES_FOR_EACH_CLASS * search.finding.size
