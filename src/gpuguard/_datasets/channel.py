"""Keeps objects equal in a training process and its DataLoader workers, and brings the workers' findings home.

Each process has its own copy of such an object. A change is a call of one of its methods, which is sent through the
ring and repeated on every copy. The ring is made when the first child starts, so a loader with no workers needs none.
"""

import contextlib
import copy
import mmap
import multiprocessing.context
import multiprocessing.reduction
import os
import pickle
import struct
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from .._findings.finding import Finding
from .._findings.journal import journal

_CAPACITY = 2**22
#: How many bytes have ever been written, and how many of those the owner has read.
_HEADER = struct.Struct("QQ")
_LENGTH = struct.Struct("I")
#: A message that starts near the end runs on past it, so none is ever split.
_SIZE = _HEADER.size + 2 * _CAPACITY

if sys.platform == "win32":

    class _Memory:
        """Named memory, with a lock. Both are objects of the kernel's, and no file is made."""

        def __init__(self, name: str | None = None, lock: Any = None) -> None:
            self._name = name or f"gpuguard-{os.urandom(16).hex()}"
            self._lock = lock or multiprocessing.get_context("spawn").Lock()
            self.bytes = mmap.mmap(-1, _SIZE, tagname=self._name)

        def __reduce__(self) -> tuple[Any, ...]:
            return _Memory, (self._name, self._lock)

        @contextlib.contextmanager
        def locked(self) -> Iterator[None]:
            self._lock.acquire(timeout=5)  # After that long its holder has been killed, and this process takes over.
            try:
                yield
            finally:
                with contextlib.suppress(ValueError):
                    self._lock.release()

else:
    import fcntl

    class _Memory:
        """Memory behind a descriptor, whose lock the kernel releases if its holder is killed."""

        def __init__(self, inherited: Any = None) -> None:
            self._descriptor = _allocate() if inherited is None else inherited.detach()
            self.bytes = mmap.mmap(self._descriptor, _SIZE)

        def __reduce__(self) -> tuple[Any, ...]:
            return _Memory, (multiprocessing.reduction.DupFd(self._descriptor),)

        @contextlib.contextmanager
        def locked(self) -> Iterator[None]:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _allocate() -> int:
        """Return memory that needs no disk, or on macOS a file with no name. Once filled, it cannot fail later."""
        has_memfd = hasattr(os, "memfd_create")
        with open(os.memfd_create("gpuguard"), "wb") if has_memfd else tempfile.TemporaryFile() as file:
            file.write(bytes(_SIZE))
            return os.dup(file.fileno())


class Ring:
    """One process's end of a ring of messages in shared memory. A child starts to read where its parent had got to.

    A pipe would carry a message to one reader only, and would block the writer once it is full. Here every process
    reads every message, all in the same order, and nobody waits for a reader.
    """

    def __init__(self) -> None:
        self.memory = _Memory()
        self.position = 0
        self._owner = os.getpid()

    @property
    def is_mine(self) -> bool:
        return self._owner == os.getpid()

    @property
    def has_news(self) -> bool:
        return bool(_HEADER.unpack_from(self.memory.bytes)[0] != self.position)

    def exchange(self, message: bytes | None = None) -> tuple[list[bytes], bool]:
        """Return the messages that this process has not yet read, and whether its own could be added after them.

        Nothing is overwritten before the owner has read it. An idle worker that has fallen a lap behind skips ahead.
        """
        with self.memory.locked():
            end, read_by_owner = _HEADER.unpack_from(self.memory.bytes)
            position = self.position if end - self.position <= _CAPACITY else read_by_owner
            unread = []
            while position < end:
                start = _HEADER.size + position % _CAPACITY + _LENGTH.size
                (length,) = _LENGTH.unpack_from(self.memory.bytes, start - _LENGTH.size)
                unread.append(self.memory.bytes[start : start + length])
                position += _LENGTH.size + length

            record = b"" if message is None else _LENGTH.pack(len(message)) + message
            fits = end + len(record) - (end if self.is_mine else read_by_owner) <= _CAPACITY
            if record and fits:
                start = _HEADER.size + end % _CAPACITY
                self.memory.bytes[start : start + len(record)] = record
                position = end = end + len(record)
            self.position = position
            self.memory.bytes[: _HEADER.size] = _HEADER.pack(end, position if self.is_mine else read_by_owner)
        return unread, fits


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
