"""Reads the facts that `doctor` has gathered, and words each problem with its remedy."""

import re
from collections.abc import Iterator
from typing import Any

from .._caches.damage import BY_HAND
from .._explain import cupy_wheels
from .._explain.catalogue.builds import INSTALL_PYTHON_HEADERS
from .._text import printable

#: The document that `gpuguard doctor --json` prints.
Report = dict[str, Any]

_MIB = 2**20
# NCCL takes tens of MB of shared memory for each rank, and a DataLoader takes a few batches for each worker.
_LEAST_SHARED_BYTES = 256 * _MIB


def problems(report: Report) -> list[str]:
    """Return the things that will make a job fail."""
    return [*_gpu_problems(report), *_library_problems(report), *_memory_problems(report), *_cache_problems(report)]


def notes(report: Report) -> list[str]:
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


def _library_problems(report: Report) -> Iterator[str]:
    """Yield what is wrong with CuPy's installation, and what Triton lacks in order to compile."""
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


def _memory_problems(report: Report) -> Iterator[str]:
    """Yield a problem if there is too little shared memory."""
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
