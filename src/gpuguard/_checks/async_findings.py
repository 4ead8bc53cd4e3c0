"""Collects the findings of checks that did not sync, reports them, and offers them as notes for torch's error.

The kernel writes them to a ring in host memory. Reading that makes no CUDA call, so it works after the context dies.
"""

import collections
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from .._explain.markers import PREFIX
from .._findings import kinds, outcomes
from .._findings.journal import journal
from .._findings.out_of_range import OutOfRangeFinding
from .._guard import WATCHER_THREAD
from .._kernel.layout import KernelResult
from .._signals import pass_on_signal
from .call import CallSite, CallSiteRegistry
from .reporter import Evidence, Reporter, finding_from_result

if TYPE_CHECKING:
    from .._kernel.launcher import Launcher
    from .deferred.pending import PendingChecks

_POLL_SECONDS = 0.02
# A job may survive a bad value at every step, so only so many different values are reported for each line.
_MAX_REPORTED = 10
_MAX_KEPT = 64


class _Recorded(NamedTuple):
    finding: OutOfRangeFinding
    device: int
    launch: int
    #: Whether torch's kernel is sure to assert on this value.
    asserts: bool


def _may_pass(finding: OutOfRangeFinding) -> bool:
    """Return True if torch may not assert on the value: it ignores some offsets, and cuts some indices to 32 bits."""
    if finding.kind is kinds.OFFSET:
        return True
    as_int32 = (finding.value + 2**31) % 2**32 - 2**31
    return isinstance(finding.value, int) and as_int32 != finding.value and finding.low <= as_int32 <= finding.high


def _has_time_for_torch() -> bool:
    """Return whether the polling thread may look for a sample before it reports a finding.

    NCCL's watchdog aborts the process soon after an assert, and a thread that is inside torch aborts Python's exit.
    """
    distributed: Any = sys.modules.get("torch.distributed")
    try:
        uses_nccl = distributed.is_initialized() and "nccl" in distributed.get_backend_config()
    except (AttributeError, RuntimeError, ValueError):  # torch lacks the package, or the group has just been destroyed.
        uses_nccl = False
    return not uses_nccl and threading.main_thread().is_alive()


class AsyncFindings:
    def __init__(self, sites: CallSiteRegistry, reporter: Reporter) -> None:
        self._sites = sites
        self._reporter = reporter
        #: Deferred mode's checks, once it is used. Their findings must be seen even if no backward raises them.
        self.deferred: PendingChecks | None = None
        self.after_fork()

    def after_fork(self) -> None:
        """Start afresh. A child inherits neither the polling thread nor the memory that it reads."""
        #: The polling thread calls torch only while it holds this.
        self.lock = threading.RLock()
        #: The launchers whose rings are polled, each with the sequence number of the last result that was read.
        self.polled: dict[Launcher, int] = {}
        self._latest_launch_by_device: dict[int, int] = {}
        self._recorded: collections.deque[_Recorded] = collections.deque(maxlen=_MAX_KEPT)
        self._abandoned: collections.deque[OutOfRangeFinding] = collections.deque(maxlen=_MAX_KEPT)
        #: Pairs of a site's number and a launch's.
        self._discarded: collections.deque[tuple[int, int]] = collections.deque(maxlen=_MAX_KEPT)

    def start_polling(self, launcher: "Launcher") -> None:
        """Report a device's findings as they arrive, since the process may be killed, as by NCCL's watchdog."""
        if launcher in self.polled:
            return
        with self.lock:
            if not self.polled:
                journal.collect_with(self.poll)
                try:
                    threading.Thread(target=self._poll_forever, name=WATCHER_THREAD, daemon=True).start()
                except RuntimeError as error:  # Without a thread, findings still come out with an error, or at exit.
                    pass_on_signal(error)
            self.polled.setdefault(launcher, -1)

    def _poll_forever(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.poll(is_urgent=not _has_time_for_torch())

    def discard_finding(self, site: CallSite) -> None:
        """Ignore any finding of the site's latest call. torch has refused that call, as for a wrong shape."""
        with self.lock:
            self._discarded.append((site.number, site.latest_launch[0]))

    def poll(self, is_urgent: bool = False) -> None:
        """Read and report the results that have arrived. If that is urgent, they get a hint but no sample."""
        evidence = None if is_urgent else Evidence()
        with self.lock, self._reporter.guard.contain_internal_errors():
            for launcher, last_read in self.polled.items():
                self._latest_launch_by_device[launcher.device], results = launcher.ring.peek()
                for result in results:
                    if result.sequence > last_read:
                        self.polled[launcher] = result.sequence
                        self._receive(result, launcher.device, evidence)
            if self.deferred:
                self.deferred.report_overdue(evidence)

    def _receive(self, result: KernelResult, device: int, evidence: Evidence | None) -> None:
        if (result.site, result.launch) in self._discarded:
            return
        site = self._sites.by_number[result.site]
        finding = site.count_finding(finding_from_result(result, site.call, device))
        latest_launch, step, gradients_are_off = site.latest_launch
        if latest_launch == result.launch:
            finding = finding._replace(step=step, gradients_are_off=gradients_are_off)
        key = (site.call, finding.kind, str(finding.value))  # As text, so that one NaN equals another.
        if not journal.has(key) and journal.count_in(site.call) < _MAX_REPORTED:
            finding = self._reporter.diagnose(finding, evidence)
            self._reporter.report(finding, outcomes.RECORDED, key, site.call)
        if finding.kind is not kinds.FIRST_OFFSET:  # CUDA never reads it, so it is behind no error.
            self._recorded.append(_Recorded(finding, device, result.launch, site.asserts and not _may_pass(finding)))

    def adopt_deferred(self) -> None:
        """Report and keep the findings of the pending deferred checks. The context is lost, so none can be raised."""
        with self.lock:
            for finding, key in self.deferred.abandon() if self.deferred else ():
                finding = self._reporter.diagnose(finding, Evidence())
                self._abandoned.append(finding)
                self._reporter.report(finding, outcomes.REPLACED_BUT_FATAL, key)

    def notes_for_error(self, context_lost: bool) -> list[tuple[str, bool]]:
        """Return the findings that may lie behind an asynchronous error, each with whether it surely is the cause."""
        with self.lock:
            self.poll()
            if context_lost:
                self.adopt_deferred()
            notes = [(finding, outcomes.REPLACED_BUT_FATAL, True) for finding in self._abandoned]
            notes += self._suspects(context_lost)
        return [(self._note(finding, outcome), is_the_cause) for finding, outcome, is_the_cause in notes]

    def _note(self, finding: OutOfRangeFinding, outcome: str) -> str:
        if not finding.job_has_dataset:  # No sample has been looked for yet.
            finding = self._reporter.diagnose(finding, Evidence())
        return PREFIX + self._reporter.message(finding, outcome)

    def _suspects(self, context_lost: bool) -> list[tuple[OutOfRangeFinding, str, bool]]:
        # A device-side assert stops all later kernels. So only a finding from the device's last check can have killed
        # the context: if another check ran after it, the bad value did not assert.
        last = [entry for entry in self._recorded if entry.launch == self._latest_launch_by_device.get(entry.device)]
        if any(entry.asserts for entry in last):
            return [(entry.finding, outcomes.RECORDED_AND_FATAL, True) for entry in last if entry.asserts]
        if context_lost and last:
            return [(entry.finding, outcomes.RECORDED_AND_SUSPECT, False) for entry in last]
        # A check on another stream may have slipped in before the assert, so the latest finding is still worth showing.
        return [(entry.finding, outcomes.RECORDED, False) for entry in self._recorded if entry.asserts][-1:]
