"""The caches guard: moves each JIT cache that cannot work. Repairs stay, since libraries freeze their paths."""

import os

from .. import _state
from .._guard import Guard
from .._settings import Settings
from .._state import CacheStatus, GuardStatus
from . import fallback, moves, places, probe, table
from .table import CACHES, Cache, Condition

_VARIABLES = (
    *("HOME", "XDG_CACHE_HOME", "TRITON_HOME", *places.TEMP_VARIABLES),
    *(cache.variable for cache in CACHES if cache.variable),
)
_UNCHECKED = CacheStatus("unchecked", None, "gpuguard was not asked to look at it")
_NO_FOLDER = "and no other folder will do"

_statuses: dict[str, CacheStatus] = {}
_examined: object = None


def _tidy_variable(cache: Cache) -> None:
    if cache.variable and (value := os.environ.get(cache.variable)) is not None:
        if not (tidied := table.tidy(value)):
            del os.environ[cache.variable]
        elif tidied != value:
            os.environ[cache.variable] = tidied
        else:
            return
        _state.log.info("%s was %r, and is now %s", cache.variable, value, tidied or "unset")


def _redirect(cache: Cache, found: Condition, path: str, cache_dir: str | None) -> CacheStatus:
    if cache.variable:
        os.environ[cache.variable] = path
    cache.moved(path)
    news = f"gpuguard moved the {cache.name} cache to {path}, because {found.problem}."
    _state.log.info(news)
    late = cache.too_late()
    remarks = {
        f"That overrides the path that you set{f' in {cache.variable}' if cache.variable else ''}.": (
            found.chosen_by_user
        ),
        "The entries in the old folder will not be used.": (
            cache.name != "temp" and any(map(probe.has_entries, found.folders))
        ),
        f"cache_dir={cache_dir!r} cannot hold it.": cache_dir and not path.startswith(cache_dir),
        "CUDA has started, so it may be too late for this process: call gpuguard.install() sooner.": late,
    }
    if warnings := [remark for remark, applies in remarks.items() if applies]:
        opt_out = f"To opt out, leave {cache.part_of or cache.name!r} out of caches=... or GPUGUARD_CACHES."
        _state.warn_once(" ".join([news, *warnings, opt_out]))
    return CacheStatus("redirected", path, f"{found.problem}{'; perhaps too late for this process' * late}")


def _give_up(cache: Cache, found: Condition) -> CacheStatus:
    unmakeable = not found.path or (not os.path.isdir(found.path) and probe.write_problem(found.path))
    if cache.variable and cache.made_at_import and unmakeable:
        os.environ[cache.variable] = os.path.abspath(os.sep)  # any folder that exists lets the import pass
    if cache.off:
        os.environ.setdefault(*cache.off)
    state = "off" if table.is_switched_off(cache) else "broken"
    return CacheStatus(state, found.path, f"{found.problem}, {_NO_FOLDER}")


def _repair(cache: Cache, cache_dir: str | None) -> CacheStatus:
    if not cache.in_use():
        return CacheStatus("unused", None, "nothing that is installed uses it")
    before = _statuses.get(cache.name, _UNCHECKED)
    if before.state == "redirected" and not cache.variable:
        return before
    if cache.off and table.needs_no_folder(cache):
        return before if before.state == "off" else CacheStatus("off", None, "=".join(cache.off))
    _tidy_variable(cache)
    found = table.examine(cache)
    if found.path and table.awaits_creation(cache, found):
        try:
            os.makedirs(found.path, exist_ok=True)
        except OSError as error:
            found = found._replace(problem=f"{found.path} cannot be created ({error.strerror})")
        else:
            _state.log.info("gpuguard created the %s cache, %s", cache.name, found.path)
            return CacheStatus("created", found.path, "torch would not have created it")
    if not found.problem:
        ours = before.path == found.path and before.state in ("created", "redirected")
        return before if ours else CacheStatus("ok", found.path, "")
    if path := fallback.find(cache, cache_dir, create=True):
        return _redirect(cache, found, path, cache_dir)
    return _give_up(cache, found)


def _circumstances(settings: Settings) -> object:
    return settings.caches, settings.cache_dir, *map(os.environ.get, _VARIABLES)


def start(settings: Settings) -> None:
    global _examined
    if _circumstances(settings) == _examined:  # scopes open often
        return
    if "inductor" in settings.caches:
        moves.name_the_user()
    homeless = []
    for cache in CACHES:
        if (cache.part_of or cache.name) in settings.caches:
            before = _statuses.get(cache.name, _UNCHECKED)
            after = _statuses[cache.name] = _repair(cache, settings.cache_dir)
            if after.reason.endswith(_NO_FOLDER) and after.state != before.state:
                homeless.append(f"{cache.name} ({'switched off' if after.state == 'off' else 'will fail'})")
    _examined = _circumstances(settings)
    if homeless:
        _state.warn_once(
            f"gpuguard found no usable folder for these caches: {', '.join(homeless)}. Set GPUGUARD_CACHE_DIR "
            "to a writable folder that is not mounted noexec. `gpuguard doctor` has the details."
        )


def stop() -> None:
    """Nothing is undone."""


def status() -> GuardStatus:
    for state in ("broken", "redirected"):
        if names := [name for name, found in _statuses.items() if found.state == state]:
            return GuardStatus("failed" if state == "broken" else "active", f"{state}: {', '.join(names)}")
    return GuardStatus("active", "no cache had to move")


def statuses() -> dict[str, CacheStatus]:
    return {cache.name: _statuses.get(cache.name, _UNCHECKED) for cache in CACHES}


class CachesGuard(Guard):
    start, status, statuses = staticmethod(start), staticmethod(status), staticmethod(statuses)
