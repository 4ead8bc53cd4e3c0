"""What `doctor` finds wrong in its report, each with the remedy."""

import os
import re
from collections.abc import Iterator
from typing import Any

from .._notes import host

_LEAST_SHARED_BYTES = 256 * 2**20  # NCCL takes tens of MB for each rank, and a DataLoader a few batches for each worker


def _runs_on(architecture: str, capability: str) -> bool:
    """PTX runs on any later GPU, machine code within its major version, and either with an `a` on that GPU alone."""
    if not (found := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)):
        return True  # a form that is newer than this code
    built, card = (int(found[2]), int(found[3])), tuple(map(int, capability.split(".")))
    if found[4] == "a":
        return built == card
    return built <= card and (built[0] == card[0] or (found[1], found[4]) == ("compute", ""))


def _gpu(report: dict[str, Any]) -> Iterator[str]:
    torch, driver = report["torch"], report["driver"]
    if "error" in torch:
        yield f"torch cannot be imported: {torch['error']}"
    if "error" in driver:
        yield f"CUDA cannot start: {driver['error']}"
    elif not torch.get("cuda"):
        if driver["gpus"] and "error" not in torch:
            yield f"The GPU cannot be used: torch {torch['version']} is not a CUDA build. Install one."
    elif not driver["cuda"]:
        yield (
            f"The GPU cannot be used: torch is built for CUDA {torch['cuda']}, and no NVIDIA driver was found. "
            "Install one, or run on a node that has a GPU. A container needs --gpus all."
        )
    elif not driver["gpus"]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = "Check nvidia-smi" if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}. Check that"
        yield f"The GPU cannot be used: the driver shows none. {why}, and that the job or container asked for a GPU."
    elif int(driver["cuda"].split(".")[0]) < int(torch["cuda"].split(".")[0]):
        yield (
            f"The GPU cannot be used: torch is built for CUDA {torch['cuda']}, and the driver goes up to "
            f"{driver['cuda']}. Update the driver, or install a build of torch for that CUDA."
        )
    elif built := torch["architectures"]:
        for index, (name, capability) in enumerate(zip(driver["gpus"], driver["capabilities"], strict=True)):
            if not any(_runs_on(architecture, capability) for architecture in built):
                yield (
                    f"cuda:{index} cannot be used: {name} has compute capability {capability}, and torch was built "
                    f"for {' '.join(built)}. Install a build that covers it."
                )


def _tools(report: dict[str, Any]) -> Iterator[str]:
    if len(report["cupy"]) > 1:
        names = " ".join(report["cupy"])
        yield f"CuPy's distributions conflict. Run `pip uninstall {names}`, then install one of them."
    if triton := report["triton"]:
        if not triton["compiler"]:
            which = f"CC names {os.environ['CC']!r}, which is no program" if "CC" in os.environ else "there is none"
            yield f"Triton and torch.compile need a C compiler, and {which}. Install gcc, or set CC to a compiler."
        if header := triton["missing_header"]:
            yield (
                f"Triton and torch.compile need {header}, which is missing. Install Python's headers: "
                f"{host.PYTHON_HEADERS} on Debian and Ubuntu, python3-devel on Red Hat."
            )
    if (shared := report["shared_memory"]) and shared["free"] < _LEAST_SHARED_BYTES:
        small = shared["size"] < _LEAST_SHARED_BYTES * 2
        yield (
            f"/dev/shm has {shared['free'] // 2**20} of {shared['size'] // 2**20} MiB free, too little for NCCL and "
            "DataLoader workers. "
            + ("Start the container with --shm-size=8g or --ipc=host." if small else "See what fills it.")
        )


def _caches(report: dict[str, Any]) -> Iterator[str]:
    for name, cache in report["caches"].items():
        if cache["problem"]:
            cure = f"gpuguard.install() would use {cache['fallback']}"
            none = "No other folder will do: set GPUGUARD_CACHE_DIR"
            yield f"{name}: {cache['problem']}. {cure if cache['fallback'] else none}"
        for entry in cache["damaged"]:
            yield f"{name}: {entry['path']} is a {entry['damage']}. To remove it: {entry['command']}"


def problems(report: dict[str, Any]) -> list[str]:
    return [*_gpu(report), *_tools(report), *_caches(report)]


def notes(report: dict[str, Any]) -> Iterator[str]:
    """What may be as the user wants it."""
    if "error" not in report["torch"] and not report["torch"]["cuda"] and not report["driver"].get("gpus"):
        yield "No NVIDIA GPU can be used: none was found, and torch is not a CUDA build."
    for name, cache in report["caches"].items():
        if (cache["file_system"] or "").startswith("nfs"):
            yield f"{name} is on NFS, where locks are slow and nodes can race. A local disk is safer."
