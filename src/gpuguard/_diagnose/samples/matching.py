"""The ways to trace a bad value to its samples. Each is one function, and one row in `bad_value`.

Most lay the tensor over the recorded fields, in the ways that loops rearrange labels. The last serves a tensor that has
lost the batch's order, as under mixup, a filter or a detector's matching.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .naming import Place, distinct
from .overlap import count_shared, equals, positions_of, rearrangements
from .search import MIN_VALUES, Holder, Match, Search

_MIN_AGREEMENT = 0.5  # Masked language modelling replaces some tokens, and a loop may map some labels to others.
_MAX_STRETCHES = 64
_VALUES_FOR_EACH_CLASS = 5  # After this many, a label that has never occurred is a rarity.
_MIN_SHARE_OF_TOKENS = 0.8  # Masked language modelling replaces some.


class _Overlay(NamedTuple):
    """Values of a field, laid over the flattened tensor."""

    #: Where the flattened field has them.
    positions: Tensor
    #: Where in the tensor they start, and in how many places they might have.
    start: int = 0
    places: int = 1
    #: True if they cover only a part of the tensor and only a part of the field.
    is_excerpt: bool = False


def in_flight(search: Search) -> list[Match]:
    """Find the tensor in a batch in flight."""
    return _best(search, search.holders(search.flying))


def in_older_batch(search: Search) -> list[Match]:
    """Find the tensor in a batch that the loop has kept, as a replay buffer or a prefetching thread does."""
    older = [batch for batch in search.recorded if batch not in search.flying]
    return _best(search, search.holders(older))


def shifted_by_one(search: Search) -> list[Match]:
    """Find a batch whose labels the loop has all moved by 1, as in `labels - 1`."""
    if search.value.is_floating_point() or search.count < MIN_VALUES:
        return []
    holders = (holder for shift in (-1, 1) for holder in search.holders(search.flying, shift))
    return _best(search, [holder for holder in holders if not _holds_ordinary_label(search, holder)])


def by_probe(search: Search) -> list[Match]:
    """Find a mask of which the record has only evenly spaced values."""
    if search.checked is None:
        return []
    matches = []
    for batch in search.flying:
        for field in batch.fields.values():
            if field.tensor() is None and equals(search.checked, field):
                runs = search.checked[:: field.recorded_values()[1]].unique_consecutive()
                log_chance = search.census(batch, field).log_chance(runs)
                if search.is_strong(batch, log_chance, is_whole=True):
                    matches.append((Holder(batch, field, search.checked), batch.slots_of_value(field, search.position)))
    return matches


def _best(search: Search, holders: Sequence[Holder]) -> list[Match]:
    """Return the fields on which the tensor lies best, among those where the agreement is strong evidence."""
    fits: list[tuple[int, Holder, _Overlay]] = []
    for holder in holders if search.checked is not None else ():
        for overlays in (_rearranged(search, holder), _common_stretches(search, holder)):
            judged = [(_count_agreeing(search, holder, overlay), holder, overlay) for overlay in overlays]
            if strong := [fit for fit in judged if fit[0]]:
                fits += strong
                break
    most = max((equal for equal, _, _ in fits), default=0)
    return [
        (holder, holder.batch.slots_of_value(holder.field, int(overlay.positions[search.position - overlay.start])))
        for equal, holder, overlay in fits
        if equal == most
    ]


def _rearranged(search: Search, holder: Holder) -> Iterator[_Overlay]:
    positions = torch.arange(holder.values.numel(), device="cpu").view(holder.values.shape)
    for flat in map(torch.flatten, rearrangements(positions, search.count)):
        if search.value in holder.values.take(flat[search.position : search.position + 1]):
            yield _Overlay(flat)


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
        yield _Overlay(torch.arange(start + offset, end + offset, device="cpu"), start, places, is_excerpt)


def _count_agreeing(search: Search, holder: Holder, overlay: _Overlay) -> int:
    """Return how many of the tensor's values equal those of an overlay, or 0 unless that is strong evidence."""
    assert search.checked is not None
    offered = holder.values.take(overlay.positions)
    checked = search.checked[overlay.start : overlay.start + len(offered)]
    is_counted = search.is_counted(checked) & search.is_counted(offered)
    checked, offered = checked[is_counted], offered[is_counted]
    agrees = checked == offered
    equal = int(agrees.sum())
    is_exact = equal == len(checked) and not overlay.is_excerpt
    # Masks agree on most of their background by chance, but not on where the bad value is.
    if not (checked == search.value).equal(offered == search.value) or equal < max(2, _MIN_AGREEMENT * len(checked)):
        return 0
    if holder.shift and not is_exact:
        return 0

    census = search.census(holder.batch, holder.field, holder.shift)
    if is_exact and census.is_stray and (equal >= MIN_VALUES or holder.batch is search.recorded[0]):
        return equal
    is_whole = is_exact and overlay.places == 1
    if is_whole and equal >= MIN_VALUES and search.flying == [holder.batch]:
        return equal
    # A run of one value counts once, since neighbours are alike in a mask and in sorted data.
    runs = checked[agrees].unique_consecutive()
    # Each stretch that differs might have been in any other place.
    log_ways_to_differ = int((~agrees.unique_consecutive()).sum()) * math.log(len(runs) + 1)
    log_chance = census.log_chance(runs) + math.log(overlay.places) + log_ways_to_differ
    return equal if search.is_strong(holder.batch, log_chance, is_whole=is_whole) else 0


