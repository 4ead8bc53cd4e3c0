"""The caches guard: moves each JIT cache that cannot work. Repairs stay, since libraries freeze their paths."""

import importlib
import os
from pathlib import Path

from .._guard import CacheStatus, Guard, GuardStatus, log, warn_once
from .._settings import CACHES, Settings
from . import fallback, probe
from . import paths as places
from .cache import Cache, Condition

_NO_FOLDER = "and no other folder will do"


def _redirect(cache: Cache, found: Condition, path: str, cache_dir: str | None) -> CacheStatus:
    cache.move(path)
    news = f"gpuguard moved the {cache.name} cache to {path}, because {found.problem}."
    log.info(news)
    late, warm = cache.too_late(), not cache.holds_others and any(probe.walk(*found.folders))
    where = f" in {cache.variable}" if cache.variable else ""
    remarks = {
        f"That overrides the path that you set{where}.": found.chosen_by_user,
        "The entries in the old folder will not be used.": warm,
        f"cache_dir={cache_dir!r} cannot hold it.": cache_dir and not path.startswith(cache_dir),
        "CUDA has started, so it may be too late for this process: call gpuguard.install() sooner.": late,
    }
    if warnings := [remark for remark, applies in remarks.items() if applies]:
        opt_out = f"To opt out, leave {cache.setting!r} out of caches=... or GPUGUARD_CACHES."
        warn_once(" ".join([news, *warnings, opt_out]))
    return CacheStatus("redirected", path, f"{found.problem}{'; perhaps too late for this process' * late}")


def _give_up(cache: Cache, found: Condition) -> CacheStatus:
    unmakeable = not found.path or (not os.path.isdir(found.path) and probe.write_problem(found.path))
    if cache.variable and cache.made_at_import and unmakeable:
        os.environ[cache.variable] = os.path.abspath(os.sep)  # any folder that exists lets the import pass
    if cache.off:
        os.environ.setdefault(*cache.off)
    return CacheStatus("off" if cache.is_switched_off() else "broken", found.path, f"{found.problem}, {_NO_FOLDER}")


def _repair(cache: Cache, cache_dir: str | None) -> CacheStatus:
    if not cache.in_use():
        return CacheStatus("unused", None, "nothing that is installed uses it")
    before = cache.status
    if before.state == "redirected" and not cache.variable:
        return before
    if cache.off and cache.is_switched_off() and not cache.made_at_import:
        return before if before.state == "off" else CacheStatus("off", None, "=".join(cache.off))
    respelt = cache.prepare()
    found = cache.examine()
    if found.path and cache.awaits_creation(found):
        try:
            os.makedirs(found.path, exist_ok=True)
        except OSError as error:
            found = found._replace(problem=f"{found.path} cannot be created ({error.strerror})")
        else:
            log.info("gpuguard created the %s cache, %s", cache.name, found.path)
            return CacheStatus("created", found.path, "torch would not have created it")
    if not found.problem:
        if respelt and found.path:
            cache.move(found.path)
        ours = before.state in ("created", "redirected") and Path(found.path or "").is_relative_to(before.path or "")
        return before if ours else CacheStatus("ok", found.path, "")
    if path := fallback.find(cache, cache_dir, create=True):
        return _redirect(cache, found, path, cache_dir)
    return _give_up(cache, found)


def _followed(caches: list[Cache]) -> list[str]:
    """The variables that the defaults follow. Other programs read them too, so they are not respelt."""
    return ["HOME", "XDG_CACHE_HOME", *(name for cache in caches for name in cache.depends_on)]


class CachesGuard(Guard):
    def __init__(self) -> None:
        for name in CACHES:
            importlib.import_module(f"{__package__}.libraries.{name}")
        caches = (kind(self) for kind in Cache.__subclasses__())
        # The caches inside a broken temp folder must get stable places of their own before it moves.
        self.caches = sorted(caches, key=lambda cache: (cache.holds_others, cache.name))
        self._examined: object = None

    def start(self, settings: Settings) -> None:
        if self._circumstances(settings) == self._examined:  # scopes open often
            return
        wanted, homeless = [cache for cache in self.caches if cache.setting in settings.caches], []
        for name in _followed(wanted):
            if places.references(value := os.environ.get(name, "")):
                warn_once(f"{name} is {value!r}, which no shell has expanded. Set it to the full path.")
        for cache in wanted:
            try:
                before, cache.status = cache.status, _repair(cache, settings.cache_dir)
            except Exception as error:  # the other caches still need their turn
                self.fault(error)
                continue
            if cache.status.reason.endswith(_NO_FOLDER) and cache.status.state != before.state:
                homeless.append(f"{cache.name} ({'switched off' if cache.status.state == 'off' else 'will fail'})")
        self._examined = self._circumstances(settings)
        if homeless:
            warn_once(
                f"gpuguard found no usable folder for these caches: {', '.join(homeless)}. Set GPUGUARD_CACHE_DIR "
                "to a writable folder that is not mounted noexec. `gpuguard doctor` has the details."
            )

    def _circumstances(self, settings: Settings) -> object:
        variables = *_followed(self.caches), *(cache.variable for cache in self.caches if cache.variable)
        return settings.caches, settings.cache_dir, *map(os.environ.get, variables)

    def status(self) -> GuardStatus:
        for state in ("broken", "redirected"):
            if names := [cache.name for cache in self.caches if cache.status.state == state]:
                return GuardStatus("failed" if state == "broken" else "active", f"{state}: {', '.join(names)}")
        return GuardStatus("active", "no cache had to move")

    def statuses(self) -> dict[str, CacheStatus]:
        return {cache.name: cache.status for cache in self.caches}
