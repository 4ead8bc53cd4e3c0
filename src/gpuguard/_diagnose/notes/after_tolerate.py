"""The note for an error that a tolerated label may have caused, in code that got the original."""

from collections.abc import Sequence

from ..._errors import OutOfRangeError
from ..._explain import exceptions
from ..._explain.catalogue.asserts import ASSERT
from ..._explain.catalogue.entry import Kind
from ..._explain.markers import PREFIX
from ..._findings.format import format_message
from ..._findings.out_of_range import OutOfRangeFinding
from ..._record.delivery import Delivery
from ..._torch import clock

# A GPU's assert is raised by whichever call syncs next, which may be in a later step.
_STEPS_UNTIL_AN_ASSERT_SHOWS = 2
_NEVER_FROM_A_LABEL = (OSError, MemoryError, ImportError, NameError, SyntaxError)
_HINT = (
    "tolerate protects only that call of the loss. Other code, such as a metric, still gets the original label. "
    "Correct the sample, or keep it out of the batch with gpuguard.skip_bad(dataset, num_classes, training=True)."
)


def _steps_since(step: int, deliveries: Sequence[Delivery]) -> int:
    """Return how far the job has gone on since a step. Validation runs no backward pass, but it loads batches."""
    return max(clock.backward_passes - step, sum(delivery.backward_passes >= step for delivery in deliveries))


def _may_be_cause(finding: OutOfRangeFinding, steps_since: int, error: BaseException) -> bool:
    if isinstance(error, _NEVER_FROM_A_LABEL):
        return False
    if isinstance(error, OutOfRangeError):
        line = finding.call.line
        is_same_call = line and (error.op, error.filename, error.lineno) == (finding.call.op, *line[:2])
        return steps_since == 0 and error.value == finding.value and not is_same_call
    failure = exceptions.find_failure(error)
    if failure is None:
        return steps_since == 0
    entry = failure.entry
    if entry.name == ASSERT.name or (entry.asynchronous and entry.kind is Kind.SYMPTOM):
        return steps_since <= _STEPS_UNTIL_AN_ASSERT_SHOWS
    # Any other known failure has a cause of its own, such as a full GPU, unless a kernel went out of bounds.
    return steps_since == 0 and entry.fatal


def tolerated_label_note(
    error: BaseException, finding: OutOfRangeFinding, deliveries: Sequence[Delivery]
) -> str | None:
    """Return the note, or None unless the label was tolerated just before the error, and can have caused it."""
    if finding.step is None or not _may_be_cause(finding, _steps_since(finding.step, deliveries), error):
        return None
    rows = {
        "label": f"{finding.value}, which {finding.call.op} ignored",
        "sample": finding.sample_row(),
        "where": finding.call.location(),
        "hint": _HINT,
    }
    return PREFIX + format_message("a bad label was tolerated just before this error, and may be its cause.", rows)
