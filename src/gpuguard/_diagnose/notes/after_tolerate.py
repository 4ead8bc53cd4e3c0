"""The note for an error that a tolerated label may have caused, in code that got the original."""

from collections.abc import Sequence

from ..._errors import OutOfRangeError
from ..._explain import exceptions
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


def _may_be_cause(finding: OutOfRangeFinding, steps_since: int, error: BaseException) -> bool:
    if isinstance(error, OutOfRangeError):
        return steps_since == 0 and error.value == finding.value and error.op != finding.call.op
    # A known failure has a cause of its own, such as a full GPU, unless it can be an earlier kernel's.
    if failure := exceptions.find_failure(error):
        return failure.entry.asynchronous and steps_since <= _STEPS_UNTIL_AN_ASSERT_SHOWS
    return steps_since == 0 and not isinstance(error, _NEVER_FROM_A_LABEL)


def tolerated_label_note(error: BaseException, finding: OutOfRangeFinding, batches: Sequence[Delivery]) -> str | None:
    """Return the note, or None unless the label was tolerated just before the error, and can have caused it."""
    if finding.step is None:
        return None
    # Validation runs no backward pass, but it loads batches.
    batches_since = sum(batch.backward_passes >= finding.step for batch in batches)
    if not _may_be_cause(finding, max(clock.backward_passes - finding.step, batches_since), error):
        return None
    rows = {
        "label": f"{finding.value}, which {finding.call.op} ignored",
        "sample": finding.sample_row(),
        "where": finding.call.location(),
        "hint": _HINT,
    }
    return PREFIX + format_message("a bad label was tolerated just before this error, and may be its cause.", rows)
