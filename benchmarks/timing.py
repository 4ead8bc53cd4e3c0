"""Interleaved timing, so that a machine's changes of speed hit every rival alike."""

import contextlib
import gc
import os
import platform
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

import gpuguard

SIMULATED = "SIMULATOR_LIBRARY" in os.environ


class Rival(NamedTuple):
    step: Callable[[], object]
    scope: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


@contextlib.contextmanager
def installed(**settings: Any) -> Iterator[None]:
    gpuguard.install(**settings)
    try:
        yield
        if failed := [guard.reason for guard in gpuguard.status().guards.values() if guard.state == "failed"]:
            sys.exit(f"These figures would not be gpuguard's: {failed}")
    finally:
        gpuguard.uninstall()


def use_a_gpu() -> None:
    """The real one if there is one. Else start again on the simulator, whose kernels then compute nothing."""
    if not torch.cuda.is_available() and not SIMULATED:
        os.environ.update(SIMULATOR_NUMERICS="0", DISABLE_ADDMM_CUDA_LT="1")  # cuBLASLt is not simulated
        simulator = str(Path(__file__).parents[1] / "tests" / "simulator")
        os.execv(sys.executable, [sys.executable, simulator, sys.executable, *sys.argv])
    torch.set_num_threads(1)
    gpuguard.check_targets(torch.zeros(1, dtype=torch.int64, device="cuda"), 1)  # loads and tests the kernel
    if SIMULATED:
        from simulator import controls

        controls.run_driver_kernels(False)


def machine() -> str:
    versions = f"gpuguard {gpuguard.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    return f"{torch.cuda.get_device_name()}, {versions}"


def race(
    rivals: Mapping[str, Rival], steps: int, rounds: int, finish: Callable[[], object] = object, warm_up: int = 1
) -> dict[str, list[float]]:
    """Each rival's seconds a step, in every round."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(rivals), len(rivals)):
            step, scope = rivals[name]
            with scope():
                for _ in range(warm_up):
                    step()
                finish()
                gc.disable()
                started = time.perf_counter()
                for _ in range(steps):
                    step()
                finish()
                times[name].append((time.perf_counter() - started) / steps)
                gc.enable()
    return times


def ratio(times: Mapping[str, list[float]], name: str) -> float:
    """To stock torch in the same round."""
    return statistics.median(own / stock for own, stock in zip(times[name], times["stock"], strict=True))


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header)):
        print("| " + " | ".join(row) + " |")
    for cells in rows:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
