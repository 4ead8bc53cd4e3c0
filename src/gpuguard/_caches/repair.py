"""The guards that repair caches: one moves those that cannot work, and one fixes how CuPy writes its files.

`uninstall()` does not undo a repair, because many libraries read their cache's path only once.
"""

import functools
import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from .._guard import CacheStatus, Guard, GuardStatus, warn_once
from .._imports import when_imported
from .._settings import CACHES, Settings
from .._text import printable
from . import paths
from .cache import Cache, log_repair

#: These files in `libraries/` are named after the one package that needs them, and are loaded only if it is installed.
_OPTIONAL = ("cupy", "flashinfer", "numba", "tilelang", "triton", "vllm", "warp")
#: The caches' default folders depend on these.
_SHARED_VARIABLES = ("HOME", "XDG_CACHE_HOME", "TRITON_HOME", *paths.TEMP_VARIABLES)
_UNUSED = CacheStatus("unused", None, "nothing that is installed uses it")
#: For each of CuPy's modules, the function of `cupy_fixes` that patches it.
_CUPY_FIXES = {
    "cupy.cuda.jitify": "patch_jitify",
    "cupy.cuda.compiler": "patch_compiler",
    "cupy.cuda._compiler_cache": "patch_backend",
    "cupy.fft._callback": "patch_callbacks",
}


class CachesGuard(Guard):
    """Holds every known cache, and repairs those that the `caches` setting names."""

    def __init__(self) -> None:
        self._caches: dict[type[Cache], Cache] = {}
        self._examined_settings: set[str] = set()
        self._last_inputs: object = None

    @functools.cached_property
    def caches(self) -> list[Cache]:
        """Every cache, whether or not its library is installed."""
        return self._load(CACHES)

    def _load(self, settings: Iterable[str]) -> list[Cache]:
        """Return the caches that these values of the `caches` setting select, in the order in which to repair them."""
        modules = {importlib.import_module(f"{__package__}.libraries.{name}").__name__ for name in settings}
        classes = [cache_class for cache_class in Cache.__subclasses__() if cache_class.__module__ in modules]
        for cache_class in classes:
            if cache_class not in self._caches:
                self._caches[cache_class] = cache_class(self)
        caches = [self._caches[cache_class] for cache_class in classes]
        # Inductor's default lies in the temp folder. If that is broken, Inductor must get a lasting folder of its own
        # before the temp folder moves, or it would just follow.
        return sorted(caches, key=lambda cache: (cache.shares_folder, cache.name))

    def start(self, settings: Settings) -> None:
        # Every guard() block calls this, so the disk is tested again only if the answer may have changed.
        if self._inputs(settings) == self._last_inputs:
            return
        self._examined_settings.update(settings.caches)
        wanted = self._load(name for name in settings.caches if name not in _OPTIONAL or paths.is_installed(name))
        without_folder: list[str] = []
        for cache in wanted:
            with self.contain_internal_errors():
                cache.status = _repair(cache, settings.cache_dir, without_folder)
        self._last_inputs = self._inputs(settings)
        if any(cache.name == "temp" and cache.status.state == "redirected" for cache in wanted):
            from .relocation import follow_temp_folder

            with self.contain_internal_errors():
                follow_temp_folder(wanted)
        if without_folder:
            warn_once(
                f"gpuguard found no usable folder for these caches: {', '.join(without_folder)}. Set "
                "GPUGUARD_CACHE_DIR to a writable folder that is not mounted noexec. `gpuguard doctor` has the details."
            )

    def _inputs(self, settings: Settings) -> object:
        """Return the settings and variables that decide where the caches are."""
        variables = [*_SHARED_VARIABLES, *(cache.variable for cache in self._caches.values())]
        return settings.caches, settings.cache_dir, *map(os.environ.get, variables)

    def status(self) -> GuardStatus:
        for state in ("broken", "redirected"):
            if names := ", ".join(cache.name for cache in self.caches if cache.status.state == state):
                return GuardStatus("failed" if state == "broken" else "active", f"{state}: {names}")
        return GuardStatus("active", "no cache had to move")

    def statuses(self) -> dict[str, CacheStatus]:
        """Return each cache's status, by its name."""
        for cache in self.caches:
            if cache.status.state == "unchecked" and cache.setting in self._examined_settings and not cache.in_use():
                cache.status = _UNUSED
        return {cache.name: cache.status for cache in self.caches}


def _repair(cache: Cache, cache_dir: str | None, without_folder: list[str]) -> CacheStatus:
    """Make the cache work with the least change, and return its status. Add it to the list if it newly cannot work."""
    earlier = cache.status
    if not cache.in_use():
        return _UNUSED
    if earlier.state == "redirected" and not cache.variable:
        return earlier  # Without a variable, the examination would not see that it has moved.
    if cache.off_switch and cache.is_switched_off() and not cache.created_at_import:
        return earlier if earlier.state == "off" else CacheStatus("off", None, "=".join(cache.off_switch))

    as_written = cache.fix_environment()
    condition = cache.examine()
    if condition.path and cache.needs_creating(condition):
        folder = condition.path
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            condition = condition._replace(problem=paths.failure(error, f"{printable(folder)} cannot be created"))
        else:
            log_repair(f"gpuguard created the {cache.name} cache at {printable(folder)}")
            return CacheStatus("created", folder, "torch would not have created it")

    if condition.problem:
        from . import relocation

        status = relocation.redirect(cache, condition, cache_dir, as_written) or relocation.give_up(cache, condition)
        if status.state not in ("redirected", earlier.state):
            without_folder.append(f"{cache.name} ({'switched off' if status.state == 'off' else 'will fail'})")
        return status

    if as_written and condition.path:
        from . import relocation

        relocation.keep_entries(cache, as_written, condition.path, chosen_by_user=True)
        cache.move(condition.path)  # The library may have read the old value already.
    was_repaired = earlier.state in ("created", "redirected")
    if was_repaired and Path(condition.path or "").is_relative_to(earlier.path or ""):
        return earlier
    return CacheStatus("ok", condition.path, "")


class CupyGuard(Guard):
    """Patches each of CuPy's modules when the program imports it. Only then are the fixes loaded.

    Like the other repairs of caches, this lasts beyond `uninstall()`: CuPy settles on the file name at first use.
    """

    _has_started = False

    def start(self, settings: Settings) -> None:
        if not self._has_started:
            self._has_started = True
            for name in _CUPY_FIXES:
                when_imported(name, self._patch)

    def _patch(self, module: ModuleType) -> None:
        with self.contain_internal_errors():
            from . import cupy_fixes

            getattr(cupy_fixes, _CUPY_FIXES[module.__name__])(module)

    def status(self) -> GuardStatus:
        if sys.modules.get("cupy"):
            return GuardStatus("active", "cache files get legal names, and processes may race to write them")
        return GuardStatus("waiting", "cupy has not been imported")
