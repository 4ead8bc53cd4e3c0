"""Host memory that the kernel reports to. It can still be read after an assert has ended the context."""

import ctypes
import os
import sys
from collections.abc import Sequence
from ctypes import c_int64, c_size_t, c_void_p
from typing import Any

from .._cuda import driver
from . import layout
from .layout import FIRST_REPORT, LATEST_LAUNCH, REPORT_WORDS, SIGNATURE, Report

_PORTABLE_AND_MAPPED = 3


def mapped_words(count: int) -> tuple[Any, int]:
    """Zeroed host memory that kernels can write, and its address for them.

    It is never freed, and it is not torch's, whose pinned memory may be merely registered.
    """
    host = driver.pointer("cuMemHostAlloc", c_size_t(8 * count), _PORTABLE_AND_MAPPED)
    ctypes.memset(host, 0, 8 * count)
    address = driver.pointer("cuMemHostGetDevicePointer_v2", host, 0).value
    return (c_int64 * count).from_address(host.value or 0), address or 0


def _copy_of(words: Any) -> bytes:
    """Raises OSError, and does not crash, if the memory is gone."""
    if sys.platform == "win32":  # ctypes catches the access violation
        return ctypes.string_at(words, ctypes.sizeof(words))
    reader, writer = os.pipe()  # the operating system does the reading, and a mailbox fits the smallest pipe
    try:
        return os.read(reader, os.write(writer, words))
    finally:
        os.close(reader)
        os.close(writer)


class Mailbox:
    def __init__(self, words: Any, address: int, scratch: int, capacity: int) -> None:
        #: Safe to read only after a driver call has shown that the context exists.
        self.words = words
        self.address, self.scratch, self.capacity = address, scratch, capacity
        self._signature = words[SIGNATURE] = int.from_bytes(os.urandom(7)) + 1

    def snapshot(self) -> Sequence[int]:
        """Empty if the program has closed its context, as numba.cuda.close() does. It makes no CUDA call.

        That unmaps this memory, and something else may then take its place.
        """
        try:
            words = memoryview(_copy_of(self.words)).cast("q")
        except OSError:
            return ()
        return words if len(words) == len(self.words) and words[SIGNATURE] == self._signature else ()

    def peek(self) -> tuple[int, list[Report]]:
        """The latest launch that has begun, and the reports, oldest first."""
        if not (words := self.snapshot()):
            return 0, []
        starts = [start for start in range(FIRST_REPORT, len(words), REPORT_WORDS) if words[start]]
        again = self.snapshot() if starts else words
        entries = (slice(start, start + REPORT_WORDS) for start in starts)
        # One that differs was being overwritten.
        reports = [layout.unpack_report(words[entry]) for entry in entries if words[entry] == again[entry]]
        return words[LATEST_LAUNCH], sorted(reports, key=lambda report: report.sequence)


def mailboxes(count: int, capacity: int, stream: c_void_p) -> list[Mailbox]:
    """Each holds the latest `capacity` reports. The context must be current."""
    size = FIRST_REPORT + capacity * REPORT_WORDS
    words, address = mapped_words(count * size)
    scratch = driver.pointer("cuMemAlloc_v2", c_size_t(count * layout.SCRATCH_SIZE))
    driver.call("cuMemsetD8Async", scratch, 0, c_size_t(count * layout.SCRATCH_SIZE), stream)
    driver.call("cuStreamSynchronize", stream)
    return [
        Mailbox(
            (c_int64 * size).from_buffer(words, 8 * size * index),
            address + 8 * size * index,
            (scratch.value or 0) + layout.SCRATCH_SIZE * index,
            capacity,
        )
        for index in range(count)
    ]
