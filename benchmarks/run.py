"""What gpuguard costs: on the real GPU if there is one, else on the simulator with its kernels nulled."""

import argparse
import contextlib
import functools
import gc
import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from timing import Rival, print_table, race, ratio
from torch import Tensor
from workloads import WORKLOADS, Step, Workload

import gpuguard
from gpuguard._cuda.launcher import Launcher
from gpuguard._torch import intercept

SIMULATED = "SIMULATOR_LIBRARY" in os.environ
if SIMULATED:
    from simulator import controls


def unchecked(indices: Tensor, size: int) -> None:
    pass


def read_back(indices: Tensor, size: int) -> None:
    """The cheapest check that people write. It knows nothing of ignore_index."""
    assert not ((indices < 0) | (indices >= size)).any().item()


def read_back_ignoring(indices: Tensor, size: int) -> None:
    assert not (((indices < 0) | (indices >= size)) & (indices != -100)).any().item()


def assert_async(indices: Tensor, size: int) -> None:
    torch._assert_async(((indices >= 0) & (indices < size)).all())


def rivals(workload: Workload, step: Step) -> dict[str, Rival]:
    def guarded(**settings: str) -> Rival:
        return Rival(lambda: step(unchecked), lambda: gpuguard.guard(checks=workload.checks, **settings))

    return {
        "stock": Rival(lambda: step(unchecked)),
        "hand-written, read back": Rival(lambda: step(read_back)),
        "the same, with `ignore_index`": Rival(lambda: step(read_back_ignoring)),
        "hand-written, `_assert_async`": Rival(lambda: step(assert_async)),
        '`kernel="torch"`': guarded(kernel="torch"),
        "strict": guarded(),
        "record": guarded(mode="record"),
    }


def launches_and_waits(rival: Rival) -> list[int]:
    with rival.scope(), controls.count() as counted:
        rival.step()
    return [counted.driver_launches + counted.runtime_launches, counted.waits]


def stock_alone(rounds: int) -> dict[str, list[float]]:
    """Seconds, launches and waits. The driver reads CUDA_LAUNCH_BLOCKING once, so it needs a process of its own."""
    results = {}
    for name, workload in WORKLOADS.items():
        stock = rivals(workload, workload.build())["stock"]
        times = race({"stock": stock}, workload.steps_a_round, rounds, torch.cuda.synchronize)["stock"]
        results[name] = [statistics.median(times), *(launches_and_waits(stock) if SIMULATED else ())]
    return results


def gpu(rounds: int) -> None:
    child = [sys.executable, __file__, "--stock-alone", f"--rounds={rounds}"]
    blocking = json.loads(subprocess.check_output(child, env={**os.environ, "CUDA_LAUNCH_BLOCKING": "1"}))
    ratios, counts, stock = {}, {}, {}
    # All are kept alive: with nulled kernels, a check's flag would read whatever a freed weight left there.
    fields = {name: rivals(workload, workload.build()) for name, workload in WORKLOADS.items()}
    for name, field in fields.items():
        times = race(field, WORKLOADS[name].steps_a_round, rounds, torch.cuda.synchronize)
        stock[name] = statistics.median(times["stock"])
        ratios[name] = {rival: ratio(times, rival) for rival in field}
        ratios[name]["`CUDA_LAUNCH_BLOCKING=1`"] = blocking[name][0] / stock[name]
        if SIMULATED:
            counts[name] = [*map(launches_and_waits, field.values()), blocking[name][1:]]
    if failed := [guard.reason for guard in gpuguard.status().guards.values() if guard.state == "failed"]:
        sys.exit(f"These figures would not be gpuguard's: {failed}")

    single = ratios["cross_entropy"]
    rows = [[rival, *(f"{ratios[name][rival]:.2f}" for name in WORKLOADS)] for rival in single]
    rows.append(["stock, in microseconds", *(f"{stock[name] * 1e6:,.0f}" for name in WORKLOADS)])
    print_table("Host time (simulator)" if SIMULATED else "Time (real GPU)", ["", *WORKLOADS], rows)
    for mode, rival in (("strict", "hand-written, read back"), ("record", "hand-written, `_assert_async`")):
        print(f"\ncross_entropy: {mode} adds {(single[mode] - 1) / (single[rival] - 1):.2f} of what {rival} adds")
    if SIMULATED:
        rows = [[rival, *("{} / {}".format(*counts[name][n]) for name in WORKLOADS)] for n, rival in enumerate(single)]
        print_table("Launches / waits (simulator)", ["", *WORKLOADS], rows)


