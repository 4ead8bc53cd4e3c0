"""Host memory to which the kernel writes its results. It can still be read after an assert has ended the context."""

import ctypes
import errno
import os
import sys
from collections.abc import Sequence
from ctypes import c_int64, c_size_t, c_void_p
from typing import Any

from .._cuda import driver
from .._signals import pass_on_signal
from . import layout
from .layout import FIRST_RESULT, LATEST_LAUNCH, RESULT_WORDS, SIGNATURE, KernelResult

_PORTABLE_AND_MAPPED = 3  # CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP


def allocate_mapped_words(count: int) -> tuple[Any, int]:
    """Return zeroed host memory that kernels can write, and its address on the device. It is never freed.

    torch's pinned memory would not do: it may be only registered, and then Windows maps it at another address.
    """
    host = driver.pointer("cuMemHostAlloc", c_size_t(8 * count), _PORTABLE_AND_MAPPED)
    ctypes.memset(host, 0, 8 * count)
    address = driver.pointer("cuMemHostGetDevicePointer_v2", host, 0).value
    return (c_int64 * count).from_address(host.value or 0), address or 0


def read_if_mapped(words: Any) -> bytes:
    """Return a copy of a ctypes array of up to 4,096 bytes. If its memory is gone, raise OSError and do not crash."""
    if sys.platform == "win32":  # There, ctypes turns an access violation into OSError.
        return ctypes.string_at(words, ctypes.sizeof(words))
    try:
        reader, writer = os.pipe()
    except OSError as error:
        pass_on_signal(error)  # A handler's TimeoutError is an OSError too.
        # The process has run out of file descriptors. access() needs none, and fails with EFAULT if it cannot read its
        # path. It is only the second choice, because another thread could close the context before we read.
        if ctypes.CDLL(None, use_errno=True).access(words, os.F_OK) and ctypes.get_errno() == errno.EFAULT:
            raise
        return bytes(words)
    try:
        # The operating system does the reading, and answers a bad address with an error.
        return os.read(reader, os.write(writer, words))
    finally:
        os.close(reader)
        os.close(writer)


class ResultBuffer:
    """A ring of the latest `capacity` results, and the device memory that the kernel needs for writing to it."""

    def __init__(self, words: Any, address: int, scratch_address: int, capacity: int) -> None:
        #: Read these directly only after something has shown that the context still exists.
        self.words = words
        self.address = address
        self.scratch_address = scratch_address
        self.capacity = capacity
        self._signature = int.from_bytes(os.urandom(7)) + 1
        words[SIGNATURE] = self._signature

    def _snapshot(self) -> Sequence[int]:
        """Return a copy of the words, or none if the memory has been unmapped, or has since been given to others."""
        try:
            words = memoryview(read_if_mapped(self.words)).cast("q")
        except OSError as error:
            pass_on_signal(error)
            return ()
        return words if len(words) == len(self.words) and words[SIGNATURE] == self._signature else ()

    def is_mapped(self) -> bool:
        """Return False if the program has closed its context, as numba.cuda.close() does. It makes no CUDA call."""
        return bool(self._snapshot())

    def peek(self) -> tuple[int, list[KernelResult]]:
        """Return the number of the latest launch that has begun, and the results, oldest first, with no CUDA call."""
        words = self._snapshot()
        if not words:
            return 0, []
        starts = range(FIRST_RESULT, len(words), RESULT_WORDS)
        entries = [slice(start, start + RESULT_WORDS) for start in starts if words[start]]
        # An entry that differs at a second reading was being overwritten.
        again = self._snapshot() if entries else words
        results = [layout.unpack_result(words[entry]) for entry in entries if words[entry] == again[entry]]
        return words[LATEST_LAUNCH], sorted(results, key=lambda result: result.sequence)


def allocate_result_buffers(count: int, capacity: int, stream: c_void_p) -> list[ResultBuffer]:
    """Return new buffers for the current context. It syncs with the stream."""
    size = FIRST_RESULT + capacity * RESULT_WORDS
    words, address = allocate_mapped_words(count * size)
    scratch = driver.pointer("cuMemAlloc_v2", c_size_t(count * layout.SCRATCH_SIZE))
    driver.call("cuMemsetD8Async", scratch, 0, c_size_t(count * layout.SCRATCH_SIZE), stream)
    driver.call("cuStreamSynchronize", stream)
    return [
        ResultBuffer(
            (c_int64 * size).from_buffer(words, 8 * size * index),
            address + 8 * size * index,
            (scratch.value or 0) + layout.SCRATCH_SIZE * index,
            capacity,
        )
        for index in range(count)
    ]
