"""Decides which sample to name for a value that is out of range. It would rather name none than an innocent one."""

import math

from ..._findings.sample import Basis, Sample
from . import matching
from .naming import MAX_NAMED, Place, distinct, name, places_in, with_candidates
from .search import MIN_VALUES, Holder, Search

#: The ways to find the samples that delivered a value, each with its evidence. The first that finds any decides.
_WAYS = (
    (matching.in_flight, Basis.EQUAL_TENSOR),
    (matching.by_probe, Basis.EQUAL_TENSOR),
    (matching.shifted_by_one, Basis.EQUAL_TENSOR),
    (matching.in_older_batch, Basis.EQUAL_TENSOR),
    (matching.only_holder, Basis.ONLY_HOLDER),
)
_MAX_BAD_VALUES = 256  # More than these show a mistake in the set-up, and tracing each would be slow.
_MAX_KEPT_SAMPLES = 1024


def find_sample(search: Search) -> Sample | None:
    """Return the sample, or the few of which it is one, or else a guess."""
    for way, basis in _WAYS:
        if matches := way(search):
            places = distinct(Place(holder.batch, slot) for holder, slots in matches for slot in slots)
            # There is no sample if the collate function made the value, as padding for example.
            return _name(search, matches[0][0], places, basis) if places else None
    return _guess(search)


def _name(search: Search, holder: Holder, places: list[Place], basis: Basis) -> Sample:
    sample = name(places, basis, every_file=not math.isfinite(search.finding.value))
    if any(place.batch is not holder.batch for place in places):
        return sample
    if holder.shift:
        change = "added 1" if holder.shift > 0 else "subtracted 1"
        text = f"{sample.text}, which holds {search.finding.value - holder.shift}; the program {change}"
        sample = sample._replace(text=text, shift=holder.shift)
    # The other columns of a table of categories have ranges of their own, so `key` must not send an audit to them.
    shape = holder.field.shape
    if len(shape) == 2 and search.count <= shape[0] < math.prod(shape):
        return sample
    return sample._replace(key=holder.batch.key_of(holder.field), all_bad=_all_bad(search, holder, basis))


def _all_bad(search: Search, holder: Holder, basis: Basis) -> tuple[Sample, ...]:
    """Return each sample that holds one of the tensor's bad values, or () if any of those has no known sample.

    Only the values that reached the operator count, since a loop may have mapped others, such as 255, to valid ones.
    """
    values = search.read(holder.field.tensor(), holder.shift)
    checked = search.checked
    if values is None or checked is None or checked.is_floating_point():
        return ()
    is_bad = ((checked < search.finding.low) | (checked > search.finding.high)) & search.is_counted(checked)
    bad_values = checked[is_bad].unique()
    if len(bad_values) > _MAX_BAD_VALUES:
        return ()
    slots = [holder.batch.slots_of_values(holder.field, values == value) for value in bad_values]
    choices = [distinct(Place(holder.batch, slot) for slot in choice) for own in slots for choice in own]
    if not all(slots) or any(len(places) != 1 for places in choices):
        return ()
    return tuple(name([place], basis) for place in distinct(place for (place,) in choices))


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
