"""Chooses where a broken cache goes: persistent storage if possible, else the job's scratch, else a temp folder.

The choice depends only on the user and the machine. So all ranks agree on it, and later runs find the cache warm.
Users' caches live at these paths, so they must not change between releases.
"""

import itertools
import os
import stat
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from .._signals import ignoring
from . import paths, probe
from .cache import Cache
from .probe import UID

_SCRATCH_VARIABLES = ("SCRATCH", "PSCRATCH", "SLURM_TMPDIR", "LOCAL_SCRATCH", "PBS_JOBFS")
_LAST_RESORT_VARIABLES = ("XDG_RUNTIME_DIR", "ProgramData", "PUBLIC")
_SUFFIXES = ("", "-1", "-2")  # Another user may have taken the plain name.


def _is_world_writable(folder: str | Path) -> bool:
    return UID is not None and os.path.isdir(folder) and bool(os.stat(folder).st_mode & stat.S_IWOTH)


def _ascii_spelling(folder: str) -> str:
    """Return the folder with the short 8.3 names of Windows, which are ASCII, if its own name is not."""
    if sys.platform == "win32" and not folder.isascii():
        import ctypes

        existing = probe.nearest_existing(folder)
        short = ctypes.create_unicode_buffer(1024)
        if 0 < ctypes.windll.kernel32.GetShortPathNameW(existing, short, len(short)) < len(short):
            return short.value + folder.removeprefix(existing)
    return folder


def _roots(cache_dir: str | None) -> Iterator[tuple[str, bool]]:
    """Yield the candidates, the best first, each with whether other users may be able to write in its parent."""
    import platformdirs  # Importing it here spares a healthy machine the time.

    user_id = zlib.crc32(os.fsencode(paths.user_name() or "")) if UID is None else UID  # Windows has no uid.
    own_name = f"gpuguard-{user_id}"
    if cache_dir and _is_world_writable(cache_dir):
        yield os.path.join(cache_dir, own_name), True
    elif cache_dir:
        yield cache_dir, False

    in_home = [os.path.expanduser(os.path.join("~", ".cache", "gpuguard"))]
    with ignoring(KeyError, OSError, RuntimeError, ValueError):  # There may be no home folder.
        in_home.insert(0, platformdirs.user_cache_dir("gpuguard", appauthor=False, opinion=False))
    for path in filter(os.path.isabs, in_home):
        yield path, _is_world_writable(os.path.dirname(path))

    parents = [os.environ.get(name, "") for name in (*_SCRATCH_VARIABLES, *paths.TEMP_VARIABLES)]
    parents += ["/tmp", "/var/tmp", *(os.environ.get(name, "") for name in _LAST_RESORT_VARIABLES), "/dev/shm"]
    for parent in parents:
        # gpuguard in a parent process may have pointed TMPDIR into the fallback itself.
        if os.path.isabs(parent) and os.path.isdir(parent) and own_name not in parent:
            for suffix in _SUFFIXES:
                yield os.path.join(parent, own_name + suffix), True


def is_planted(path: str) -> bool:
    """Return True if another user, other than root, has made a level of this path in a place such as /tmp."""
    with ignoring(OSError):
        for folder in (*reversed(Path(path).parents), Path(path)):
            if _is_world_writable(folder.parent) and folder.lstat().st_uid not in (UID, 0):
                return True
    return False


def _is_private(root: str, in_shared_place: bool) -> bool:
    """Return True if no other user can put files there. That matters because the caches hold code that gets run."""
    if UID is None:
        return True
    if is_planted(root):
        return False
    if not in_shared_place or not os.path.lexists(root):
        return True
    info = os.lstat(root)
    return stat.S_ISDIR(info.st_mode) and info.st_uid == UID and not info.st_mode & 0o077


def find(cache: Cache, cache_dir: str | None, *, create: bool) -> str | None:
    """Return the first folder in which the cache can work, or None. With `create`, also make that folder."""
    preferences = (*cache.preferences, lambda path: True)
    for is_preferred, (root, in_shared_place) in itertools.product(preferences, _roots(cache_dir)):
        if paths.is_unexpanded(root):
            continue
        if cache.needs_ascii:
            root = _ascii_spelling(root)
        own_folder = os.path.join(root, cache.name)
        path = os.path.normpath(os.path.join(own_folder, cache.fallback_subfolder()))
        if cache.needs_ascii and not path.isascii():
            continue
        with ignoring(OSError):
            if not _is_private(root, in_shared_place) or not is_preferred(path) or cache.problem_with(path):
                continue
            if create:
                os.makedirs(root, 0o700, exist_ok=True)
                if not _is_private(root, in_shared_place):  # Another user created it between our test and our makedirs.
                    continue
                # makedirs gives its mode only to the last level.
                os.makedirs(own_folder, 0o700, exist_ok=True)
                os.makedirs(path, 0o700, exist_ok=True)
            return path
    return None
