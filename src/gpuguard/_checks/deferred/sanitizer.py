"""The state that the sanitizing hook and the sync after backward share."""

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..reporter import Evidence
from ..shared_state import SharedState
from .budget import ToleranceBudget
from .pending import PendingChecks


class Sanitizer:
    def __init__(self, shared: SharedState) -> None:
        self.shared = shared
        self.pending = PendingChecks(shared.reporter)
        self.budget = ToleranceBudget(shared.reporter)
        #: Whether any operator has run on a copy that differs from its original. A checkpoint that runs it again must
        #: then get such a copy too, even after the settings have changed.
        self.has_changed_arguments = False
        self._latest_tolerated: OutOfRangeFinding | None = None
        shared.reporter.budget = self.budget
        shared.async_findings.deferred = self.pending

    def try_to_tolerate(self, finding: OutOfRangeFinding, any_target_left: bool) -> OutOfRangeFinding | None:
        """Tolerate a finding if the budget allows it. Otherwise, return it with the reason."""
        self.has_changed_arguments = True
        why_not = self.budget.why_not(finding, any_target_left)
        if why_not:
            return finding._replace(why_not_tolerated=why_not)
        self.budget.spend(finding)
        self._latest_tolerated = finding
        return None

    def latest_tolerated(self) -> OutOfRangeFinding | None:
        """Return the latest finding that was tolerated. It makes no CUDA call.

        A deferred finding that is still waiting for its backward counts too, since its operator has run on the copy.
        """
        for result, call in reversed(self.pending.peek_failed()):
            finding = call.finding(result)
            if self.budget.limit and finding.kind is kinds.TARGET:
                return self.shared.reporter.diagnose(finding, Evidence())
        return self._latest_tolerated

    def after_fork(self) -> None:
        self.pending.after_fork()
        self._latest_tolerated = None
