"""What all range checks share, whichever guard runs them. It imports no torch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._cuda.driver import DriverError
from .._explain import sticky
from .._guard import Guard
from .._kernel.loader import KernelGuard
from .._settings import Settings
from .async_findings import AsyncFindings
from .call import CallSiteRegistry
from .reporter import Reporter

if TYPE_CHECKING:
    from .._torch.hooks import HookKey, Hooks
    from .checker import Checker


class SharedState:
    """It outlives any choice of settings."""

    def __init__(self, kernel: KernelGuard, reporter: Reporter) -> None:
        self.kernel = kernel
        self.reporter = reporter
        self.sites = CallSiteRegistry()
        self.async_findings = AsyncFindings(self.sites, reporter)

    def after_fork(self) -> None:
        self.async_findings.after_fork()


def is_sticky_error(error: Exception) -> bool:
    """Return whether an error, the driver's or torch's, only says that the program had already lost its context."""
    return error.is_sticky if isinstance(error, DriverError) else sticky.is_sticky_error(error)


class RangeGuard(Guard):
    def __init__(self, shared: SharedState, hooks: "Hooks") -> None:
        self.shared = shared
        self.hooks = hooks

    def checker_for(self, settings: Settings) -> Callable[[], "Checker"]:
        """Return a function that gives the checker. A healthy job on the CPU never needs one, or the kernel's code."""

        @functools.cache
        def checker() -> "Checker":
            from .checker import Checker

            return Checker(self.shared, use_kernel=settings.kernel == "fused")

        return checker

    def set_checks(self, checks: Mapping["HookKey", Sequence[Any]]) -> None:
        # Removing a hook is safe only while no other thread can enter it, and the polling thread may be diagnosing.
        with self.shared.async_findings.lock:
            self.hooks.set_checks(self, checks)

    def has_kernel(self, settings: Settings) -> bool:
        return settings.kernel == "fused" and not self.shared.kernel.failure

    def report_bug(self, error: Exception) -> None:
        """An earlier assert of the program's may surface in a check. That is no bug, and torch is about to raise it."""
        if not is_sticky_error(error):
            super().report_bug(error)
