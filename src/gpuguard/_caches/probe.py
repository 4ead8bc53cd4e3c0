"""Finds out whether a folder can serve as a cache. It leaves nothing behind, and its cost is bounded."""

import collections
import contextlib
import itertools
import os
import sys
from collections.abc import Iterator

_PROBE_BYTES = 16 * 1024  # more than file systems keep inside an inode
_LEAST_FREE_BYTES = 256 * 1024
_MOST_ENTRIES = 128

UID = None if sys.platform == "win32" else os.geteuid()


def nearest_existing(path: str) -> str:
    while not os.path.lexists(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path


def _open_unnamed(folder: str) -> int:
    """tempfile would do, but on Windows it retries a refused folder two billion times."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # not on NFS, for one
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600)
    path = os.path.join(folder, f".gpuguard-{os.urandom(8).hex()}")
    flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
    if sys.platform == "win32":
        return os.open(path, flags | os.O_TEMPORARY | os.O_BINARY)
    descriptor = os.open(path, flags, 0o600)
    with contextlib.suppress(OSError):
        os.unlink(path)
    return descriptor


def write_problem(path: str, *, needs_exec: bool = False) -> str | None:
    """Why files cannot be written in the folder, or where it would be created."""
    folder = nearest_existing(path)
    if not os.path.isdir(folder):
        return f"{folder} is not a folder"
    try:
        # Over quota, os.access and an empty file both succeed. NFS reports it only at close.
        with open(_open_unnamed(folder), "wb") as file:
            file.write(os.urandom(_PROBE_BYTES))
        if sys.platform != "win32":
            disk = os.statvfs(folder)
            free = disk.f_frsize * (disk.f_bavail if UID else disk.f_bfree)
            if disk.f_blocks and free < _LEAST_FREE_BYTES:
                return f"{folder} is on a full disk"
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror})"
    return exec_problem(folder) if needs_exec else None


def exec_problem(path: str) -> str | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.statvfs(folder := nearest_existing(path)).f_flag & os.ST_NOEXEC:
                return f"{folder} is mounted noexec"
    return None


def walk(*paths: str) -> Iterator[os.DirEntry[str]]:
    """Everything below the folders, nearest first and lazily. Links are not followed."""
    folders = collections.deque(paths)
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)


def entry_problem(path: str, *, writes_inside_entries: bool) -> str | None:
    """Looks at a sample, so that a large cache costs no more than a small one."""
    if UID is None:
        return None
    if os.path.isdir(path) and not os.access(path, os.R_OK):
        return f"{path} cannot be read"
    for entry in itertools.islice(walk(path), _MOST_ENTRIES):
        with contextlib.suppress(OSError):  # another rank has just renamed it
            needs = os.R_OK | (os.X_OK | os.W_OK * writes_inside_entries if entry.is_dir() else 0)
            if not os.access(entry.path, needs) and os.stat(entry.path).st_uid != UID:
                return f"{entry.path} belongs to another user"
    return None
