"""Each platform has its own way to ask whether memory is there. This file needs no torch, so it runs on all."""

import ctypes
import mmap

from gpuguard._record.mapped_memory import is_readable

SIZE = 10**7


def test_a_closed_memory_map_is_not_readable(tmp_path):
    with open(tmp_path / "data", "w+b") as file:
        file.truncate(SIZE)
        memory = mmap.mmap(file.fileno(), SIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert is_readable(address, SIZE) and is_readable(address + SIZE - 3, 3)
    memory.close()
    assert not is_readable(address, SIZE)
