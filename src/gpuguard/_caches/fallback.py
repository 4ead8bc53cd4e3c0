"""Chooses where a broken cache goes: persistent storage, else the job's scratch, else a temp folder.

The choice depends on nothing but the user and the machine, so ranks agree on it and later runs find
it warm. Users' caches live at these paths: they must not change between releases.
"""

import contextlib
import itertools
import os
import stat
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from . import paths as places
from . import probe
from .cache import Cache
from .probe import UID

SCRATCH_VARIABLES = ("SCRATCH", "PSCRATCH", "SLURM_TMPDIR", "LOCAL_SCRATCH", "PBS_JOBFS")
_LAST_RESORTS = ("XDG_RUNTIME_DIR", "ProgramData", "PUBLIC")
_SPARE_NAMES = ("", "-1", "-2")  # in case another user has taken the first


def _open_to_all(folder: str | Path) -> bool:
    return UID is not None and os.path.isdir(folder) and bool(os.stat(folder).st_mode & stat.S_IWOTH)


def _ascii_spelling(folder: str) -> str:
    if sys.platform == "win32" and not folder.isascii():
        import ctypes

        existing, short = probe.nearest_existing(folder), ctypes.create_unicode_buffer(1024)
        if 0 < ctypes.windll.kernel32.GetShortPathNameW(existing, short, len(short)) < len(short):
            return short.value + folder.removeprefix(existing)
    return folder


def _roots(cache_dir: str | None) -> Iterator[tuple[str, bool]]:
    """Each candidate, and whether other users can write beside it."""
    import platformdirs  # a healthy machine never gets here, and is spared the import

    own = f"gpuguard-{zlib.crc32(os.fsencode(places.user_name() or '')) if UID is None else UID}"
    if cache_dir:
        yield (os.path.join(cache_dir, own), True) if _open_to_all(cache_dir) else (cache_dir, False)
    personal = [os.path.expanduser(os.path.join("~", ".cache", "gpuguard"))]
    with contextlib.suppress(KeyError, OSError, RuntimeError, ValueError):  # no home
        personal.insert(0, platformdirs.user_cache_dir("gpuguard", appauthor=False, opinion=False))
    for root in filter(os.path.isabs, personal):
        yield root, _open_to_all(os.path.dirname(root))
    bases = [os.environ.get(name, "") for name in (*SCRATCH_VARIABLES, *places.TEMP_VARIABLES)]
    bases += ["/tmp", "/var/tmp", *(os.environ.get(name, "") for name in _LAST_RESORTS), "/dev/shm"]
    for base in bases:
        # A parent process may have pointed TMPDIR into the fallback itself.
        if os.path.isabs(base) and os.path.isdir(base) and own not in base:
            yield from ((os.path.join(base, own + spare), True) for spare in _SPARE_NAMES)


def _is_safe(root: str, shared: bool) -> bool:
    """The caches hold code that gets loaded, so nobody else may be able to put any there."""
    if UID is None:
        return True
    for folder in (Path(root), *Path(root).parents):
        if os.path.lexists(folder) and _open_to_all(folder.parent) and folder.lstat().st_uid not in (UID, 0):
            return False
    if not shared or not os.path.lexists(root):
        return True
    found = os.lstat(root)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == UID and not found.st_mode & 0o077


def find(cache: Cache, cache_dir: str | None, *, create: bool) -> str | None:
    for wish, (root, shared) in itertools.product((*cache.wishes, bool), _roots(cache_dir)):
        if places.is_unexpanded(root):
            continue
        root = _ascii_spelling(root) if cache.needs_ascii else root
        path = os.path.normpath(os.path.join(root, cache.name, cache.subfolder()))
        with contextlib.suppress(OSError):
            if (cache.needs_ascii and not path.isascii()) or not _is_safe(root, shared):
                continue
            if not wish(path) or cache.problem_of(path):
                continue
            if create:
                os.makedirs(root, 0o700, exist_ok=True)
                if not _is_safe(root, shared):  # someone else came first
                    continue
                for folder in (os.path.join(root, cache.name), path):
                    os.makedirs(folder, 0o700, exist_ok=True)
            return path
    return None
