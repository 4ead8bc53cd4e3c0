"""Moves a cache that cannot work, or lets its library do without it. A healthy machine never imports this."""

import os

from .._cuda import driver
from .._guard import CacheStatus, warn_once
from .._text import printable
from . import fallback, old_entries, probe
from .cache import Cache, Condition, log_repair


def redirect(cache: Cache, condition: Condition, cache_dir: str | None, as_written: list[str]) -> CacheStatus | None:
    """Move a broken cache with its entries, and log that. Return its status, or None if no other folder would work.

    Warn too, if the move goes against the user's wishes or costs them something.
    """
    path = fallback.find(cache, cache_dir, create=True)
    if path is None:
        return None
    keeps_entries = old_entries.keep(
        cache, [*cache.folders(), *as_written], path, chosen_by_user=condition.chosen_by_user
    )
    cache.move(path)
    message = f"gpuguard moved the {cache.name} cache to {printable(path)}, because {condition.problem}."
    log_repair(message)

    reason = str(condition.problem)
    drawbacks = []
    if condition.chosen_by_user:
        where = f" in {cache.variable}" if cache.variable else ""
        drawbacks.append(f"That overrides the path that you set{where}.")
    if not keeps_entries:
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
            old_entries.keep(cache, [old], new, chosen_by_user=False)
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
