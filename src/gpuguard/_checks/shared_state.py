"""What all range checks share, whichever guard runs them. It outlives any choice of settings, and needs no torch."""

from typing import Protocol

from .._errors import OutOfRangeError
from .._findings import outcomes
from .._findings.out_of_range import OutOfRangeFinding
from .._kernel.loader import KernelGuard
from .async_findings import AsyncFindings
from .call_sites import CallSiteRegistry
from .reporter import Reporter


class Tolerance(Protocol):
    """The budget of `tolerate`, as the checks that cannot tolerate anything see it."""

    limit: int

    @property
    def used(self) -> int:
        """How much of the limit has been charged."""

    def why_not_here(self, finding: OutOfRangeFinding) -> str:
        """Return why a finding that is about to be raised was not tolerated."""


class SharedState:
    def __init__(self, kernel: KernelGuard, reporter: Reporter) -> None:
        self.kernel = kernel
        self.reporter = reporter
        self.sites = CallSiteRegistry()
        self.async_findings = AsyncFindings(self.sites, reporter)
        #: Set when `tolerate` or deferred mode is first used.
        self.tolerance: Tolerance | None = None

    def closing(self, finding: OutOfRangeFinding, outcome: str | None, why_not: str | None = None) -> str | None:
        """Return a finding's closing sentences. If `tolerate` is set, they end with why this was not tolerated."""
        tolerance = self.tolerance
        if not tolerance or not tolerance.limit:
            return outcome
        not_tolerated = outcomes.NOT_TOLERATED.format(why_not or tolerance.why_not_here(finding))
        return f"{outcome}\n{not_tolerated}" if outcome else not_tolerated

    def error(
        self, finding: OutOfRangeFinding, outcome: str | None, *, why_not: str | None = None, index_error: bool = False
    ) -> OutOfRangeError:
        """Deliver a finding that has been diagnosed, and return the error to raise for it."""
        return self.reporter.error(finding, self.closing(finding, outcome, why_not), index_error=index_error)

    def after_fork(self) -> None:
        self.sites.after_fork()
        self.async_findings.after_fork()
