"""Keeps a reading in this process from spoiling the DataLoader workers that are forked later.

Many datasets open their file at the first read, so that each worker has its own. After an audit all workers would
inherit one descriptor, whose offset they share, and would read each other's rows. Putting the dataset's attributes
back, or reading a copy of it, corrupts other kinds of dataset. So the dataset is left alone, and each child reopens
the file.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from .._guard import warn
from .._signals import pass_on_signal
from .._text import printable

_DESCRIPTORS = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"


class _Handle(NamedTuple):
    descriptor: int
    device: int
    inode: int
    flags: int
    is_file: bool


#: The read-only files that a reading has left open, and whether it was that of a stream.
_left_open: dict[_Handle, bool] = {}
#: Their offsets at the latest fork. The child cannot ask for them, since the parent may have read on by then.
_offsets: dict[_Handle, int] = {}


@contextlib.contextmanager
def sparing_later_workers(*, is_stream: bool) -> Iterator[None]:
    earlier = _all_handles()
    try:
        yield
    finally:
        others = []
        for handle in sorted(_all_handles() - earlier):
            if handle.is_file and handle.flags & os.O_ACCMODE == os.O_RDONLY and _DESCRIPTORS.startswith("/proc"):
                _left_open[handle] = is_stream
            elif not handle.flags & os.O_APPEND:  # A log is written at its end, whoever else has it open.
                others.append(os.path.realpath(f"{_DESCRIPTORS}/{handle.descriptor}"))
        if others:
            warn(
                f"Reading the dataset in this process has left {printable(', '.join(others))} open. DataLoader workers "
                "that are forked later would share it, and may then read wrong data. Pass num_workers=1 to audit or "
                "skip_bad, so that a worker does the reading."
            )


def _all_handles() -> set[_Handle]:
    if not hasattr(os, "fork") or not os.path.isdir(_DESCRIPTORS):
        return set()
    return {handle for name in os.listdir(_DESCRIPTORS) if (handle := _inspect(int(name)))}


def _inspect(descriptor: int) -> _Handle | None:
    """Describe a file, a pipe or a socket. Anything else, such as a device or a folder, carries no samples."""
    import fcntl

    try:
        status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except OSError as error:
        pass_on_signal(error)
        return None  # It has been closed.
    if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
        return None
    return _Handle(descriptor, status.st_dev, status.st_ino, flags, stat.S_ISREG(status.st_mode))


def _note_offsets() -> None:
    _offsets.clear()
    for handle, is_stream in list(_left_open.items()):
        if _inspect(handle.descriptor) != handle:
            del _left_open[handle]
            continue
        offset = os.lseek(handle.descriptor, 0, os.SEEK_CUR)
        # A stream that never rewinds counts on each new worker to start at the beginning.
        _offsets[handle] = 0 if is_stream and offset == os.fstat(handle.descriptor).st_size else offset


def _reopen() -> None:
    for handle, offset in _offsets.items():
        own = os.open(f"{_DESCRIPTORS}/{handle.descriptor}", handle.flags & ~os.O_NOFOLLOW)
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, handle.descriptor, os.get_inheritable(handle.descriptor))
        os.close(own)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_offsets, after_in_child=_reopen)
