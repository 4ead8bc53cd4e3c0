"""Asks the operating system whether memory can be read, since reading memory that is gone ends the process.

An array that does not own its memory may outlive it, as one does whose memory map has been closed.
"""

import ctypes
import mmap
import os
import sys
from errno import EFAULT

if sys.platform == "win32":
    _COMMITTED = 0x1000
    _READABLE = 0xEE  # Every PAGE_ protection but PAGE_NOACCESS and PAGE_EXECUTE.
    _GUARD_PAGE = 0x100
    _kernel32 = ctypes.WinDLL("kernel32")

    class _Region(ctypes.Structure):
        """MEMORY_BASIC_INFORMATION."""

        _fields_ = (
            ("start", ctypes.c_size_t),
            ("allocation", ctypes.c_size_t * 2),
            ("size", ctypes.c_size_t),
            ("state", ctypes.c_uint32),
            ("protection", ctypes.c_uint32),
            ("type", ctypes.c_uint32),
        )

    def is_readable(address: int, size: int) -> bool:
        region = _Region()
        end = address + size
        while address < end:
            if not _kernel32.VirtualQuery(ctypes.c_void_p(address), ctypes.byref(region), ctypes.sizeof(region)):
                return False
            if region.state != _COMMITTED or region.protection & _GUARD_PAGE or not region.protection & _READABLE:
                return False
            address = region.start + region.size
        return True

else:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.msync.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    _MS_ASYNC = 1
    _Spans = ctypes.c_size_t * 4
    _scratch = ctypes.create_string_buffer(2)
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
