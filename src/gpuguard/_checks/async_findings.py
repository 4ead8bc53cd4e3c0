"""Collects the findings of checks that did not sync, prints them, and offers them as notes for torch's error.

The kernel writes them to a ring in host memory. Reading that makes no CUDA call, so it works after the context dies.
"""

import atexit
import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from .._explain.markers import PREFIX
from .._findings import kinds, outcomes
from .._findings.format import print_to_stderr
from .._findings.out_of_range import CallInfo, OutOfRangeFinding
from .._guard import WATCHER_THREAD
from .._kernel.launcher import Launcher
from .._kernel.layout import KernelResult
from .call_sites import CallSite, CallSiteRegistry
from .reporter import Reporter, finding_from_result

_POLL_SECONDS = 0.02
# A job may survive a bad value at every step, so only so many different values are printed for each line.
_MAX_PRINTED = 10
_MAX_KEPT = 64


class DeferredChecks(Protocol):
    """Deferred mode's pending checks, whose findings must also be seen if no backward gets to raise them."""

    def print_overdue(self) -> None:
        """Print the findings that have waited too long."""

    def abandon(self) -> Iterable[OutOfRangeFinding]:
        """Forget all checks, because the context is lost, and return what they had found."""


class _Recorded(NamedTuple):
    finding: OutOfRangeFinding
    device: int
    launch: int
    asserts: bool


def _cuda_may_accept(finding: OutOfRangeFinding) -> bool:
    """Return True if torch may not assert on the value: it ignores some offsets, and cuts some indices to 32 bits."""
    if finding.kind in (kinds.OFFSET, kinds.FIRST_OFFSET):
        return True
    if not isinstance(finding.value, int):
        return False
    as_int32 = (finding.value + 2**31) % 2**32 - 2**31
    return as_int32 != finding.value and finding.low <= as_int32 <= finding.high


class AsyncFindings:
    def __init__(self, sites: CallSiteRegistry, reporter: Reporter) -> None:
        self._sites = sites
        self._reporter = reporter
        #: Set when deferred mode is first used.
        self.deferred: DeferredChecks | None = None
        #: Adds to a finding's closing sentences. `tolerate` sets it, to say why it did not help.
        self.complete_outcome: Callable[[OutOfRangeFinding, str], str] = lambda finding, outcome: outcome
        self.after_fork()

    def after_fork(self) -> None:
        """Start afresh. A child inherits neither the polling thread nor the memory that it reads."""
        self._lock = threading.RLock()
        #: The launchers whose rings are polled, each with the sequence number of the last result that was read.
        self.polled: dict[Launcher, int] = {}
        self._latest_launch_by_device: dict[int, int] = {}
        self._recorded: collections.deque[_Recorded] = collections.deque(maxlen=_MAX_KEPT)
        self._abandoned: collections.deque[OutOfRangeFinding] = collections.deque(maxlen=_MAX_KEPT)
        #: Pairs of a site's number and a launch's.
        self._discarded: collections.deque[tuple[int, int]] = collections.deque(maxlen=_MAX_KEPT)
        self._printed: dict[CallInfo, set[str]] = collections.defaultdict(set)

    def start_polling(self, launcher: Launcher) -> None:
        """Print a device's findings as they arrive, since the process may be killed, as by NCCL's watchdog."""
        if launcher in self.polled:
            return
        with self._lock:
            if not self.polled:
                atexit.register(self.poll)
                # If no thread can be started, the findings still come out with an error, or at exit.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._poll_forever, name=WATCHER_THREAD, daemon=True).start()
            self.polled.setdefault(launcher, -1)

    def _poll_forever(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.poll()

    def discard_finding(self, site: CallSite) -> None:
        """Ignore any finding of the site's latest call. torch has refused that call, as for a wrong shape."""
        with self._lock:
            self._discarded.append((site.number, site.latest_launch))

    def poll(self) -> None:
        """Read and print the results that have arrived."""
        with self._lock, self._reporter.guard.contain_internal_errors():
            for launcher, last_read in self.polled.items():
                self._latest_launch_by_device[launcher.device], results = launcher.ring.peek()
                for result in results:
                    if result.sequence > last_read:
                        self.polled[launcher] = result.sequence
                        self._receive(result, launcher.device)
            if self.deferred:
                self.deferred.print_overdue()

    def _receive(self, result: KernelResult, device: int) -> None:
        if (result.site, result.launch) in self._discarded:
            return
        site = self._sites.by_number[result.site]
        finding = site.count_finding(finding_from_result(result, site.call, device))
        self._recorded.append(_Recorded(finding, device, result.launch, site.asserts))
        printed = self._printed[site.call]
        value = f"{finding.kind.number} {finding.value}"  # As text, so that one NaN equals another.
        if value not in printed and len(printed) < _MAX_PRINTED:
            printed.add(value)
            print_to_stderr(self._message(finding, outcomes.RECORDED))

    def _message(self, finding: OutOfRangeFinding, outcome: str) -> str:
        return self._reporter.message(finding, self.complete_outcome(finding, outcome))

    def adopt_deferred(self) -> None:
        """Print and keep the findings of the pending deferred checks. The context is lost, so they cannot be raised."""
        with self._lock:
            for finding in self.deferred.abandon() if self.deferred else ():
                self._abandoned.append(finding)
                print_to_stderr(self._message(finding, outcomes.REPLACED_BUT_FATAL))

    def notes_for_error(self, context_lost: bool, brief: bool = False) -> list[tuple[str, bool]]:
        """Return the findings that may lie behind an asynchronous error, each with whether it surely is the cause.

        Each has been printed by now. With `brief`, the note refers to that report instead of repeating it.
        """
        with self._lock:
            self.poll()
            if context_lost:
                self.adopt_deferred()
            notes = [(finding, outcomes.REPLACED_BUT_FATAL, True) for finding in self._abandoned]
            notes += self._suspects(context_lost)
        write = OutOfRangeFinding.follow_up if brief else self._message
        return [
            (PREFIX + write(self._reporter.with_sample(finding), outcome), is_the_cause)
            for finding, outcome, is_the_cause in notes
        ]

    def _suspects(self, context_lost: bool) -> list[tuple[OutOfRangeFinding, str, bool]]:
        candidates = [entry for entry in self._recorded if entry.finding.kind is not kinds.FIRST_OFFSET]
        # A device-side assert stops all later kernels. So only a finding from the device's last check can have killed
        # the context: if another check ran after it, the bad value did not assert.
        last = [entry for entry in candidates if entry.launch == self._latest_launch_by_device.get(entry.device)]
        fatal = [entry for entry in last if entry.asserts and not _cuda_may_accept(entry.finding)]
        if fatal:
            return [(entry.finding, outcomes.RECORDED_AND_FATAL, True) for entry in fatal]
        if context_lost and last:
            return [(entry.finding, outcomes.RECORDED_AND_SUSPECT, False) for entry in last]
        # A check on another stream may have slipped in before the assert, so the latest finding is still worth showing.
        earlier = [entry for entry in candidates if not _cuda_may_accept(entry.finding)]
        return [(entry.finding, outcomes.RECORDED, False) for entry in earlier[-1:]]
