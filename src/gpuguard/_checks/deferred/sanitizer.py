"""The state that the sanitizing hook and the sync after backward share."""

from collections.abc import Callable

from ..._errors import OutOfRangeError
from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..call_sites import CallSite
from ..shared_state import SharedState
from .budget import ToleranceBudget
from .pending import PendingChecks
from .tolerated import ToleratedFindings


class Sanitizer:
    def __init__(self, shared: SharedState, newest_batch: Callable[[], int]) -> None:
        self.shared = shared
        self.pending = PendingChecks(shared.reporter)
        self.budget = ToleranceBudget(shared.reporter)
        self.tolerated = ToleratedFindings(newest_batch)
        #: Whether any operator has run on a copy that differs from its original. A checkpoint that runs it again must
        #: then get such a copy too, even after the settings have changed.
        self.has_changed_arguments = False
        shared.tolerance = self.budget
        shared.async_findings.deferred = self.pending
        shared.async_findings.complete_outcome = self.budget.complete_outcome

    def tolerate_or_refuse(
        self,
        finding: OutOfRangeFinding,
        site: CallSite,
        any_target_left: bool,
        outcome: str | None,
        *,
        index_error: bool = False,
    ) -> OutOfRangeError | None:
        """Tolerate a finding if the budget allows it. Otherwise, return the error to raise."""
        self.has_changed_arguments = True
        why_not = self.budget.why_not(finding, any_target_left)
        if why_not:
            return self.shared.error(finding, outcome, why_not=why_not, index_error=index_error)
        self.budget.spend(finding)
        self.tolerated.add(finding, site)
        return None

    def recently_tolerated(self, max_steps: int) -> OutOfRangeFinding | None:
        """Return the latest finding that was tolerated, if it is at most this many steps old. It makes no CUDA call.

        A deferred finding that is still waiting for its backward counts too, since its operator has run on the copy.
        """
        for result, call in reversed(self.pending.peek_failed()):
            finding = call.finding(result)
            if self.budget.limit and finding.kind is kinds.TARGET:
                return self.shared.reporter.with_sample(finding)
        return self.tolerated.latest(max_steps)
