"""Each cache's state, size and damaged files, for `gpuguard doctor`. It changes nothing."""

import contextlib
import os
from pathlib import Path
from typing import Any

from . import damage, fallback, probe
from .cache import Cache


def _contents(cache: Cache, *folders: str) -> tuple[int, list[dict[str, str]]]:
    size, damaged = 0, []
    for entry in probe.walk(*folders):
        with contextlib.suppress(OSError):
            if entry.is_file(follow_symlinks=False):
                size += entry.stat().st_size
                if kind := damage.damage_in(cache.damage, path := Path(entry.path)):
                    damaged.append({"path": entry.path, "damage": kind, "command": damage.removal(path)})
    return size, damaged


def survey(cache: Cache, cache_dir: str | None) -> dict[str, Any]:
    row: dict[str, Any] = dict.fromkeys(("path", "size", "problem", "fallback"))
    row |= {"state": "unused", "damaged": []}
    if not cache.in_use():
        return row
    if cache.is_switched_off() and not cache.made_at_import:
        return row | {"state": "off"}
    found = cache.examine()
    row |= {"state": "ok", "path": found.path}
    value = os.environ.get(cache.variable) if cache.variable else None
    if found.problem:
        target = fallback.find(cache, cache_dir, create=False)
        row |= {"state": "broken", "problem": found.problem, "fallback": target}
    elif cache.awaits_creation(found):
        row |= {"state": "missing", "problem": "torch will not create this folder", "fallback": found.path}
    elif value is not None and (not value or value != cache.tidy(value)):
        row |= {"state": "broken", "problem": f"{cache.variable} is {value!r}", "fallback": found.path}
    if not cache.holds_others:
        row["size"], row["damaged"] = _contents(cache, *found.folders)
        if found.problem and row["fallback"]:
            row["damaged"] += _contents(cache, row["fallback"])[1]
        if row["damaged"] and row["state"] == "ok":
            row["state"] = "damaged"
    return row
