"""`gpuguard doctor`: the state of this machine's caches, libraries and driver. It changes nothing."""

import argparse
import contextlib
import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import _settings
from .._caches import damage, fallback, probe, table
from .._caches.table import Cache
from .._cuda import watchdog
from .._status import table as as_table
from . import machine


def _removal(path: Path) -> str:
    # Triton fails on an entry that lacks one of its files, so the whole entry must go.
    whole_entry = any(path.parent.glob("__grp__*.json"))
    text = str(path.parent if whole_entry else path)
    if sys.platform == "win32":
        quoted = "".join(2 * c if c in "'\u2018\u2019\u201a\u201b" else c for c in text)
        return f"Remove-Item {'-Recurse ' * whole_entry}-LiteralPath '{quoted}'"
    escaped = "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"
    return f"rm {'-r ' * whole_entry}-- {shlex.quote(text) if text.isprintable() else escaped}"


def _contents(cache: Cache, folders: Sequence[str]) -> tuple[int, list[dict[str, str]]]:
    size, damaged = 0, []
    for entry in (entry for folder in folders for entry in probe.walk(folder)):
        with contextlib.suppress(OSError):
            if entry.is_file(follow_symlinks=False):
                size += entry.stat().st_size
                if kind := damage.damage_in(cache.name, path := Path(entry.path)):
                    damaged.append({"path": entry.path, "damage": kind, "command": _removal(path)})
    return size, damaged


def _cache(cache: Cache, cache_dir: str | None) -> dict[str, Any]:
    row: dict[str, Any] = dict.fromkeys(("path", "size", "problem", "fallback", "file_system"))
    row |= {"state": "unused", "damaged": []}
    if not cache.in_use():
        return row
    if table.needs_no_folder(cache):
        return row | {"state": "off"}
    found = table.examine(cache)
    row |= {"state": "ok", "path": found.path, "file_system": found.path and machine.file_system(found.path)}
    value = os.environ.get(cache.variable) if cache.variable else None
    if found.problem:
        target = fallback.find(cache, cache_dir, create=False)
        row |= {"state": "broken", "problem": found.problem, "fallback": target}
    elif table.awaits_creation(cache, found):
        row |= {"state": "missing", "problem": "torch will not create this folder", "fallback": found.path}
    elif value is not None and (not value or value != table.tidy(value)):
        row |= {"state": "broken", "problem": f"{cache.variable} is {value!r}", "fallback": found.path}
    if cache.name != "temp":  # which holds other programs' files
        row["size"], row["damaged"] = _contents(cache, found.folders)
        if found.problem and row["fallback"]:
            row["damaged"] += _contents(cache, [row["fallback"]])[1]
        if row["damaged"] and row["state"] == "ok":
            row["state"] = "damaged"
    return row


def _problems(report: dict[str, Any]) -> Iterator[str]:
    for part, failure in (("torch", "torch cannot be imported"), ("driver", "CUDA cannot start")):
        if "error" in report[part]:
            yield f"{failure}: {report[part]['error']}"
    if len(report["cupy"]) > 1:
        names = " ".join(report["cupy"])
        yield f"CuPy's distributions conflict. Run `pip uninstall {names}`, then install one of them."
    for name, cache in report["caches"].items():
        if cache["problem"]:
            cure = f"gpuguard.install() would use {cache['fallback']}"
            none = "No other folder will do: set GPUGUARD_CACHE_DIR"
            yield f"{name}: {cache['problem']}. {cure if cache['fallback'] else none}"
        for entry in cache["damaged"]:
            yield f"{name}: {entry['path']} is a {entry['damage']}. To remove it: {entry['command']}"


def _report(cache_dir: str | None) -> dict[str, Any]:
    driver = machine.driver_facts()
    report: dict[str, Any] = {
        **machine.own_versions(),
        "torch": machine.torch_facts(),
        "cupy": machine.cupy_distributions(),
        "watchdog": {"devices": driver.pop("watched", None), "tdr": watchdog.tdr_settings()},
        "driver": driver,
        "caches": {cache.name: _cache(cache, cache_dir) for cache in table.CACHES},
    }
    report["problems"] = list(_problems(report))
    report["notes"] = [
        f"{name} is on NFS, where locks are slow and nodes can race. A local disk is safer."
        for name, cache in report["caches"].items()
        if (cache["file_system"] or "").startswith("nfs")
    ]
    return report


def _size(size: float | None) -> str:
    if size is None:
        return "-"
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.{bool(power):d}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    torch, driver = report["torch"], report["driver"]
    facts = [
        ("gpuguard", report["gpuguard"]),
        ("python", report["python"]),
        ("torch", torch.get("version", "cannot be imported")),
        ("cupy", ", ".join(map(" ".join, report["cupy"].items())) or "not installed"),
        ("driver", f"for CUDA {driver['cuda']}" if driver.get("cuda") else "none found"),
        *((f"cuda:{index}", name) for index, name in enumerate(driver.get("gpus", ()))),
        ("watchdog", watchdog.describe(report["watchdog"]["devices"])),
    ]
    caches = [
        (name, cache["state"], _size(cache["size"]), cache["path"] or "-", cache["fallback"] or "-")
        for name, cache in report["caches"].items()
    ]
    yield from (*as_table(facts).split("\n"), "")
    yield from (
        *as_table([("cache", "state", "size", "path", "gpuguard would use"), *caches]).split("\n"),
        "",
    )
    yield from (f"note: {note}" for note in report["notes"])
    yield from [f"problem: {problem}" for problem in report["problems"]] or ["No problem found."]


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gpuguard doctor",
        description="Check this machine's caches, libraries and driver. Changes nothing.",
        epilog="Exit status: 1 if there is a problem, else 0.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    as_json = parser.parse_args(arguments).json
    try:
        cache_dir = _settings.from_variables(["cache_dir"]).get("cache_dir")
    except ValueError as error:
        parser.error(str(error))
    report = _report(cache_dir)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        for line in _lines(report):  # file names may hold anything
            print("".join(character if character.isprintable() else "?" for character in line))
    return 1 if report["problems"] else 0
