"""What all range checks share, whichever guard runs them. It outlives any one choice of settings."""

import threading
from typing import Protocol

from .._errors import OutOfRangeError
from .._findings import outcomes
from .._findings.out_of_range import OutOfRangeFinding
from .._kernel.loader import KernelGuard
from .._torch.private.state import gradients_are_off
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


class LossSync(threading.local):
    """Notes, for each thread, that a loss's check has synced. The GPU is then idle, so one more sync costs little."""

    happened = False

    def note(self) -> None:
        """Count a sync, unless it was for a validation loss, which no backward follows."""
        self.happened = not gradients_are_off()

    def take(self) -> bool:
        """Return whether that has happened since the last call."""
        happened = self.happened
        self.happened = False
        return happened


class SharedState:
    def __init__(self, kernel: KernelGuard, reporter: Reporter) -> None:
        self.kernel = kernel
        self.reporter = reporter
        self.sites = CallSiteRegistry()
        self.async_findings = AsyncFindings(self.sites, reporter)
        self.loss_sync = LossSync()
        #: Set when `tolerate` or deferred mode is first used.
        self.tolerance: Tolerance | None = None

    def error(
        self, finding: OutOfRangeFinding, outcome: str | None, *, why_not: str | None = None, index_error: bool = False
    ) -> OutOfRangeError:
        """Return a finding's error. If `tolerate` is set, the message ends with why this was not tolerated."""
        tolerance = self.tolerance
        if tolerance and tolerance.limit:
            not_tolerated = outcomes.NOT_TOLERATED.format(why_not or tolerance.why_not_here(finding))
            outcome = f"{outcome}\n{not_tolerated}" if outcome else not_tolerated
        return self.reporter.error(finding, outcome, index_error=index_error)

    def after_fork(self) -> None:
        self.sites.after_fork()
        self.async_findings.after_fork()