def profile(rounds: int) -> None:
    """Where a strict check's time goes, by cutting it short at each layer. A profiler would distort it."""

    from gpuguard._torch import fused  # only a CUDA build of torch can import it

    @contextlib.contextmanager
    def cut(owner: object, name: str, answer: object) -> Iterator[None]:
        with gpuguard.guard(checks="losses"), mock.patch.object(owner, name, lambda *_: answer):
            yield

    step = functools.partial(WORKLOADS["cross_entropy"].build(), unchecked)
    field = {
        "stock": Rival(step),
        "+ into Python and back to torch": Rival(step, lambda: cut(intercept, "_before_accelerator", None)),
        "+ the rule": Rival(step, lambda: cut(fused, "screen", "pass")),
        "+ the tensor's address and layout": Rival(step, lambda: cut(Launcher, "launch", True)),
        "+ five driver calls: strict": Rival(step, lambda: gpuguard.guard(checks="losses")),
    }
    times = race(field, 200, rounds, torch.cuda.synchronize)
    print_table("cross_entropy, layer by layer", ["", "time"], [[name, f"{ratio(times, name):.2f}"] for name in field])


def bandwidth(rounds: int) -> None:
    if SIMULATED:
        print("\nThe kernel's bandwidth needs a real GPU.")
        return
    rows = []
    for size in (10**power for power in range(3, 10)):
        torch.cuda.empty_cache()
        if 17 * size > torch.cuda.mem_get_info()[0]:
            rows.append([f"{size:,}", "no room", "no room"])
            continue
        source = torch.randint(10, (size,), device="cuda")
        copy = functools.partial(torch.empty_like(source).copy_, source)
        field = {
            "check": Rival(functools.partial(gpuguard.check_targets, source, 10)),
            "copy": Rival(lambda copy=copy: (copy(), torch.cuda.synchronize())),
        }
        rows.append(
            [f"{size:,}", *(f"{8e-9 * size / statistics.median(t):,.1f}" for t in race(field, 3, rounds).values())]
        )
        del source, copy, field
    print_table("GB/s read, with a wait after each call (real GPU)", ["int64 targets", "check", "copy"], rows)


def bert() -> Callable[[], None]:
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        vocab_size=1000, hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512
    )
    model, ids = BertForMaskedLM(config), torch.randint(1000, (4, 32))
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    return step


def cpu(rounds: int) -> None:
    x, rows = torch.ones(4), []
    default = functools.partial(gpuguard.guard, checks="losses,embeddings")
    for name, step, steps in (("tiny BERT step", bert(), 1), ("unguarded operator", x.neg, 2000)):
        field = {"stock": Rival(step), "default": Rival(step, default), "all": Rival(step, gpuguard.guard)}
        times = race(field, steps, 5 * rounds)
        microseconds = f"{statistics.median(times['stock']) * 1e6:,.1f}"
        rows.append([name, microseconds, *(f"{ratio(times, rival):.3f}" for rival in ("default", "all"))])
    print_table("Time (CPU)", ["", "stock, in microseconds", "default checks", "all checks"], rows)


def memory(rounds: int) -> None:
    table, ids, rows = torch.zeros(5, 1, device="cuda"), torch.zeros(1000, dtype=torch.int64, device="cuda"), []
    for mode in ("strict", "record"):
        sizes = []
        with gpuguard.guard(mode=mode):
            for count in (1000, 25_000 * rounds):
                for number in range(count):
                    F.embedding(ids[: 1 + number % 1000], table)
                gc.collect()
                sizes.append((sys.getallocatedblocks(), resident_kilobytes()))
        rows.append([mode, *(after - before for before, after in zip(*sizes, strict=True))])
    print_table(f"Growth over {count:,} checks of varying shape", ["", "Python blocks", "resident kB"], rows)


def resident_kilobytes() -> int:
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])
    return 0


def start_up(rounds: int) -> None:
    timer = "import time; started = time.perf_counter(); {}; print(time.perf_counter() - started)"
    rows = []
    for code in ("import torch", "import gpuguard; gpuguard.install()"):
        times = [float(subprocess.check_output([sys.executable, "-c", timer.format(code)])) for _ in range(3)]
        rows.append([f"`{code}`", f"{1000 * statistics.median(times):,.0f}"])
    print_table("Start-up (CPU)", ["", "milliseconds"], rows)


PARTS = {part.__name__: part for part in (gpu, profile, bandwidth, memory, cpu, start_up)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--stock-alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available() and not SIMULATED:
        os.environ.update(SIMULATOR_NUMERICS="0", DISABLE_ADDMM_CUDA_LT="1")  # cuBLASLt is not simulated
        simulator = str(Path(__file__).parents[1] / "tests" / "simulator")
        os.execv(sys.executable, [sys.executable, simulator, sys.executable, *sys.argv])
    torch.set_num_threads(1)
    if options.stock_alone:
        print(json.dumps(stock_alone(options.rounds)))
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Python {platform.python_version()}")
    gpuguard.check_targets(torch.zeros(1, dtype=torch.int64, device="cuda"), 1)  # loads and tests the kernel
    if SIMULATED:
        controls.run_driver_kernels(False)
    for name in options.only:
        PARTS[name](options.rounds)


if __name__ == "__main__":
    main()
