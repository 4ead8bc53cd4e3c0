"""`gpuguard doctor` reports the state of this machine's caches, libraries and driver. It changes nothing."""

import argparse
import json
from collections.abc import Sequence

from .. import _settings
from .._caches.inventory import take_inventory
from .._caches.repair import CachesGuard
from .._cuda import watchdog
from .._explain import cupy_wheels
from .._status import table
from .._text import printable
from . import machine, problems
from .problems import Report


def main(arguments: Sequence[str]) -> int:
    """Print the report, and return 1 if it holds a problem."""
    parser = argparse.ArgumentParser(
        prog="gpuguard doctor",
        description="Check this machine's caches, libraries and driver. This changes nothing.",
        epilog="The exit status is 1 if there is a problem, and 0 otherwise.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args(arguments)
    try:
        cache_dir = _settings.from_variables(["cache_dir"]).get("cache_dir")
    except ValueError as error:
        parser.error(str(error))
    report = _gather(cache_dir)
    print(json.dumps(report, indent=2) if options.json else _format(report))
    return 1 if report["problems"] else 0


def _gather(cache_dir: str | None) -> Report:
    """Examine the machine, and return the report as `--json` prints it."""
    driver = machine.driver_facts()
    report: Report = {
        **machine.own_versions(),
        "torch": machine.torch_facts(),
        "cupy": cupy_wheels.installed(),
        "cuda_toolkits": cupy_wheels.toolkit_versions(),
        "triton": machine.triton_facts(),
        "shared_memory": machine.shared_memory(),
        "watchdog": {"devices": driver.pop("watched", None), "tdr": watchdog.tdr_settings()},
        "driver": driver,
        "caches": {cache.name: take_inventory(cache, cache_dir) for cache in CachesGuard().caches},
    }
    report["problems"] = problems.problems(report)
    report["notes"] = problems.notes(report)
    return report


def _format(report: Report) -> str:
    """Return the report as a table of versions, a table of caches, and a line for each note and problem."""
    facts = [(name, printable(text)) for name, text in _facts(report).items()]
    caches = [("cache", "state", "size", "path", "gpuguard would use")]
    for name, cache in report["caches"].items():
        path = printable(cache["path"] or "-")
        fallback = printable(cache["fallback"] or "-")
        caches.append((name, cache["state"], _format_size(cache["size"]), path, fallback))
    remarks = [f"note: {note}" for note in report["notes"]]
    remarks += [f"problem: {problem}" for problem in report["problems"]] or ["No problem found."]
    return "\n\n".join([table(facts), table(caches), "\n".join(remarks)])


def _facts(report: Report) -> dict[str, str]:
    """Return the rows of the first table."""
    facts = {
        "gpuguard": report["gpuguard"],
        "python": report["python"],
        "torch": report["torch"].get("version", "cannot be imported"),
        "cupy": ", ".join(f"{name} {version}" for name, version in report["cupy"].items()) or "not installed",
    }
    if report["cupy"]:
        facts["toolkit"] = ", ".join(f"CUDA {version}" for version in report["cuda_toolkits"]) or "none found"
    if triton := report["triton"]:
        facts["triton"] = f"compiles with {triton['compiler'] or 'no compiler'}"
    if shared := report["shared_memory"]:
        facts["/dev/shm"] = f"{_format_size(shared['free'])} free of {_format_size(shared['size'])}"
    driver = report["driver"]
    facts["driver"] = f"for CUDA {driver['cuda']}" if driver.get("cuda") else "none found"
    for index, name in enumerate(driver.get("gpus", ())):
        facts[f"cuda:{index}"] = name
    facts["watchdog"] = watchdog.describe(report["watchdog"]["devices"])
    return facts


def _format_size(size: int | None) -> str:
    """Return a number of bytes as text, such as `12.3 MB`."""
    if size is None:
        return "-"
    for unit, unit_size in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= unit_size:
            return f"{size / unit_size:.1f} {unit}"
    return f"{size} B"
