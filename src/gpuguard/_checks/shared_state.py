"""What all range checks share, whichever guard runs them. It outlives any choice of settings, and needs no torch."""

from .._kernel.loader import KernelGuard
from .async_findings import AsyncFindings
from .call_sites import CallSiteRegistry
from .reporter import Reporter


class SharedState:
    def __init__(self, kernel: KernelGuard, reporter: Reporter) -> None:
        self.kernel = kernel
        self.reporter = reporter
        self.sites = CallSiteRegistry()
        self.async_findings = AsyncFindings(self.sites, reporter)

    def after_fork(self) -> None:
        self.async_findings.after_fork()
