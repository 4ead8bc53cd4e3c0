"""`gpuguard doctor` reports the state of this machine's caches, libraries and driver. It changes nothing."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _settings
from .._caches.damage import BY_HAND
from .._caches.inventory import take_inventory
from .._caches.repair import CachesGuard
from .._cuda import watchdog
from .._explain import cupy_wheels
from .._explain.catalogue.builds import INSTALL_PYTHON_HEADERS
from .._status import table
from .._text import printable
from . import machine

#: The document that `gpuguard doctor --json` prints.
Report = dict[str, Any]

_MIB = 2**20
# NCCL takes tens of MB of shared memory for each rank, and a DataLoader takes a few batches for each worker.
_LEAST_SHARED_BYTES = 256 * _MIB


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
    report["problems"] = find_problems(report)
    report["notes"] = _notes(report)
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


def find_problems(report: Report) -> list[str]:
    """Return the things that will make a job fail."""
    return [*_gpu_problems(report), *_environment_problems(report), *_cache_problems(report)]


def _notes(report: Report) -> list[str]:
    """Return the things that are worth knowing, but may be as the user wants them."""
    torch = report["torch"]
    lines = []
    if "error" not in torch and not torch["cuda"] and not report["driver"].get("gpus"):
        lines.append("No NVIDIA GPU can be used: none was found, and torch is not a CUDA build.")
    for name, cache in report["caches"].items():
        if (cache["file_system"] or "").startswith("nfs"):
            lines.append(f"{name} is on NFS, where locks are slow and nodes can race. A local disk is safer.")
    return lines


def _runs_on(architecture: str, capability: str) -> bool:
    """Return True if code built for an architecture, such as `sm_90`, runs on a compute capability, such as `9.0`."""
    match = re.fullmatch(r"(?P<kind>sm|compute)_(?P<major>\d+)(?P<minor>\d)(?P<suffix>[af]?)", architecture)
    if not match:
        return True  # The form is newer than this code, so no problem is claimed.
    built = (int(match["major"]), int(match["minor"]))
    card = tuple(map(int, capability.split(".")))
    if match["suffix"] == "a":  # The code uses features of that one architecture.
        return built == card
    if match["kind"] == "compute" and not match["suffix"]:  # The driver compiles plain PTX for any later GPU.
        return built <= card
    return built <= card and built[0] == card[0]


def _major_version(version: str) -> int:
    return int(version.split(".")[0])


def _gpu_problems(report: Report) -> Iterator[str]:
    """Yield the reasons why torch cannot use the GPUs."""
    torch = report["torch"]
    driver = report["driver"]
    if "error" in torch:
        yield f"torch cannot be imported: {printable(torch['error'])}"
    if "error" in driver:
        yield f"CUDA cannot start: {printable(driver['error'])}"
    if "error" in torch or "error" in driver:
        return

    if not torch["cuda"]:
        if driver["gpus"]:
            yield f"The GPU cannot be used: torch {torch['version']} is not a CUDA build. Install one."
    elif not driver["cuda"]:
        yield (
            f"The GPU cannot be used: torch is built for CUDA {torch['cuda']}, and no NVIDIA driver was found. "
            "Install one, or run on a node that has a GPU. A container needs --gpus all."
        )
    elif not driver["gpus"]:
        yield (
            "The GPU cannot be used: the driver shows none. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the "
            "job or container asked for a GPU."
        )
    elif _major_version(driver["cuda"]) < _major_version(torch["cuda"]):  # A driver runs later minor versions.
        yield (
            f"The GPU cannot be used: torch is built for CUDA {torch['cuda']}, and the driver goes up to "
            f"{driver['cuda']}. Update the driver, or install a build of torch for that CUDA."
        )
    elif architectures := torch["architectures"]:
        for index, (name, capability) in enumerate(zip(driver["gpus"], driver["capabilities"], strict=True)):
            if not any(_runs_on(architecture, capability) for architecture in architectures):
                yield (
                    f"cuda:{index} cannot be used: {printable(name)} has compute capability {capability}, and torch "
                    f"was built for {' '.join(architectures)}. Install a build that covers it."
                )


def _environment_problems(report: Report) -> Iterator[str]:
    """Yield what is wrong with CuPy's installation, with what Triton needs to compile, and with /dev/shm."""
    driver_cuda = report["driver"].get("cuda")
    wheels = cupy_wheels.problem(report["cupy"], driver_cuda and _major_version(driver_cuda), report["cuda_toolkits"])
    if wheels:
        yield wheels
    triton = report["triton"]
    if triton and not triton["compiler"]:
        yield "Triton and torch.compile need a C compiler, and find none. Install gcc, or correct CC if it is set."
    if triton and triton["missing_header"]:
        header = printable(triton["missing_header"])
        yield f"Triton and torch.compile need {header}, which is missing. {INSTALL_PYTHON_HEADERS}"
    shared = report["shared_memory"]
    if shared and shared["free"] < _LEAST_SHARED_BYTES:
        yield (
            f"/dev/shm has {shared['free'] // _MIB} of {shared['size'] // _MIB} MiB free, too little for NCCL and "
            "DataLoader workers. See what fills it, or start the container with --shm-size=8g or --ipc=host."
        )


def _cache_problems(report: Report) -> Iterator[str]:
    """Yield each broken cache, and each damaged file."""
    for name, cache in report["caches"].items():
        if cache["problem"] and cache["fallback"]:
            yield f"{name}: {cache['problem']}. gpuguard.install() would use {printable(cache['fallback'])}"
        elif cache["problem"]:
            yield f"{name}: {cache['problem']}. No other folder can be used: set GPUGUARD_CACHE_DIR to a writable one."
        for entry in cache["damaged"]:
            remedy = f"To remove it: {entry['command']}" if entry["command"] else f"Remove it {BY_HAND}"
            yield f"{name}: {printable(entry['path'])} is a {entry['damage']}. {remedy}"
