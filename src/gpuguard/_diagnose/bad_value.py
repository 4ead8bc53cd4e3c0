"""Diagnoses a value that is out of range. Each step adds one answer to the finding, and any of them may be left out.

Without evidence only the hint is looked for, and torch is not imported.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._checks.reporter import Evidence
from .._findings import kinds
from .._findings.out_of_range import OutOfRangeFinding
from .._guard import Guard
from . import hints

if TYPE_CHECKING:
    from .._findings.non_finite import NonFiniteFinding
    from .._record.delivery import Delivery


class Job(NamedTuple):
    """What the other guards know."""

    #: Returns the batches that DataLoaders have delivered, newest first.
    deliveries: Callable[[], Sequence["Delivery"]]
    #: Takes a tensor of the running forward pass that holds a NaN or an infinity, and says where that began.
    find_origin: Callable[[Any], "NonFiniteFinding | None"]


def _add_origin(finding: OutOfRangeFinding, evidence: Evidence, job: Job) -> OutOfRangeFinding:
    if evidence.tensor is None or math.isfinite(finding.value) or evidence.tensor.grad_fn is None:
        return finding
    origin = job.find_origin(evidence.tensor)
    return finding._replace(origin=origin.summary(), sample=origin.sample) if origin else finding


def _add_sample(finding: OutOfRangeFinding, evidence: Evidence, job: Job) -> OutOfRangeFinding:
    deliveries = job.deliveries()
    finding = finding._replace(job_has_dataset=bool(deliveries))
    if not deliveries or not finding.kind.may_come_from_data or finding.sample_row():
        return finding
    from .samples.lookup import sample_of_bad_value

    return finding._replace(sample=sample_of_bad_value(deliveries, finding, evidence.values, finding.step))


def _add_classes(finding: OutOfRangeFinding, evidence: Evidence, job: Job) -> OutOfRangeFinding:
    """In data that is sorted by class, a batch's labels are all alike and match no sample. Its classes still tell."""
    if finding.kind is not kinds.TARGET or finding.sample is None or finding.sample.text:
        return finding
    from .files.files import class_names

    return finding._replace(sample=finding.sample._replace(classes=class_names(job.deliveries()[0].source.dataset())))


def _add_lead(finding: OutOfRangeFinding, evidence: Evidence, job: Job) -> OutOfRangeFinding:
    if not finding.job_has_dataset or not finding.kind.may_come_from_data or finding.sample_row():
        return finding
    from .lead.lead import find_lead

    return finding._replace(lead=find_lead(job.deliveries()))


#: A step may use the answers of those before it.
_STEPS = (_add_origin, _add_sample, _add_classes, _add_lead)


def diagnose(job: Job, finding: OutOfRangeFinding, evidence: Evidence | None, guard: Guard) -> OutOfRangeFinding:
    if evidence is not None:
        for step in _STEPS:
            with guard.contain_internal_errors():
                finding = step(finding, evidence, job)
    with guard.contain_internal_errors():
        return finding._replace(hint=hints.hint_for(finding))
    return finding
