"""Decides which sample to name for a NaN or an infinity in a loss."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._findings.sample import Basis, Sample
from ..._record.recorded_fields import Field
from .batch import Batch, history_of
from .flight import by_dataset
from .naming import Place, distinct, name, places_in, with_candidates
from .overlap import is_made_of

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


def find_sample(evidence: NanEvidence, recorded: Sequence[Batch], flying: Sequence[Batch]) -> Sample | None:
    """Return the sample that was loaded with it, or else the one in whose row it began, or else the step's samples."""
    saved_fields = {batch: _saved_fields(evidence.saved, batch) for batch in flying}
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
    is_certain = bool(rows) and any(_is_input(field, batch) for field in saved_fields[batch])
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


def _saved_fields(saved: Sequence[Tensor], batch: Batch) -> list[Field]:
    return [field for field in batch.fields.values() if any(is_made_of(tensor, field) for tensor in saved)]


def _is_input(field: Field, batch: Batch) -> bool:
    """Return True for a batch's largest field. A loop may reorder its inputs and leave its labels as they are."""
    return math.prod(field.shape) == max(math.prod(other.shape) for other in batch.fields.values()) > batch.size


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
