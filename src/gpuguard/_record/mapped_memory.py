"""Asks the operating system whether memory can be read, since reading memory that is gone ends the process.

An array that does not own its memory may outlive it, as one does whose memory map has been closed.
"""

import ctypes
import mmap
import os
import sys
from errno import EFAULT

_scratch = ctypes.create_string_buffer(2)

if sys.platform == "win32":
    _kernel32 = ctypes.WinDLL("kernel32")
    _THIS_PROCESS = ctypes.c_void_p(-1)

    def is_readable(address: int, size: int) -> bool:
        # Windows unmaps a file's view as a whole, so the two ends stand for the rest.
        ends = map(ctypes.c_void_p, (address, address + size - 1))
        return all(_kernel32.ReadProcessMemory(_THIS_PROCESS, end, _scratch, ctypes.c_size_t(1), None) for end in ends)

else:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.msync.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    _MS_ASYNC = 1
    _Spans = ctypes.c_size_t * 4
    _into_scratch = _Spans(ctypes.addressof(_scratch), 2)

    def is_readable(address: int, size: int) -> bool:
        # This call writes nothing, and fails if any page of the range is not mapped.
        offset = address % mmap.PAGESIZE
        if _libc.msync(address - offset, offset + size, _MS_ASYNC):
            return False
        if not hasattr(_libc, "process_vm_readv"):
            return True
        # A mapped file may have been cut short. The kernel's own read of the two ends fails where ours would crash.
        ends = _Spans(address, 1, address + size - 1, 1)
        count: int = _libc.process_vm_readv(os.getpid(), _into_scratch, 1, ends, 2, None)
        return count == 2 or (count < 0 and ctypes.get_errno() != EFAULT)  # A sandbox may refuse the call.
