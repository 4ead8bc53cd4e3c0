"""Keeps objects equal in a training process and its DataLoader workers, and brings the workers' findings home.

Each process has its own copy of such an object. A change is a call of one of its methods, which is sent through the
ring and repeated on every copy. The ring is made when the first child starts, so a loader with no workers needs none.
"""

import contextlib
import copy
import multiprocessing.context
import os
import pickle
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from .._findings.finding import Finding
from .._findings.journal import journal
from .ring import Ring

Result = TypeVar("Result")

_POLL_SECONDS = 0.05
#: The longest wait for a finding that is being logged. A handler may be stuck, or be waiting for this very thread.
_DELIVERY_SECONDS = 2


def _rebuild(states: bytes, ring: Ring | None) -> dict[bytes, Any]:
    """Set up the channel of a spawned child."""
    channel._ring = ring
    members = {}
    for kind, state in pickle.loads(states):
        member = members[state["name"]] = object.__new__(kind)
        vars(member).update(state)
        channel.add(member)
    return members


class Channel:
    _is_listening: bool

    def __init__(self) -> None:
        self._members: dict[bytes, weakref.ref[Any]] = {}
        self._ring: Ring | None = None
        self.after_fork_in_child()

    def add(self, member: Any) -> None:
        """Keep an object equal to the copies of it that have the same `name`."""
        with self._lock:
            self._members = {name: alive for name, alive in self._members.items() if alive() is not None}
            self._members[member.name] = weakref.ref(member)

    def call(self, method: Callable[..., Result], *args: object) -> Result:
        """Call a method of a shared object in every process, and return its result in this one."""
        with self._lock:
            self._send(method.__self__.name, method.__name__, args)  # type: ignore[attr-defined]
            return method(*args)

    def report(self, key: Hashable, **fields: Any) -> None:
        """Deliver a finding in the training process. If that cannot be reached, this worker prints it."""
        fields["time"] = time.time()
        with self._lock:
            if self._ring is None or self._ring.is_mine or not self._send(None, key, fields):
                self._undelivered.append((key, fields))
        self._deliver()

    def catch_up(self) -> None:
        """Repeat the calls that other processes have made."""
        if self._ring is not None and self._ring.has_news:
            with self._lock:
                if ring := self._own_or_parents_ring():
                    self._receive(ring.exchange()[0])

    def collect(self) -> None:
        self.catch_up()
        self._deliver()

    def _own_or_parents_ring(self) -> Ring | None:
        """Return the ring. A child that is no worker, such as a rank, is a training process in its own right."""
        if self._ring is not None and not self._ring.is_mine and get_worker_info() is None:
            self._ring = None
        return self._ring

    def _send(self, *message: object) -> bool:
        ring = self._own_or_parents_ring()
        if ring is None:
            return False
        earlier, was_sent = ring.exchange(pickle.dumps(message))
        self._receive(earlier)
        return was_sent

    def _receive(self, messages: list[bytes]) -> None:
        for name, subject, details in map(pickle.loads, messages):
            if name is None:
                if self._ring is not None and self._ring.is_mine:
                    self._undelivered.append((subject, details))
            elif name in self._members and (member := self._members[name]()) is not None:
                getattr(member, subject)(*details)

    def _deliver(self) -> None:
        try:
            self._delivering.acquire(timeout=_DELIVERY_SECONDS)
            with contextlib.suppress(IndexError):
                while True:
                    key, fields = self._undelivered.popleft()
                    journal.add(Finding(kind="bad_sample", **fields), key=key)  # It is made here, for its `rank`.
        finally:
            _release(self._delivering)

    # Starting a child

    def _living(self) -> list[Any]:
        return [member for alive in self._members.values() if (member := alive()) is not None]

    def _open(self) -> None:
        if self._own_or_parents_ring() is None and self._living():
            with contextlib.suppress(OSError):  # Without a ring, each worker counts and prints for itself.
                self._ring = Ring()

    def _listen(self) -> None:
        """Start the thread that delivers the workers' findings, since the loop itself runs none of our code."""
        if self._ring is None or not self._ring.is_mine or self._is_listening or not self._living():
            return
        journal.collect_with(self.collect)
        # A rank that multiprocessing has forked ends with `os._exit`.
        journal.at_exit(self.collect, os_exit_too=multiprocessing.parent_process() is not None)
        with contextlib.suppress(RuntimeError):  # There are too many threads, or Python is exiting.
            threading.Thread(target=self._poll, name="gpuguard skip_bad", daemon=True).start()
            self._is_listening = True

    def _poll(self) -> None:
        # A daemon thread that writes to stderr while Python exits aborts the process. The journal collects by then.
        is_needed = True
        while is_needed and threading.main_thread().is_alive():
            with self._lock:
                is_needed = self._is_listening = bool(self._living())
            self.collect()
            time.sleep(_POLL_SECONDS)

    def __reduce__(self) -> tuple[Any, ...]:
        """Hand a spawned child all members at once, with the position in the ring that their state belongs to."""
        with self._lock:
            self._open()
            self._listen()
            states = pickle.dumps([(type(member), vars(member)) for member in self._living()])
            return _rebuild, (states, copy.copy(self._ring))

    def before_fork(self) -> None:
        """Hold the locks, so that the child inherits no half-made change and no half-written line of stderr."""
        self._delivering.acquire(timeout=_DELIVERY_SECONDS)
        self._lock.acquire()
        self._open()

    def after_fork_in_parent(self) -> None:
        try:
            self._listen()
        finally:
            _release(self._lock)
            _release(self._delivering)

    def after_fork_in_child(self) -> None:
        self._lock = threading.RLock()
        self._delivering = threading.RLock()
        self._undelivered: deque[tuple[Hashable, dict[str, Any]]] = deque()
        self._is_listening = False


def _release(lock: Any) -> None:
    with contextlib.suppress(RuntimeError):  # This thread did not get it.
        lock.release()


channel = Channel()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=channel.before_fork,
        after_in_parent=channel.after_fork_in_parent,
        after_in_child=channel.after_fork_in_child,
    )
