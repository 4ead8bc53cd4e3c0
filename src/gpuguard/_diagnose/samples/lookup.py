"""The one lookup from a finding to its batch and its sample. It would rather name none than an innocent one.

Deliveries are newest first, and no CUDA call is made. A `step` is the number of the backward pass that a value belongs
to, which in a forward pass is the next one.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._findings.out_of_range import OutOfRangeFinding
from ..._findings.sample import Basis, Sample
from ..._record.delivery import Delivery
from ..._record.recorded_fields import Field
from ..._torch.unobserved import runs_unobserved
from . import matching
from .batch import Batch, history_of
from .flight import by_dataset, in_flight
from .naming import MAX_NAMED, Place, distinct, name, places_in, with_candidates
from .overlap import is_made_of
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
# A field that is not finite in a larger share of the earlier batches marks missing or masked values that way.
_RARE = 0.1


class NanEvidence(NamedTuple):
    """What is known of a NaN or an infinity in a loss or a gradient."""

    #: The number of the loss's backward pass, from 1.
    step: int
    #: Autograd's sequence number of the loss's node. A batch that was delivered after it cannot be in the loss.
    sequence_number: int | None = None
    #: CPU copies of the tensors that the graph saved from outside, such as its input and its labels.
    saved: Sequence[Tensor] = ()
    #: For each of `batch_sizes`, the rows in which it began if the batch has that size. Left out where unclear.
    bad_rows: Mapping[int, frozenset[int]] = {}
    #: True if an operation made it from finite operands. False if an operand with no graph held it, or may have.
    began_in_graph: bool = False


@runs_unobserved
def sample_of_bad_value(
    deliveries: Sequence[Delivery], finding: OutOfRangeFinding, values: Tensor | None, step: int | None
) -> Sample | None:
    """Return the sample that delivered a value which is out of range, or else the samples that may have.

    `values` is the checked tensor on the CPU. An asynchronous finding may have lost that, and its step.
    """
    batches = list(map(Batch, deliveries))
    search = Search(finding, values, batches, in_flight(batches, step))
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


@runs_unobserved
def batch_of_step(deliveries: Sequence[Delivery], step: int) -> Sample | None:
    """Return the samples that a step may have trained on, going by timing alone."""
    places = places_in(reversed(in_flight(list(map(Batch, deliveries)), step, whole_graph=True)))
    return name(places, Basis.TIMING, every_file=True) if places else None


@runs_unobserved
def batch_sizes(deliveries: Sequence[Delivery], step: int) -> set[int]:
    """Return the sizes for which `NanEvidence.bad_rows` is wanted."""
    return {batch.size for batch in in_flight(list(map(Batch, deliveries)), step, whole_graph=True)} - {0}


@runs_unobserved
def sample_of_nan(deliveries: Sequence[Delivery], evidence: NanEvidence) -> Sample | None:
    """Return the sample that was loaded with a NaN, or else the one in whose row it began, or else the step's samples.

    The basis is ONLY_HOLDER if it came in with the data.
    """
    recorded = list(map(Batch, deliveries))
    flying = in_flight(recorded, evidence.step, whole_graph=True)
    if evidence.sequence_number is not None:
        # The number belongs to a thread, so it says nothing if another thread has computed the loss.
        flying = [batch for batch in flying if batch.delivery.graph_nodes <= evidence.sequence_number] or flying
    saved_fields = {
        batch: [field for field in batch.fields.values() if any(is_made_of(saved, field) for saved in evidence.saved)]
        for batch in flying
    }
    # Many batches have the same labels if the data is sorted, but only one has the same input too.
    batches = []
    for history in by_dataset(flying):
        most = max(len(saved_fields[batch]) for batch in history)
        batches += [batch for batch in history if len(saved_fields[batch]) == most]
    everyone = distinct(places_in(reversed(batches)))
    if not everyone:
        return None
    # A row says something only if the graph shows a field of the batch in the loader's order.
    batch = batches[0]
    is_recognised = saved_fields[batch] and len(distinct(places_in([batch]))) == len(everyone)
    rows = sorted(evidence.bad_rows.get(batch.size, ())) if is_recognised else []
    # Only the input, which is the largest field, makes it certain. A loop may reorder that and not its labels.
    largest = max((math.prod(field.shape) for field in batch.fields.values()), default=0)
    is_certain = rows and largest > batch.size and largest in (math.prod(field.shape) for field in saved_fields[batch])
    in_rows = distinct(Place(batch, slot) for row in rows for slot in batch.slots_of_row(row, batch.size))

    if not evidence.began_in_graph:
        holders = distinct(place for other in batches for place in _loaded_with_it(other, recorded))
        # The record keeps few values of an image, so the graph may show a bad row that it does not.
        if holders and (not is_certain or len(distinct(holders + in_rows)) == len(holders)):
            return name(holders, Basis.ONLY_HOLDER, every_file=True)
    elif is_certain and (len(rows) < batch.size or batch.size == 1):  # If every row is bad, none is to blame.
        return name(in_rows, Basis.EQUAL_TENSOR, every_file=True)
    if 0 < len(in_rows) < batch.size:
        return with_candidates(name(in_rows, Basis.ROW, every_file=True), in_rows + everyone)
    return name(everyone, Basis.TIMING, every_file=True)


def _loaded_with_it(batch: Batch, recorded: Sequence[Batch]) -> list[Place]:
    """Return the samples that the record shows with a value that is not finite, in a field where that is unusual."""
    slots: set[int] = set()
    for field in batch.fields.values():
        if (is_bad := _is_not_finite(field)) is not None:
            history = history_of(recorded[recorded.index(batch) + 1 :], batch, field)
            earlier = [_is_not_finite(own) is not None for own in history]
            if sum(earlier) <= _RARE * len(earlier):
                slots.update(*batch.slots_of_values(field, is_bad))
    return [Place(batch, slot) for slot in sorted(slots)]


def _is_not_finite(field: Field) -> Tensor | None:
    """Return a mask over the field's recorded values, or None if they are all finite."""
    values, _ = field.recorded_values()
    return None if values is None or values.isfinite().all() else ~values.isfinite()
