"""Where findings arrive, and leave as errors, warnings, notes and lines on stderr."""

import atexit
import collections
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._deferred.pending import Backlog
from .._errors import OutOfRangeError, error_class
from .._guard import Guard
from .._kernel.launcher import Launcher
from .._kernel.layout import Report
from .._report import format as message
from .._report import kinds as roles
from .._report.out_of_range import Finding, Sample, Site

_POLL_SECONDS = 0.02
_MOST_SITES = 10_000  # code that is generated without end must not grow the table without end
_MOST_PRINTED = 10  # values for each site, since a job may survive a bad one at every step
_MOST_KEPT = 64


@dataclass(slots=True)
class CallSite:
    """One line that calls one operator."""

    number: int  # stands for it on the GPU
    site: Site
    #: Whether torch's CUDA kernel asserts on a bad value.
    asserts: bool = True
    #: Whatever the site's key holds the id of.
    keep_alive: object = None
    calls: int = 0
    findings: int = 0
    latest_launch: int = 0

    @property
    def clean_calls(self) -> int:
        """Before the one that is being looked at."""
        return max(0, self.calls - self.findings - 1)


class _Recorded(NamedTuple):
    finding: Finding
    device: int
    launch: int
    asserts: bool


def from_report(report: Report, site: Site, device: int) -> Finding:
    """What is known of a bad value when its tensor is gone."""
    role, shape = report.role, report.shape
    if role is roles.OFFSET and 0 <= report.value <= report.high:
        role = roles.FALLING_OFFSET if any(report.position) else roles.FIRST_OFFSET
    tensors = f"{role.argument} {report.dtype} {list(shape)}, cuda:{device}"
    return Finding(site, role, report.value, report.position, shape, report.low, report.high, report.ignored, tensors)


def _may_pass(found: Finding) -> bool:
    """CUDA does not assert on some offsets, and some of its kernels cut an index to 32 bits first."""
    if found.role in (roles.OFFSET, roles.FIRST_OFFSET):
        return True
    cut = (found.value + 2**31) % 2**32 - 2**31
    return isinstance(found.value, int) and cut != found.value and found.low <= cut <= found.high


