"""The deferred checks that the GPU has not answered yet."""

import collections
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from ctypes import c_void_p
from typing import Any, Protocol

from .._cuda import driver
from .._kernel.launcher import Launcher, Slot
from .._kernel.layout import LATEST_LAUNCH, Report
from .._report.out_of_range import Finding

# Beyond these, a check waits for the ones before it, as it must in a program that never calls backward.
_MOST_WAITING, _MOST_FOUND, _MOST_LANES = 1024, 16, 64
_NO_TIMING, _NOT_READY = 2, 600


class Deferred(Protocol):
    #: Each original and its copy.
    arrays: list[tuple[Any, Any]]
    #: The slot goes back to its `slots`.
    plan: Any
    withdrawn: bool

    def as_reported(self, report: Report) -> Finding:
        """It makes no CUDA call."""


class Lane:
    """One thread's checks on one stream, oldest first."""

    def __init__(self, launcher: Launcher, stream: int) -> None:
        self.launcher, self.stream, self.thread = launcher, c_void_p(stream), threading.current_thread()
        self.waiting: collections.deque[tuple[Slot, Any]] = collections.deque()
        self.found: list[tuple[Report, Any]] = []
        self._event: c_void_p | None = None

    def answer_oldest(self) -> None:
        slot, call = self.waiting.popleft()
        if report := slot.report():
            self.found.append((report, call))
        call.plan.slots.append(slot)

    def mark(self) -> None:
        """Note how far the stream has come, so that `finish` does not wait for what is queued later."""
        with driver.inside(self.launcher.context):
            self._event = self._event or driver.pointer("cuEventCreate", _NO_TIMING)
            driver.call("cuEventRecord", self._event, self.stream)

    def finish(self, patience: float | None) -> None:
        with driver.inside(self.launcher.context):
            if patience is not None:
                deadline = time.monotonic() + patience
                while driver.library().cuEventQuery(self._event) == _NOT_READY:
                    if time.monotonic() > deadline:
                        return
                    time.sleep(0.001)
            driver.call("cuEventSynchronize", self._event)
            event, self._event = self._event, None
            driver.call("cuEventDestroy_v2", event)
        self.answer_all()

    def answer_all(self) -> None:
        while self.waiting:
            self.answer_oldest()


class Backlog:
    def __init__(self) -> None:
        self.lanes: dict[Hashable, Lane] = {}
        #: Whether a check should settle the others before it adds to them.
        self.is_full = False
        self._trainers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._lock = threading.RLock()

    def add(self, launcher: Launcher, stream: int, slot: Slot, call: Deferred) -> None:
        key = threading.get_ident(), launcher, stream
        with self._lock:
            lane = self.lanes.get(key) or self.lanes.setdefault(key, Lane(launcher, stream))
            waiting = lane.waiting
            waiting.append((slot, call))
            # Once a launch has begun, the one before it has finished.
            while len(waiting) > 1 and (after := waiting[1][0]).words[LATEST_LAUNCH] == after.launch:
                lane.answer_oldest()
            if len(waiting) >= _MOST_WAITING or len(lane.found) >= _MOST_FOUND or len(self.lanes) > _MOST_LANES:
                self.is_full = True

    def withdraw(self, copy: object) -> None:
        """torch refused the call that got this copy, so its finding is moot."""
        with self._lock:
            for lane in self.lanes.values():
                if lane.waiting and lane.waiting[-1][1].arrays[0][1] is copy:
                    lane.waiting[-1][1].withdrawn = True

    def take(self, *, everyone: bool) -> list[Lane]:
        """A thread that trains answers for its own checks, and for those of threads that only run forward."""
        own = threading.current_thread()
        with self._lock:
            self._trainers.add(own)
            others = {thread for thread in self._trainers if thread.is_alive() and not everyone} - {own}
            self.is_full = False
            return [self.lanes.pop(key) for key, lane in list(self.lanes.items()) if lane.thread not in others]

    def put_back(self, lanes: list[Lane]) -> None:
        with self._lock:
            self.lanes |= {lane: lane for lane in lanes}

    def abandon(self) -> Iterator[Finding]:
        """What had been found by the time that the context was lost."""
        with self._lock:
            lanes, self.lanes = self.lanes, {}
        for lane in lanes.values():
            for slot, call in lane.waiting:
                lane.found += [(report, call) for report in slot.mailbox.peek()[1] if report.launch == slot.launch]
            yield from (call.as_reported(report) for report, call in lane.found if not call.withdrawn)
