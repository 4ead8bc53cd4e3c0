"""Decides which sample to name for a value that is out of range. It would rather name none than an innocent one."""

import math

from ..._findings.sample import Basis, Sample
from . import matching
from .naming import MAX_NAMED, Place, distinct, name, places_in, with_candidates
from .search import MIN_VALUES, Match, Search

#: The ways to find the samples that delivered a value. The first that finds any decides.
_WAYS = (
    matching.in_flight,
    matching.by_probe,
    matching.shifted_by_one,
    matching.in_older_batch,
    matching.only_holder,
)
_MAX_BAD_VALUES = 256  # More than these show a mistake in the set-up, and tracing each would be slow.
_MAX_KEPT_SAMPLES = 1024


def find_sample(search: Search) -> Sample | None:
    """Return the sample, or the few of which it is one, or else a guess."""
    matches = next(filter(None, (way(search) for way in _WAYS)), [])
    if not matches:
        return _guess(search)
    places = distinct(Place(match.batch, slot) for match in matches for slot in match.slots)
    if not places:  # The collate function made the value, as padding for example.
        return None
    match = matches[0]
    sample = name(places, match.basis, every_file=not math.isfinite(search.finding.value))
    if any(place.batch is not match.batch for place in places):
        return sample
    if match.shift:
        change = "added 1" if match.shift > 0 else "subtracted 1"
        text = f"{sample.text}, which holds {search.finding.value - match.shift}; the program {change}"
        sample = sample._replace(text=text, shift=match.shift)
    # The other columns of a table of categories have ranges of their own, so `key` must not send an audit to them.
    shape = match.field.shape
    if len(shape) == 2 and search.count <= shape[0] < math.prod(shape):
        return sample
    return sample._replace(key=match.batch.key_of(match.field), all_bad=_all_bad(search, match))


def _all_bad(search: Search, match: Match) -> tuple[Sample, ...]:
    """Return each sample that holds one of the tensor's bad values, or () if any of those has no known sample.

    Only the values that reached the operator count, since a loop may have mapped others, such as 255, to valid ones.
    """
    values = search.read(match.field.tensor(), match.shift)
    checked = search.checked
    if values is None or checked is None or checked.is_floating_point():
        return ()
    is_bad = ((checked < search.finding.low) | (checked > search.finding.high)) & search.is_counted(checked)
    bad_values = checked[is_bad].unique()
    if len(bad_values) > _MAX_BAD_VALUES:
        return ()
    holders = [match.batch.slots_of_values(match.field, values == value) for value in bad_values]
    choices = [distinct(Place(match.batch, slot) for slot in slots) for own in holders for slots in own]
    if not all(holders) or any(len(places) != 1 for places in choices):
        return ()
    return tuple(name([place], match.basis) for place in distinct(place for (place,) in choices))


def _guess(search: Search) -> Sample | None:
    """Return every sample that is in flight or holds the value as a candidate, and name the likely ones."""
    likely: list[Place] = []
    holding: list[Place] = []
    for holder in search.holders(search.recorded):
        census = search.census(holder.batch, holder.field)
        places = [Place(holder.batch, slot) for slot in search.slots_holding(holder)] if census.has_labels else []
        is_the_only_batch = len(search.flying) == 1 and holder.values.numel() == search.count < MIN_VALUES
        may_be_in_use = holder.batch in search.flying or search.is_of_unknown_step
        is_likely = may_be_in_use and (census.is_stray or is_the_only_batch)
        (likely if is_likely and not search.was_rewritten(holder.batch) else holding).extend(places)
    candidates = likely + places_in(search.flying) + holding
    sizes = (math.prod(field.shape) for batch in search.flying for field in batch.fields.values())
    if not likely and search.flying and search.count not in sizes:
        # The tensor is not one batch, so the loop may have mixed in samples that it kept from earlier ones.
        candidates += places_in(search.recorded)[:_MAX_KEPT_SAMPLES]
    if not candidates:
        return None
    likely = distinct(likely)
    if not 0 < len(likely) <= MAX_NAMED:
        return with_candidates(Sample("", basis=Basis.TIMING), candidates)
    sample = name(likely, Basis.TIMING, every_file=not math.isfinite(search.finding.value))
    clause = ", which was loaded lately and holds this value" if len(likely) == 1 else ""
    return with_candidates(sample._replace(text=sample.text + clause), candidates)
