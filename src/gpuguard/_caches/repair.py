"""The guard that examines each cache at `install()`, and moves those that cannot work.

`uninstall()` does not undo a repair, because many libraries read their cache's path only once.
"""

import importlib
import os
from pathlib import Path

from .._guard import CacheStatus, Guard, GuardStatus, log, warn_once
from .._settings import CACHES, Settings
from .._text import printable
from . import fallback, paths, probe
from .cache import Cache, Condition


class CachesGuard(Guard):
    """Holds every known cache, and repairs those that the `caches` setting names."""

    def __init__(self) -> None:
        for name in CACHES:
            importlib.import_module(f"{__package__}.libraries.{name}")
        caches = (cache_class(self) for cache_class in Cache.__subclasses__())
        # Inductor's default lies in the temp folder. If that is broken, Inductor must get a lasting folder of its own
        # before the temp folder moves, or it would just follow.
        self.caches = sorted(caches, key=lambda cache: (cache.shares_folder, cache.name))
        self._last_inputs: object = None

    def start(self, settings: Settings) -> None:
        # Every guard() block calls this, so the disk is tested again only if the answer may have changed.
        if self._inputs(settings) == self._last_inputs:
            return
        wanted = [cache for cache in self.caches if cache.setting in settings.caches]
        _warn_of_unexpanded_variables(wanted)
        without_folder = []
        for cache in wanted:
            with self.contain_internal_errors():
                try:
                    cache.status = _repair(cache, settings.cache_dir)
                except _NoFallback as failure:
                    earlier_state = cache.status.state
                    cache.status = _give_up(cache, failure.condition)
                    if cache.status.state != earlier_state:
                        without_folder.append(cache)
        self._last_inputs = self._inputs(settings)
        if without_folder:
            _warn_of_no_folder(without_folder)

    def _inputs(self, settings: Settings) -> object:
        """Return the settings and variables that decide where the caches are."""
        variables = _shared_variables(self.caches) + [cache.variable for cache in self.caches if cache.variable]
        return settings.caches, settings.cache_dir, *map(os.environ.get, variables)

    def status(self) -> GuardStatus:
        if broken := self._names_in_state("broken"):
            return GuardStatus("failed", f"broken: {broken}")
        if redirected := self._names_in_state("redirected"):
            return GuardStatus("active", f"redirected: {redirected}")
        return GuardStatus("active", "no cache had to move")

    def _names_in_state(self, state: str) -> str:
        return ", ".join(cache.name for cache in self.caches if cache.status.state == state)

    def statuses(self) -> dict[str, CacheStatus]:
        """Return each cache's status, by its name."""
        return {cache.name: cache.status for cache in self.caches}


def _shared_variables(caches: list[Cache]) -> list[str]:
    """Return the variables, such as HOME, that the caches' default folders depend on."""
    return ["HOME", "XDG_CACHE_HOME", *(name for cache in caches for name in cache.depends_on)]


def _warn_of_unexpanded_variables(caches: list[Cache]) -> None:
    """Warn about a value such as `XDG_CACHE_HOME=$SCRATCH/cache`. Other programs read it too, so it is not changed."""
    for name in _shared_variables(caches):
        value = os.environ.get(name, "")
        if paths.unexpanded_references(value):
            warn_once(f"{name} is {printable(repr(value))}, which no shell has expanded. Set it to the full path.")


def _warn_of_no_folder(caches: list[Cache]) -> None:
    names = [f"{cache.name} ({'switched off' if cache.status.state == 'off' else 'will fail'})" for cache in caches]
    warn_once(
        f"gpuguard found no usable folder for these caches: {', '.join(names)}. Set GPUGUARD_CACHE_DIR "
        "to a writable folder that is not mounted noexec. `gpuguard doctor` has the details."
    )


class _NoFallback(Exception):
    """A cache is broken, and there is no other folder in which it would work."""

    def __init__(self, condition: Condition) -> None:
        self.condition = condition


def _repair(cache: Cache, cache_dir: str | None) -> CacheStatus:
    """Make the cache work with the least change, and return its status. Raise `_NoFallback` if it cannot work."""
    earlier = cache.status
    if not cache.in_use():
        return CacheStatus("unused", None, "nothing that is installed uses it")
    if earlier.state == "redirected" and not cache.variable:
        return earlier  # Without a variable, the examination would not see that it has moved.
    if cache.off_switch and cache.is_switched_off() and not cache.created_at_import:
        return earlier if earlier.state == "off" else CacheStatus("off", None, "=".join(cache.off_switch))

    variable_changed = cache.fix_environment()
    condition = cache.examine()
    if condition.path and cache.needs_creating(condition):
        folder = condition.path
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            condition = condition._replace(problem=f"{printable(folder)} cannot be created ({error.strerror})")
        else:
            log.info("gpuguard created the %s cache at %s", cache.name, printable(folder))
            return CacheStatus("created", folder, "torch would not have created it")

    if condition.problem:
        path = fallback.find(cache, cache_dir, create=True)
        if path is None:
            raise _NoFallback(condition)
        return _redirect(cache, condition, path, cache_dir)

    if variable_changed and condition.path:
        cache.move(condition.path)  # The library may have read the old value already.
    was_repaired = earlier.state in ("created", "redirected")
    if was_repaired and Path(condition.path or "").is_relative_to(earlier.path or ""):
        return earlier
    return CacheStatus("ok", condition.path, "")


def _redirect(cache: Cache, condition: Condition, path: str, cache_dir: str | None) -> CacheStatus:
    """Move the cache and log that. Warn too, if the move goes against the user's wishes or costs them something."""
    cache.move(path)
    message = f"gpuguard moved the {cache.name} cache to {printable(path)}, because {condition.problem}."
    log.info(message)

    reason = str(condition.problem)
    drawbacks = []
    if condition.chosen_by_user:
        where = f" in {cache.variable}" if cache.variable else ""
        drawbacks.append(f"That overrides the path that you set{where}.")
    loses_entries = not cache.shares_folder and not cache.entries_survive_a_move
    if loses_entries and any(probe.walk(*condition.folders)):
        drawbacks.append("The entries in the old folder will not be used.")
    if cache_dir and not path.startswith(cache_dir):
        drawbacks.append(f"It could not go to cache_dir={printable(repr(cache_dir))}.")
    if cache.is_too_late_to_move():
        drawbacks.append("CUDA has started, so it may be too late for this process: call gpuguard.install() sooner.")
        reason += "; perhaps too late for this process"
    if drawbacks:
        opt_out = f"To opt out, leave {cache.setting!r} out of caches=... or GPUGUARD_CACHES."
        warn_once(" ".join([message, *drawbacks, opt_out]))
    return CacheStatus("redirected", path, reason)


def _give_up(cache: Cache, condition: Condition) -> CacheStatus:
    """Let the library run without its cache, as far as it can, and return the cache's status."""
    path = condition.path
    cannot_be_created = not path or (not os.path.isdir(path) and probe.write_problem(path))
    if cache.variable and cache.created_at_import and cannot_be_created:
        # The import only needs the folder to exist, and the root folder always does.
        os.environ[cache.variable] = os.path.abspath(os.sep)
    if cache.off_switch:
        os.environ.setdefault(*cache.off_switch)
    state = "off" if cache.is_switched_off() else "broken"
    return CacheStatus(state, path, f"{condition.problem}, and no other folder can be used")
