"""A ring of messages in memory that a training process shares with its DataLoader workers.

A pipe would carry a message to one reader only, and would block the writer once it is full. Here every process reads
every message, all in the same order, and nobody waits for a reader.
"""

import contextlib
import mmap
import multiprocessing.reduction
import os
import struct
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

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
    """One process's end of the ring. A child starts to read where its parent had got to."""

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
