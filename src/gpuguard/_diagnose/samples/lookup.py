"""The one lookup from a finding to its batch and its sample. Deliveries are newest first, and no CUDA call is made.

A `step` is the number of the backward pass that a value belongs to, which in a forward pass is the next one.
"""

from collections.abc import Sequence

from torch import Tensor

from ..._findings.out_of_range import OutOfRangeFinding
from ..._findings.sample import Basis, Sample
from ..._record.delivery import Delivery
from ..._torch.unobserved import runs_unobserved
from . import bad_value, non_finite
from .batch import Batch
from .flight import in_flight
from .naming import name, places_in
from .non_finite import NanEvidence
from .search import Search

__all__ = ["NanEvidence", "batch_of_step", "batch_sizes", "sample_of_bad_value", "sample_of_nan"]


@runs_unobserved
def sample_of_bad_value(
    deliveries: Sequence[Delivery], finding: OutOfRangeFinding, values: Tensor | None, step: int | None
) -> Sample | None:
    """Return the sample that delivered a value which is out of range, or else the samples that may have.

    `values` is the checked tensor on the CPU. An asynchronous finding may have lost that, and its step.
    """
    batches = list(map(Batch, deliveries))
    return bad_value.find_sample(Search(finding, values, batches, in_flight(batches, step)))


@runs_unobserved
def batch_sizes(deliveries: Sequence[Delivery], step: int) -> set[int]:
    """Return the sizes for which `NanEvidence.bad_rows` is wanted."""
    return {batch.size for batch in in_flight(list(map(Batch, deliveries)), step, whole_graph=True)} - {0}


@runs_unobserved
def sample_of_nan(deliveries: Sequence[Delivery], evidence: NanEvidence) -> Sample | None:
    """Return the sample behind a NaN, or else its batch. The basis is ONLY_HOLDER if it came in with the data."""
    batches = list(map(Batch, deliveries))
    flying = in_flight(batches, evidence.step, whole_graph=True)
    if evidence.sequence_number is not None:
        # The number belongs to a thread, so it says nothing if another thread has computed the loss.
        flying = [batch for batch in flying if batch.delivery.graph_nodes <= evidence.sequence_number] or flying
    return non_finite.find_sample(evidence, batches, flying)


@runs_unobserved
def batch_of_step(deliveries: Sequence[Delivery], step: int) -> Sample | None:
    """Return the samples that a step may have trained on, going by timing alone."""
    places = places_in(reversed(in_flight(list(map(Batch, deliveries)), step, whole_graph=True)))
    return name(places, Basis.TIMING, every_file=True) if places else None