def _holds_ordinary_label(search: Search, holder: Holder) -> bool:
    """Return True if the sample is like all others, and the loop has moved a valid label out of range."""
    low, high = search.finding.low, search.finding.high
    if not low <= search.finding.value - holder.shift <= high:
        return False
    census = search.census(holder.batch, holder.field, holder.shift)
    return census.holding_batches > 1 or census.total < _VALUES_FOR_EACH_CLASS * search.finding.size


def only_holder(search: Search) -> list[Match]:
    """Find the only batch in flight that holds a value which is foreign to its field, if the tensor fits that field."""
    flying = search.holders(search.flying)
    holders = [holder for holder in flying if search.census(holder.batch, holder.field).has_labels]
    if not holders and search.is_of_unknown_step:
        # A loop that never waits for the GPU may be any way ahead. Only a value that no label resembles shows how far.
        older = search.holders(search.recorded)
        holders = [holder for holder in older if search.census(holder.batch, holder.field).is_far]
    source = next((holder for holder in holders if _may_be_source(search, holder)), None)
    if search.count < MIN_VALUES or source is None:
        return []
    holders.sort(key=lambda holder: holder is not source)
    matches = [(holder, search.slots_holding(holder)) for holder in holders]
    places = distinct(Place(holder.batch, slot) for holder, slots in matches for slot in slots)
    return matches if len({place.batch for place in places}) == 1 else []


def _may_be_source(search: Search, holder: Holder) -> bool:
    has_one_label_each = holder.values.numel() <= holder.batch.size and not holder.field.is_list
    # One label for each sample is no part of a mask or of a table of features.
    is_too_large = not holder.field.is_list and search.count == holder.batch.size < holder.values.numel()
    if is_too_large or not search.census(holder.batch, holder.field).is_stray:
        return False
    if search.checked is None:  # Only the value's place is left to compare.
        views = (view.reshape(-1) for view in rearrangements(holder.values, search.count))
        return any(search.value in view[search.position : search.position + 1] for view in views)
    checked = search.checked[search.is_counted(search.checked)]
    offered = holder.values[search.is_counted(holder.values)]
    # With no order, nothing shows whether a table of classes has made a value near the range from another label.
    if (has_one_label_each or holder.values.dim() > 2) and not search.census(holder.batch, holder.field).is_far:
        return False
    if has_one_label_each:
        # If the tensor has the value more often, the first may be from somewhere else.
        has_enough = bool((offered == search.value).sum() >= (checked == search.value).sum())
        fits = has_enough and count_shared(checked, offered) == min(len(checked), len(offered))
    else:
        fits = torch.isin(checked, offered).float().mean().item() >= _MIN_SHARE_OF_TOKENS
    return fits and not search.was_rewritten(holder.batch)
