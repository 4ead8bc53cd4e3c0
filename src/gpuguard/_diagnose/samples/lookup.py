"""The one lookup from a finding to its batch and its sample. Deliveries are newest first, and no CUDA call is made."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._findings.out_of_range import OutOfRangeFinding
from ..._findings.sample import Basis, Sample
from ..._record.delivery import Delivery
from ..._torch.unobserved import runs_unobserved
from .attribution import Attribution
from .batch import Batch
from .flight import in_flight
from .matching import BadValue, find_batch
from .samples_with_nan import only_sample_with_nan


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
    """Return the sample that delivered a value which is out of range, or else the samples that may have."""
    facts = (finding.value, finding.position, finding.shape, finding.low, finding.high, finding.ignored)
    return Attribution().find_sample(BadValue(*facts, values), list(map(Batch, deliveries)))


@runs_unobserved
def batch_sizes(deliveries: Sequence[Delivery], step: int) -> set[int]:
    """Return the sizes for which `NanEvidence.bad_rows` is wanted."""
    return {batch.size for batch in in_flight(list(map(Batch, deliveries)), step, whole_graph=True)} - {0}


@runs_unobserved
def sample_of_nan(deliveries: Sequence[Delivery], evidence: NanEvidence) -> Sample | None:
    """Return the sample behind a NaN, or else its batch. The basis is ONLY_HOLDER if it came in with the data."""
    batches = list(map(Batch, deliveries))
    flying = in_flight(batches, evidence.step, whole_graph=True)
    batch = find_batch(evidence.saved, flying)
    if not evidence.began_in_graph and (holder := only_sample_with_nan([batch] if batch else flying, batches)):
        return holder._replace(basis=Basis.ONLY_HOLDER)
    rows = evidence.bad_rows.get(batch.size, ()) if batch else ()
    if batch and len(rows) == 1:
        return batch.sample(*rows)._replace(basis=Basis.ROW)
    return batch_of_step(deliveries, evidence.step)


@runs_unobserved
def batch_of_step(deliveries: Sequence[Delivery], step: int) -> Sample | None:
    """Return the samples that a step may have trained on, going by timing alone."""
    flying = in_flight(list(map(Batch, deliveries)), step, whole_graph=True)
    return flying[0].describe()._replace(basis=Basis.TIMING) if flying else None
