"""Lists each cache's state, size and damaged files, for `gpuguard doctor`. It changes nothing."""

import contextlib
import os
from pathlib import Path
from typing import TypedDict

from .._text import printable
from . import damage, fallback, probe
from .cache import Cache


class DamagedFile(TypedDict):
    path: str
    damage: str
    #: The shell command that removes it, or None if no command is fit to paste.
    command: str | None


class Inventory(TypedDict):
    """One cache, as `gpuguard doctor --json` prints it. The keys are released."""

    #: One of ok, damaged, broken, missing, off and unused.
    state: str
    path: str | None
    size: int | None
    problem: str | None
    #: The folder that `install()` would use instead, if there is a problem.
    fallback: str | None
    damaged: list[DamagedFile]
    file_system: str | None


def take_inventory(cache: Cache, cache_dir: str | None) -> Inventory:
    """Return the cache's state and contents, and what `install()` would do about a problem."""
    inventory = Inventory(
        state="unused", path=None, size=None, problem=None, fallback=None, damaged=[], file_system=None
    )
    if not cache.in_use():
        return inventory
    if cache.is_switched_off() and not cache.created_at_import:
        inventory["state"] = "off"
        return inventory

    condition = cache.examine()
    inventory["state"] = "ok"
    inventory["path"] = condition.path
    inventory["file_system"] = condition.path and probe.file_system(condition.path)
    value = os.environ.get(cache.variable)
    if condition.problem:
        inventory["state"] = "broken"
        inventory["problem"] = condition.problem
        inventory["fallback"] = fallback.find(cache, cache_dir, create=False)
    elif cache.needs_creating(condition):
        inventory["state"] = "missing"
        inventory["problem"] = "torch will not create this folder"
        inventory["fallback"] = condition.path
    elif value is not None and (not value or value != cache.normalize(value)):
        inventory["state"] = "broken"
        inventory["problem"] = f"{cache.variable} is {printable(repr(value))}"
        inventory["fallback"] = condition.path

    if not cache.shares_folder:
        inventory["size"], inventory["damaged"] = _size_and_damage(cache, *cache.folders())
        if condition.problem and inventory["fallback"]:
            # Guarded jobs have been using the fallback, so that is where a killed one left its files.
            _, damaged_in_fallback = _size_and_damage(cache, inventory["fallback"])
            inventory["damaged"] += damaged_in_fallback
        if inventory["damaged"] and inventory["state"] == "ok":
            inventory["state"] = "damaged"
    return inventory


def _size_and_damage(cache: Cache, *folders: str) -> tuple[int, list[DamagedFile]]:
    """Return the total size of the files below the folders, and those of the cache's own files that are damaged."""
    size = 0
    damaged = []
    for folder in folders:
        for entry in probe.walk(folder):
            with contextlib.suppress(OSError):
                size += entry.stat().st_size if entry.is_file(follow_symlinks=False) else 0
            file = Path(entry)
            rule = damage.rule_for(cache.name, file, folder)
            if rule and rule.finds_damage(file):
                command = rule.removal_command(file)
                damaged.append(DamagedFile(path=entry.path, damage=rule.kind.description, command=command))
    return size, damaged
