"""Tests whether a folder can serve as a cache. The tests leave nothing behind, and their cost is bounded."""

import collections
import itertools
import os
import sys
from collections.abc import Iterator

from .._signals import ignoring
from .._text import printable
from . import paths

_PROBE_BYTES = 16 * 1024  # A smaller file might be stored inside its inode, which works even on a full disk.
_LEAST_FREE_BYTES = 256 * 1024
_MOST_ENTRIES = 128

#: The effective user id, or None on Windows.
UID = None if sys.platform == "win32" else os.geteuid()


def nearest_existing(path: str) -> str:
    """Return the path itself if it exists, and otherwise the nearest of its parents that does."""
    while not os.path.lexists(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path


def _open_unnamed(folder: str) -> int:
    """Open a new file that disappears when it is closed, and return its descriptor.

    `tempfile.TemporaryFile` does the same, but on Windows it tries two billion names in a folder that it may not write.
    """
    if sys.platform == "linux":
        with ignoring(OSError):  # Some file systems, such as NFS, lack O_TMPFILE.
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600)
    path = os.path.join(folder, f".gpuguard-{os.urandom(8).hex()}")
    flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
    if sys.platform == "win32":
        return os.open(path, flags | os.O_TEMPORARY | os.O_BINARY)
    descriptor = os.open(path, flags, 0o600)
    with ignoring(OSError):
        os.unlink(path)
    return descriptor


def write_problem(path: str, *, needs_exec: bool = False) -> str | None:
    """Return why files cannot be written in the folder, or None. For a missing folder, test its nearest parent."""
    folder = nearest_existing(path)
    if not os.path.isdir(folder):
        return f"{printable(folder)} is not a folder"
    try:
        # A user who is over quota still passes os.access, and can still create an empty file. So write real bytes,
        # and close the file too, because NFS reports the error only then.
        with open(_open_unnamed(folder), "wb") as file:
            file.write(os.urandom(_PROBE_BYTES))
        if sys.platform != "win32":
            disk = os.statvfs(folder)
            free_blocks = disk.f_bfree if UID == 0 else disk.f_bavail  # root may use the reserved blocks.
            if disk.f_blocks and free_blocks * disk.f_frsize < _LEAST_FREE_BYTES:
                return f"{printable(folder)} is on a full disk"
    except OSError as error:
        return paths.failure(error, f"{printable(folder)} cannot be written")
    return exec_problem(folder) if needs_exec else None


def exec_problem(path: str) -> str | None:
    """Return why shared libraries cannot be loaded from the folder, or None."""
    if sys.platform == "linux":
        folder = nearest_existing(path)
        with ignoring(OSError):
            if os.statvfs(folder).f_flag & os.ST_NOEXEC:
                return f"{printable(folder)} is mounted noexec"
    return None


def allows_exec(path: str) -> bool:
    """Return True if shared libraries can be loaded from the folder."""
    return exec_problem(path) is None


def walk(*roots: str) -> Iterator[os.DirEntry[str]]:
    """Yield everything below the folders, breadth first. Links are not followed, and unreadable folders are skipped."""
    folders = collections.deque(roots)
    while folders:
        with ignoring(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)


def ownership_problem(path: str, *, writes_in_subfolders: bool) -> str | None:
    """Return which entry of the folder belongs to another user and is closed to this one, or None.

    Only the first entries are tested, so that a large cache costs no more than a small one.
    """
    if UID is None:
        return None
    if os.path.isdir(path) and not os.access(path, os.R_OK):
        return f"{printable(path)} cannot be read"
    folder_access = os.R_OK | os.X_OK
    if writes_in_subfolders:
        folder_access |= os.W_OK
    for entry in itertools.islice(walk(path), _MOST_ENTRIES):
        with ignoring(OSError):  # Another rank may have just renamed the entry.
            access = folder_access if entry.is_dir() else os.R_OK
            if not os.access(entry.path, access) and os.stat(entry.path).st_uid != UID:
                return f"{printable(entry.path)} belongs to another user"
    return None


def file_system(path: str) -> str | None:
    """Return the type of the file system that holds the path, such as `nfs4`. Outside Linux, return None."""
    try:
        with open("/proc/self/mounts", errors="surrogateescape") as lines:
            mounts = [line.split()[1:3] for line in lines]
    except OSError:
        return None
    types = {mount_point.replace("\\040", " "): type_name for mount_point, type_name in mounts}
    path = os.path.realpath(path)
    while path not in types and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return types.get(path)
