"""`gpuguard doctor`: the state of this machine's caches, libraries and driver. It changes nothing."""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _settings
from .._caches.inventory import survey
from .._caches.repair import CachesGuard
from .._cuda import watchdog
from .._status import table as as_table
from . import machine, problems


def _report(cache_dir: str | None) -> dict[str, Any]:
    driver, caches = machine.driver_facts(), {cache.name: survey(cache, cache_dir) for cache in CachesGuard().caches}
    for cache in caches.values():
        cache["file_system"] = cache["path"] and machine.file_system(cache["path"])
    report: dict[str, Any] = {
        **machine.own_versions(),
        "torch": machine.torch_facts(),
        "cupy": machine.cupy_distributions(),
        "triton": machine.triton_facts(),
        "shared_memory": machine.shared_memory(),
        "watchdog": {"devices": driver.pop("watched", None), "tdr": watchdog.tdr_settings()},
        "driver": driver,
        "caches": caches,
    }
    report["problems"], report["notes"] = problems.problems(report), list(problems.notes(report))
    return report


def _size(size: float | None) -> str:
    if size is None:
        return "-"
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.{bool(power):d}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    torch, driver, triton, shared = (report[part] for part in ("torch", "driver", "triton", "shared_memory"))
    facts = [
        ("gpuguard", report["gpuguard"]),
        ("python", report["python"]),
        ("torch", torch.get("version", "cannot be imported")),
        ("cupy", ", ".join(map(" ".join, report["cupy"].items())) or "not installed"),
        *([("triton", f"compiles with {triton['compiler'] or 'no compiler'}")] if triton else ()),
        *([("/dev/shm", f"{_size(shared['free'])} free of {_size(shared['size'])}")] if shared else ()),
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
