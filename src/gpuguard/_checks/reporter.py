"""Has a finding diagnosed, and delivers it through the journal. It imports no torch.

A bug in any of these steps costs detail, and never the finding itself.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import OutOfRangeError, error_class
from .._findings import kinds
from .._findings.finding import Finding, Outcome
from .._findings.journal import journal
from .._findings.out_of_range import CallInfo, OutOfRangeFinding
from .._guard import Guard
from .._kernel.layout import KernelResult

if TYPE_CHECKING:
    from .deferred.budget import ToleranceBudget

#: What an error and its `Finding` both have.
_SHARED_FIELDS = ("op", "value", "filename", "lineno", "hint", "sample", "source")


class Evidence(NamedTuple):
    """What a diagnosis may read besides the finding. Whoever passes this allows it to run torch's CPU operators."""

    #: The checked tensor's values on the host, unless they are gone.
    values: Any = None
    #: The checked tensor itself, only while the operator's call is still on the stack.
    tensor: Any = None


#: Returns the finding with its sample, its hint and so on. The guard is for containing the bugs of each part.
Diagnose = Callable[[OutOfRangeFinding, Evidence | None, Guard], OutOfRangeFinding]


def finding_from_result(result: KernelResult, call: CallInfo, device: int) -> OutOfRangeFinding:
    """Return what is known of a bad value from the kernel's result alone, when its tensor is gone."""
    kind = kinds.KINDS[result.tag]
    if kind is kinds.OFFSET and 0 <= result.value <= result.high:
        kind = kinds.FALLING_OFFSET if any(result.position) else kinds.FIRST_OFFSET
    tensors = f"{kind.argument} {result.dtype} {list(result.shape)}, cuda:{device}"
    return OutOfRangeFinding(
        call, kind, result.value, result.position, result.shape, result.low, result.high, result.ignored, tensors
    )


class Reporter:
    def __init__(self, diagnose: Diagnose) -> None:
        #: The guard that `status()` shows as failed after a bug here. Until one starts, a placeholder serves
        #: `check_targets`.
        self.guard = Guard()
        self.guard.name = "checks"
        #: Set when `tolerate` or deferred mode is first used.
        self.budget: ToleranceBudget | None = None
        self._diagnose = diagnose

    def diagnose(self, finding: OutOfRangeFinding, evidence: Evidence | None = None) -> OutOfRangeFinding:
        """Return the finding with all that can be said of its cause. Without evidence, that is only a hint."""
        with self.guard.contain_internal_errors():
            return self._diagnose(finding, evidence, self.guard)
        return finding

    def message(self, finding: OutOfRangeFinding, closing: str | None) -> str:
        """Return the finding's text, closed by sentences from `outcomes`."""
        with self.guard.contain_internal_errors():
            return finding.message(closing)
        return f"{finding.call.op} got {finding.value} at {list(finding.position)}, which is out of range"

    def _for_programs(self, finding: OutOfRangeFinding, outcome: Outcome, closing: str | None) -> Finding:
        """Under `tolerate`, the message also says why that did not help."""
        with self.guard.contain_internal_errors():
            closing = self.budget.complete(finding, closing) if self.budget else closing
        return finding.for_programs(outcome, self.message(finding, closing))

    def deliver(self, finding: Finding, key: Hashable = None, series: Hashable = None) -> None:
        with self.guard.contain_internal_errors():
            journal.add(finding, key=key, series=series)

    def report(self, finding: OutOfRangeFinding, closing: str, key: Hashable, series: Hashable = None) -> None:
        """Deliver a finding that there is no call to raise from. The journal prints it."""
        self.deliver(self._for_programs(finding, "reported", closing), key, series)

    def error(
        self, finding: OutOfRangeFinding, closing: str | None, *, index_error: bool = False, key: Hashable = None
    ) -> OutOfRangeError:
        """Deliver a finding unless its key is known, and return its error. With `index_error` that is an IndexError."""
        public = self._for_programs(finding, "raised", closing)
        self.deliver(public, key)
        caller = finding.call.caller
        return error_class(index_error)(
            public.message,
            position=finding.position,
            count=finding.stats.bad_count if finding.stats else None,
            caller=(caller.filename, caller.lineno) if caller else None,
            **{name: getattr(public, name) for name in _SHARED_FIELDS},
        )
