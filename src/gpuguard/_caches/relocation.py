"""Moves a cache that cannot work, with its entries, so that it keeps its hits. A healthy job never imports this.

An image may come with a prebuilt, read-only cache and no compiler. Teaching each library to look in two folders would
not reach its child processes, such as Inductor's compile workers. So the new folder gets real subfolders, in which
the library can write, with a symbolic link to each old file. The old folder is only ever read.
"""

import glob
import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._cuda import driver
from .._guard import CacheStatus, warn_once
from .._signals import ignoring
from .._text import printable
from . import damage, fallback, paths, probe
from .cache import Cache, Condition, log_repair
from .damage import ANY_TRITON_KEY, INDUCTOR_KEY
from .libraries.inductor import Inductor
from .libraries.vllm import Vllm

_CUPY_CALLBACKS = r"(lib)?cupy_(callback|cufft)\w*\..+"
#: Where each library keeps its entries, with one regular expression for each level. Nothing else is looked at, since a
#: cache's variable may name a folder that holds the user's data too. numba, torch's kernels and the builds of torch's
#: extensions and of FlashInfer are missing, because those libraries use no folder that they cannot write.
_ENTRIES = {
    "cuda_driver": ("index", "[0-9a-f]/[0-9a-f]/[0-9a-f]+"),
    "cupy": (r"[0-9a-f]{32,}\w*\.(cubin|ltoir|hsaco)", r"jitify_.+\.json", _CUPY_CALLBACKS),
    "cupy_callbacks": (_CUPY_CALLBACKS,),
    "flashinfer": ("cubins/[0-9a-f]{40}",),
    "flashinfer_cubins": (".+",),
    "inductor": (
        # AOTInductor's folders, which have longer names, are left out. It builds a model again each time, and writes
        # to the earlier files in place.
        r"[a-z2-7]{2}/[a-z0-9]{51,64}(\..+)?",
        "(fxgraph|aotautograd)/[a-z0-9]{2}|[a-z0-9]{50,}/.+",
        "cache/[0-9a-f]{64}",
        r"dynamo/code_state.*|[0-9a-f]{64}",
        rf"triton/\d+/{ANY_TRITON_KEY}",
    ),
    "inductor_headers": (rf"{INDUCTOR_KEY}\.h(\.[gp]ch)?",),
    "tilelang": ("[0-9a-f]{64}", r"\d+\.\d+.*/\w+-\w+/\w[\w-]*/.+"),
    "triton": (ANY_TRITON_KEY,),
    "vllm": ("torch_compile_cache/.+/.+", "modelinfos/.+", "deep_gemm/cache/.+", r"gpu_p2p_access_cache_.+\.json"),
    "warp": ("wp_.+_[0-9a-f]{7}", "lto|cutile/.+"),
}
#: Inductor and vLLM keep their Triton kernels in these subfolders, but only while Triton's variable is not set.
_NESTED_TRITON = {Inductor: "triton/[0-9]*", Vllm: "torch_compile_cache/*/*/triton_cache"}
#: Libraries write such files again in place. Through a link, that would fail or change the old file.
_REWRITTEN = (".py", ".cu", ".json", ".best_config", ".kernel_perf", ".load_ok", ".pkl")
_LOCKS = re.compile(r"(.*\.)?lock")
#: This file in the new folder records which entries it shows, so that a later run need not compare every file.
_RECORD = ".gpuguard-entries"
_RESERVED_BYTES = 64 * 1024**2


