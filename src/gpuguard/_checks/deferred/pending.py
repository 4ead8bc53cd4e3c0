"""The deferred checks whose findings have not been raised yet."""

import collections
import threading
import time
from collections.abc import Hashable
from ctypes import c_void_p

from ..._cuda import driver
from ..._findings import kinds, outcomes
from ..._findings.journal import journal
from ..._findings.out_of_range import OutOfRangeFinding
from ..._fork import never_free
from ..._kernel.launcher import Launcher
from ..._kernel.layout import FIRST_RESULT, LATEST_LAUNCH, KernelResult
from ..reporter import Evidence, Reporter
from .deferred_launch import DeferredCall

# Beyond any of these, no more is deferred until a backward has come. The first two are for each queue.
_MAX_RUNNING = 1024
_MAX_FAILED = 16
_MAX_QUEUES = 64
#: How long a finding at a line that is being trained may wait for its backward, before it is reported.
_GRACE_SECONDS = 1

_DISABLE_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_NOT_READY = 600  # CUDA_ERROR_NOT_READY

FailedCall = tuple[KernelResult, DeferredCall]


class StreamQueue:
    """One thread's checks on one stream, oldest first."""

    def __init__(self, launcher: Launcher, stream: int) -> None:
        self.launcher = launcher
        self.thread = threading.current_thread()
        #: The calls whose results have not been collected, and those that turned out to have a bad value.
        self.running: collections.deque[DeferredCall] = collections.deque()
        self.failed: list[FailedCall] = []
        self._stream = c_void_p(stream)
        self._event: c_void_p | None = None

    def collect_oldest(self) -> None:
        """Read the result of the oldest running check, which must have finished."""
        call = self.running.popleft()
        result = call.state.result()
        if result:
            self.failed.append((result, call))
        call.launch.used_states.append(call.state)

    def collect_all(self) -> None:
        while self.running:
            self.collect_oldest()

    def peek_failed(self) -> list[FailedCall]:
        """Return the bad values that have reached the host, without collecting any. It makes no CUDA call."""
        failed = self.failed.copy()
        if self.running and self.launcher.ring.is_mapped():
            for call in self.running:
                state = call.state
                if state.result_words[FIRST_RESULT] == state.launch:
                    _, results = state.buffer.peek()
                    failed += [(result, call) for result in results]
        return [(result, call) for result, call in failed if not call.is_discarded]

    def record_event(self) -> None:
        """Mark how far the stream has come, so that `wait` does not also wait for what is queued later."""
        with driver.inside(self.launcher.context):
            self._event = self._event or driver.pointer("cuEventCreate", _DISABLE_TIMING)
            driver.call("cuEventRecord", self._event, self._stream)

    def wait(self, timeout: float | None) -> None:
        """Sync with the recorded event, and collect all results. After a timeout, the checks stay as they are."""
        with driver.inside(self.launcher.context):
            if timeout is not None:
                deadline = time.monotonic() + timeout
                while driver.library().cuEventQuery(self._event) == _NOT_READY:
                    if time.monotonic() > deadline:
                        return
                    time.sleep(0.001)
            driver.call("cuEventSynchronize", self._event)
            event = self._event
            self._event = None
            driver.call("cuEventDestroy_v2", event)
        self.collect_all()


