"""The note for an error that a tolerated label may have caused, in code that got the original."""

from collections.abc import Callable

from ..._errors import OutOfRangeError
from ..._explain import exceptions
from ..._explain.catalogue.asserts import ASSERT
from ..._explain.catalogue.entry import Kind
from ..._explain.markers import PREFIX
from ..._findings.format import format_message
from ..._findings.out_of_range import OutOfRangeFinding

#: Takes a number of steps, and returns the latest tolerated finding if it is no older than that.
FindTolerated = Callable[[int], OutOfRangeFinding | None]

# A GPU's assert is raised by whichever call syncs next, which may be in a later step.
_STEPS_UNTIL_AN_ASSERT_SHOWS = 2
_NEVER_FROM_A_LABEL = (OSError, MemoryError, ImportError, NameError, SyntaxError)
_HINT = (
    "tolerate protects only that call of the loss. Other code, such as a metric, still gets the original label. "
    "Correct the sample, or keep it out of the batch with gpuguard.skip_bad(dataset, num_classes)."
)


def _possible_cause(error: BaseException, find_tolerated: FindTolerated) -> OutOfRangeFinding | None:
    finding = find_tolerated(_STEPS_UNTIL_AN_ASSERT_SHOWS)
    if finding is None or isinstance(error, _NEVER_FROM_A_LABEL):
        return None
    if isinstance(error, OutOfRangeError):
        line = finding.call.line
        is_same_call = line and (error.op, error.filename, error.lineno) == (finding.call.op, *line[:2])
        return find_tolerated(0) if error.value == finding.value and not is_same_call else None
    failure = exceptions.find_failure(error)
    if failure is None:
        return find_tolerated(0)
    entry = failure.entry
    if entry.name == ASSERT.name or (entry.asynchronous and entry.kind is Kind.SYMPTOM):
        return finding
    # Any other known failure has a cause of its own, such as a full GPU, unless a kernel went out of bounds.
    return find_tolerated(0) if entry.fatal else None


def tolerated_label_note(error: BaseException, find_tolerated: FindTolerated) -> str | None:
    """Return the note, or None if no label was tolerated just before the error, or the error cannot come from one."""
    finding = _possible_cause(error, find_tolerated)
    if finding is None:
        return None
    rows = {
        "label": f"{finding.value}, which {finding.call.op} ignored",
        "sample": finding.sample.text if finding.sample else None,
        "where": finding.call.location(),
        "hint": _HINT,
    }
    return PREFIX + format_message("a bad label was tolerated just before this error, and may be its cause.", rows)