def redirect(cache: Cache, condition: Condition, cache_dir: str | None, as_written: list[str]) -> CacheStatus | None:
    """Move a broken cache with its entries, and log that. Return its status, or None if no other folder would work.

    Warn too, if the move goes against the user's wishes or costs them something.
    """
    path = fallback.find(cache, cache_dir, create=True)
    if path is None:
        return None
    is_complete = keep_entries(cache, [*cache.folders(), *as_written], path, chosen_by_user=condition.chosen_by_user)
    cache.move(path)
    message = f"gpuguard moved the {cache.name} cache to {printable(path)}, because {condition.problem}."
    log_repair(message)

    reason = str(condition.problem)
    drawbacks = []
    if condition.chosen_by_user:
        where = f" in {cache.variable}" if cache.variable else ""
        drawbacks.append(f"That overrides the path that you set{where}.")
    if not is_complete:
        drawbacks.append("Some or all of the entries in the old folder will not be used.")
    if cache_dir and not path.startswith(cache_dir):
        drawbacks.append(f"It could not go to cache_dir={printable(repr(cache_dir))}.")
    if cache.is_settled_by_cuda and driver.started():
        drawbacks.append("CUDA has started, so it may be too late for this process: call gpuguard.install() sooner.")
        reason += "; perhaps too late for this process"
    if drawbacks:
        opt_out = f"To opt out, leave {cache.setting!r} out of caches=... or GPUGUARD_CACHES."
        warn_once(" ".join([message, *drawbacks, opt_out]))
    return CacheStatus("redirected", path, reason)


def follow_temp_folder(caches: list[Cache]) -> None:
    """Keep the entries of the caches that the temp folder has taken along, as it does Inductor's default."""
    for cache in caches:
        old, new = cache.status.path, next(iter(cache.folders()), None)
        if cache.status.state == "ok" and old and new and old != new:
            keep_entries(cache, [old], new, chosen_by_user=False)
            cache.status = CacheStatus("redirected", new, "it lies in the temp folder, which has moved")


def give_up(cache: Cache, condition: Condition) -> CacheStatus:
    """Let the library run without its cache, as far as it can, and return the cache's status."""
    path = condition.path
    cannot_be_created = not path or (not os.path.isdir(path) and probe.write_problem(path))
    if cache.variable and cache.created_at_import and cannot_be_created:
        # The import only needs the folder to exist, and the root folder always does.
        os.environ[cache.variable] = os.path.abspath(os.sep)
    # The driver survives a folder that it cannot write, and may still find its old entries there.
    if cache.off_switch and not (cache.name == "cuda_driver" and any(probe.walk(*cache.folders()))):
        os.environ.setdefault(*cache.off_switch)
    state = "off" if cache.is_switched_off() else "broken"
    return CacheStatus(state, path, f"{condition.problem}, and no other folder can be used")


def keep_entries(cache: Cache, old_folders: Sequence[str], new_folder: str, *, chosen_by_user: bool) -> bool:
    """Show the old folders' entries in the new one, and return False if any is left behind.

    Call this before the move. What the new folder holds already stays, so several ranks may do this at once, and a
    later run completes what a killed one began.
    """
    if cache.name not in _ENTRIES:
        return cache.shares_folder or not any(probe.walk(*old_folders))
    if cache.name == "triton" and not cache.configured_folder():
        old_folders = [*old_folders, *_nested_triton_folders(cache)]
    # A default folder in /tmp may have been made by another user, and a cache holds code that gets run.
    trusted = [folder for folder in old_folders if chosen_by_user or not fallback.is_planted(folder)]

    destination = Path(cache.folder_of_entries(new_folder, is_old=False))
    sources = [cache.folder_of_entries(folder, is_old=True) for folder in trusted]
    entries = {source: _entries_in(cache, source) for source in sources if Path(source) != destination}
    is_complete = not any(entries.values()) or _show_all(cache, entries, destination)
    return is_complete and len(trusted) == len(old_folders)


def _nested_triton_folders(triton: Cache) -> Iterator[str]:
    for owner, pattern in _NESTED_TRITON.items():
        for folder in owner(triton.guard).folders():
            if not fallback.is_planted(folder):
                yield from glob.glob(os.path.join(glob.escape(folder), pattern))


def _entries_in(cache: Cache, folder: str) -> list[str]:
    """Return the library's entries in a folder, as paths below it."""
    return sorted(_find(folder, [pattern.split("/") for pattern in _ENTRIES[cache.name]]))