class PendingChecks:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        #: Whether any operator has run on a copy that differs from its original. A checkpoint that runs it again must
        #: then get such a copy too, even after the settings have changed.
        self.has_changed_arguments = False
        self._reset()

    def _reset(self) -> None:
        self.queues: dict[Hashable, StreamQueue] = {}
        #: Whether further calls must be checked at once.
        self.is_full = False
        self._training_threads: set[threading.Thread] = set()
        self._lock = threading.RLock()

    def after_fork(self) -> None:
        """The parent reports its own checks. The child must not even free their CUDA tensors."""
        never_free(self.queues)
        self._reset()

    def add(self, call: DeferredCall, stream: int) -> None:
        """Add a call whose check has just been launched."""
        launcher = call.launch.launcher
        key = (threading.get_ident(), launcher, stream)
        with self._lock:
            queue = self.queues.get(key)
            if queue is None:
                queue = self.queues[key] = StreamQueue(launcher, stream)
            running = queue.running
            running.append(call)
            # A stream runs its launches in order. So once the second has begun, the first has finished.
            while len(running) > 1 and running[1].state.result_words[LATEST_LAUNCH] == running[1].state.launch:
                queue.collect_oldest()
            if len(running) >= _MAX_RUNNING or len(queue.failed) >= _MAX_FAILED or len(self.queues) > _MAX_QUEUES:
                self.is_full = True

    def discard_finding(self, copy: object) -> None:
        """Ignore any finding of the call that has just been given this sanitized copy, since torch has refused it."""
        with self._lock:
            for queue in self.queues.values():
                if queue.running and queue.running[-1].arrays[0][1] is copy:
                    queue.running[-1].is_discarded = True

    def take(self, *, everyone: bool) -> list[StreamQueue]:
        """Remove and return the pending checks that this thread should wait for.

        Those are its own, and those of threads that never call backward, such as DataParallel's replicas. Checks of
        other training threads stay, so that each gets its own error. With `everyone`, take them all.
        """
        this_thread = threading.current_thread()
        with self._lock:
            self._training_threads = {this_thread} | self._training_threads.intersection(threading.enumerate())
            others = set() if everyone else self._training_threads - {this_thread}
            self.is_full = False
            taken = [self.queues.pop(key) for key, queue in list(self.queues.items()) if queue.thread not in others]
            # Once the program has closed its context, there is nothing to wait for and nothing more to read.
            closed = [queue for queue in taken if not queue.launcher.ring.is_mapped()]
            for queue in closed:
                for result, call in queue.peek_failed():
                    self._report(result, call, Evidence())
        return [queue for queue in taken if queue not in closed]

    def put_back(self, queues: list[StreamQueue]) -> None:
        """Undo `take`. Each queue is its own key, since a newer one may have its thread and its stream."""
        with self._lock:
            self.queues.update({queue: queue for queue in queues})

    def peek_failed(self) -> list[FailedCall]:
        with self._lock:
            return [failed for queue in self.queues.values() for failed in queue.peek_failed()]

    def _report(self, result: KernelResult, call: DeferredCall, evidence: Evidence | None) -> None:
        key = call.journal_key(result)
        if not journal.has(key):
            self._reporter.report(self._reporter.diagnose(call.finding(result), evidence), outcomes.STILL_PENDING, key)

    def report_overdue(self, evidence: Evidence | None, *, is_exiting: bool = False) -> None:
        """Report findings in case the process is killed. They stay pending, so a backward that does come raises.

        A line that a backward has followed before is given some time, so that a job in training sees each only once.
        So is a target under `tolerate`, which would otherwise be printed again as it is tolerated.
        """
        tolerates = bool(self._reporter.budget and self._reporter.budget.limit)
        with self._lock:
            for result, call in self.peek_failed():
                call.seen_at = call.seen_at or time.monotonic()
                is_in_training = call.launch.site.calls_in_last_step > 0
                can_wait = is_in_training or (tolerates and result.tag == kinds.TARGET.number)
                if is_exiting or not can_wait or time.monotonic() - call.seen_at >= _GRACE_SECONDS:
                    self._report(result, call, evidence)

    def abandon(self) -> list[tuple[OutOfRangeFinding, Hashable]]:
        """Forget all checks, because the context is lost, and return their findings with the journal's keys."""
        with self._lock:
            failed = self.peek_failed()
            self.queues = {}
        return [
            (call.launch.site.count_finding(call.finding(result), call.number), call.journal_key(result))
            for result, call in failed
        ]