def print_late(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is gone
        sys.stderr.write(f"gpuguard: {text}\n")
        sys.stderr.flush()


class Inbox:
    def __init__(self, trace: Callable[[Finding, Any], Sample | None]) -> None:
        #: Answers for the faults that happen here.
        self.guard = Guard()
        self.guard.name = "checks"
        self._trace = trace
        self.sites: dict[Hashable, CallSite] = {}
        self._numbered = [CallSite(0, Site("an operator"), calls=sys.maxsize // 2, findings=sys.maxsize)]
        #: The loss calls whose bad targets were ignored.
        self.tolerated = 0
        #: Whether an operator has run on a copy that differs from its original, as a checkpoint must then do again.
        self.has_mended = False
        self.after_fork()

    def after_fork(self) -> None:
        """A child inherits neither the watcher nor the memory that it reads."""
        self._lock = threading.RLock()
        #: The deferred checks that have not been answered.
        self.backlog = Backlog()
        #: The launchers whose rings are read, each with the last report that was.
        self.watched: dict[Launcher, int] = {}
        self.watcher: threading.Thread | None = None
        self._recorded: collections.deque[_Recorded] = collections.deque(maxlen=_MOST_KEPT)
        self._withdrawn: collections.deque[tuple[int, int]] = collections.deque(maxlen=_MOST_KEPT)
        self._printed: dict[Site, set[str]] = collections.defaultdict(set)
        self._latest_launch: dict[int, int] = {}

    def add_site(self, key: Hashable, describe: Callable[[], Site], asserts: bool, keep_alive: object) -> CallSite:
        if len(self._numbered) >= _MOST_SITES:
            return self._numbered[0]
        site = describe()
        with self._lock:
            self._numbered.append(added := CallSite(len(self._numbered), site, asserts, keep_alive))
            return self.sites.setdefault(key, added)

    # Showing a finding. Whatever goes wrong here costs detail, and never the finding.

    def traced(self, finding: Finding, values: Any = None) -> Finding:
        """With its sample, if that can be found. `values` is the checked array, on the host."""
        with self.guard.harmless():
            return finding._replace(sample=self._trace(finding, values))
        return finding

    def _hint(self, finding: Finding) -> str | None:
        with self.guard.harmless():
            return message.hint(finding)
        return None

    def text(self, finding: Finding, outcome: str | None) -> str:
        with self.guard.harmless():
            return message.describe(finding, self._hint(finding), outcome)
        return f"{finding.site.op} got {finding.value} at {list(finding.position)}, which is out of range"

    def error(self, finding: Finding, outcome: str | None, *, index_error: bool = False) -> OutOfRangeError:
        place, caller, sample = finding.site.place, finding.site.caller, finding.sample
        return error_class(index_error)(
            self.text(finding, outcome),
            op=finding.site.op,
            value=finding.value,
            position=finding.position,
            count=finding.survey and finding.survey.bad_count,
            filename=place and place.filename,
            lineno=place and place.lineno,
            hint=self._hint(finding),
            sample=sample and sample.index,
            source=sample and sample.source,
            caller=caller and (caller.filename, caller.lineno),
        )

    # Findings that nobody waits for. Reading them makes no CUDA call, so it works after the context has died.

    def watch(self, launcher: Launcher) -> None:
        """Print its findings as they come, since NCCL's watchdog aborts past every hook."""
        if launcher in self.watched:
            return
        with self._lock:
            if not self.watched:
                atexit.register(self.poll)
                watcher = threading.Thread(target=self._keep_polling, name="gpuguard-watcher", daemon=True)
                with contextlib.suppress(RuntimeError):  # no thread can start, so they wait for an error or the exit
                    watcher.start()
                    self.watcher = watcher
            self.watched.setdefault(launcher, -1)

    def _keep_polling(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.poll()

    def withdraw(self, site: CallSite) -> None:
        """torch refused the site's latest call on the host, so a finding of that call is moot."""
        with self._lock:
            self._withdrawn.append((site.number, site.latest_launch))

    def poll(self) -> None:
        with self._lock, self.guard.harmless():
            for launcher, last in self.watched.items():
                self._latest_launch[launcher.device], reports = launcher.ring.peek()
                for report in (report for report in reports if report.sequence > last):
                    self.watched[launcher] = report.sequence
                    if (report.site, report.launch) not in self._withdrawn:
                        self._receive(report, launcher.device)

    def _receive(self, report: Report, device: int) -> None:
        site = self._numbered[report.site]
        finding = from_report(report, site.site, device)._replace(clean_calls=site.clean_calls)
        site.findings += 1
        self._recorded.append(_Recorded(finding, device, report.launch, site.asserts))
        printed, value = self._printed[site.site], f"{finding.role.number} {finding.value}"
        if value not in printed and len(printed) < _MOST_PRINTED:
            printed.add(value)
            print_late(self.text(finding, message.LATE))

    def give_up_deferred(self) -> None:
        """The context is lost, so the deferred findings can only be reported as recorded ones are."""
        with self._lock:
            for finding in self.backlog.abandon():
                self._recorded.append(_Recorded(finding, -1, 0, asserts=True))
                print_late(self.text(finding, message.LATE_AND_MENDED))

    def late_reports(self, context_lost: bool) -> list[tuple[str, bool]]:
        """The findings that may lie behind a late CUDA error, each with whether it surely is the cause."""
        with self._lock:
            self.poll()
            if context_lost:
                self.give_up_deferred()
            known = [each for each in self._recorded if each.finding.role is not roles.FIRST_OFFSET]
            # Nothing runs after an assert, so a later launch shows that the job went on.
            last = [each for each in known if each.launch == self._latest_launch.get(each.device)]
        shown = [(each, message.LATE_AND_MENDED, True) for each in known if not each.launch]
        if fatal := [each for each in last if each.asserts and not _may_pass(each.finding)]:
            shown += [(each, message.LATE_AND_FATAL, True) for each in fatal]
        elif context_lost and last:
            shown += [(each, message.LATE_AND_SUSPECT, False) for each in last]
        elif earlier := [each for each in known if each.launch and not _may_pass(each.finding)]:
            shown.append((earlier[-1], message.LATE, False))  # another stream may have launched just in time
        return [(f"gpuguard: {self.text(self.traced(each.finding), outcome)}", sure) for each, outcome, sure in shown]