def _find(folder: str, patterns: list[list[str]]) -> Iterator[str]:
    with ignoring(OSError):
        for name in os.listdir(folder):
            remainders = [pattern[1:] for pattern in patterns if re.fullmatch(pattern[0], name)]
            if [] in remainders:
                yield name
            elif remainders:
                yield from (os.path.join(name, below) for below in _find(os.path.join(folder, name), remainders))


def _fingerprint(cache: Cache, entries: dict[str, list[str]], destination: Path) -> bytes:
    """Return a value that changes if the old folders gain an entry, or the new one loses one of theirs."""
    shown = set(_entries_in(cache, str(destination)))
    missing = [entry for found in entries.values() for entry in found if entry not in shown]
    return hashlib.sha256(ascii((entries, missing)).encode()).hexdigest().encode()


def _show_all(cache: Cache, entries: dict[str, list[str]], destination: Path) -> bool:
    """Link or copy the files of each old folder's entries, and return False if any is left behind."""
    record = destination / _RECORD
    with ignoring(OSError):
        if record.read_bytes() == _fingerprint(cache, entries, destination):
            return True

    is_complete = True
    with ignoring(OSError):
        for source, found in entries.items():
            for entry in found:
                is_complete &= _show_entry(cache, os.path.join(source, entry), source, destination)
        record.write_bytes(_fingerprint(cache, entries, destination))
        return is_complete
    return False


def _show_entry(cache: Cache, entry: str, source: str, destination: Path) -> bool:
    """Link or copy an entry's files, and return False if some are unusable."""
    files = [Path(entry)]
    if os.path.isdir(entry):
        files = [Path(item) for item in probe.walk(entry) if not item.is_dir(follow_symlinks=False)]
    files = [file for file in files if not _LOCKS.fullmatch(file.name) and not file.is_relative_to(destination)]
    unusable = {path for file in files for path in _unusable_with(cache, file, source)}
    # Version 0.3.0 linked a large folder as a whole, so that the library could add nothing to it.
    for below in sorted({level for file in files for level in file.relative_to(source).parents}):
        with ignoring(OSError):
            if (destination / below).readlink() == source / below:
                (destination / below).unlink()
    for file in files:
        if file not in unusable:
            _show_file(cache, file, destination / file.relative_to(source))
    return not unusable and os.access(entry, os.R_OK)


def _unusable_with(cache: Cache, file: Path, source: str) -> list[Path]:
    """If a file is unreadable or damaged, return all that must be left behind for the library to build it again."""
    rule = damage.rule_for(cache.name, file, source)
    if os.access(file, os.R_OK) and not (rule and rule.finds_damage(file)):
        return []
    return rule.to_remove(file) if rule else [file]


def _show_file(cache: Cache, file: Path, place: Path) -> None:
    if place.exists():
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    # Renaming replaces a link whose file has gone, and never shows half a copy to another rank.
    unfinished = place.with_name(f".gpuguard-{os.urandom(8).hex()}")
    try:
        if not _must_be_copied(cache, file):
            with ignoring(OSError):  # Some file systems have no links.
                unfinished.symlink_to(file)
        if not unfinished.is_symlink():
            _copy(file, unfinished)
        os.replace(unfinished, place)
    finally:
        unfinished.unlink(missing_ok=True)


def _must_be_copied(cache: Cache, file: Path) -> bool:
    if file.is_dir():  # It is a link that the library made.
        return False
    # Windows lets few users make links, and the driver does not say which of its files it rewrites.
    if paths.WINDOWS or cache.name == "cuda_driver" or file.suffix in _REWRITTEN:
        return True
    return file.suffix == ".so" and not probe.allows_exec(str(file))


def _copy(file: Path, copy: Path) -> None:
    # The old entries must not fill the disk on which the job has to compile its new ones.
    disk = shutil.disk_usage(copy.parent)
    if disk.total and disk.free - file.stat().st_size < min(disk.total // 4, _RESERVED_BYTES):
        raise OSError(f"there is no room for {file}")
    shutil.copyfile(file, copy)
