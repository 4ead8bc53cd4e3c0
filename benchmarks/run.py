"""What a check, a step and the import cost: on the real GPU if there is one, else on the simulator with no kernels."""

import argparse
import collections
import compileall
import contextlib
import functools
import gc
import inspect
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timing import SIMULATED, Rival, installed, machine, print_table, race, ratio, use_a_gpu
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpuguard

INSTALL = "import gpuguard; gpuguard.install()"
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "record": {"mode": "record"},
    "deferred": {"mode": "deferred"},
    '`checks="all"`': {"checks": "all"},
}


@contextlib.contextmanager
def empty_hook() -> Iterator[None]:
    """The least that any Python code in torch's dispatcher can cost."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    redispatch = torch.ops.aten.nll_loss_forward.default._handle.redispatch_boxed
    library = torch.library.Library("aten", "IMPL")
    library.impl(
        "nll_loss_forward", lambda keys, *args: redispatch(keys & below, *args), "BackendSelect", with_keyset=True
    )
    yield
    library._destroy()


def calls() -> dict[str, Callable[[], object]]:
    with torch.device("cuda"):
        logits, target, table = torch.randn(64, 10), torch.randint(10, (64,)), torch.randn(1000, 64)
        ids, offsets = torch.randint(1000, (8, 128)), torch.arange(0, 1024, 4)
        flat, column = ids.flatten(), target[:, None]
    return {
        "cross_entropy": lambda: F.cross_entropy(logits, target),
        "embedding": lambda: F.embedding(ids, table),
        "embedding_bag": lambda: F.embedding_bag(flat, table, offsets),
        "gather": lambda: logits.gather(1, column),
        "x[index]": lambda: logits[target],
    }


def host(rounds: int) -> None:
    steps = calls()
    rivals = {f"{name} stock": Rival(step) for name, step in steps.items()}
    rivals["cross_entropy hook"] = Rival(steps["cross_entropy"], empty_hook)
    for label, settings in SETTINGS.items():
        scope = functools.partial(installed, **settings)
        rivals |= {f"{name} {label}": Rival(step, scope) for name, step in steps.items()}
    leaf = torch.zeros((), requires_grad=True)

    def end_step() -> None:
        """Deferred mode checks at once at a line that no backward follows, and x[index] is watched only in training."""
        torch.cuda.synchronize()
        leaf.backward()

    # The warm-up also takes a watched line past its first calls, which sync.
    times = race(rivals, 200, rounds, end_step, warm_up=200)

    def added(name: str, label: str) -> float:
        # Noise only ever adds time, so the quickest tenth of the rounds is the steadiest.
        own, stock = (sorted(times[f"{name} {each}"])[rounds // 10] for each in (label, "stock"))
        return own - stock

    unit = added("cross_entropy", "hook")
    rows = [[label, *(f"{added(name, label) / unit:.2f}" for name in steps)] for label in SETTINGS]
    print_table(f"Added time, in units of an empty hook's {unit * 1e6:.1f} microseconds", ["", *steps], rows)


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


def mlp_epoch() -> Callable[[], None]:
    """Twenty whole steps that are so small that any fixed cost shows."""
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(TensorDataset(torch.randn(640, 32), torch.randint(10, (640,))), 32, shuffle=True)

    def epoch() -> None:
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    return epoch


def cpu(rounds: int) -> None:
    x, index, rows = torch.ones(4), torch.tensor([1, 2]), []
    with installed():
        torch.optim.SGD([torch.ones(1, requires_grad=True)])  # From now on, a bare install() watches x[index].
    for name, step, steps in (
        ("tiny MLP, 20 steps with a DataLoader", mlp_epoch(), 1),
        ("tiny BERT step", bert(), 1),
        ("x[index]", lambda: x[index], 500),
        ("unguarded operator", x.neg, 2000),
    ):
        field = {"stock": Rival(step), "default": Rival(step, installed), "all": Rival(step, gpuguard.guard)}
        times = race(field, steps, 5 * rounds)
        microseconds = f"{statistics.median(times['stock']) * 1e6:,.1f}"
        rows.append([name, microseconds, *(f"{ratio(times, rival):.3f}" for rival in ("default", "all"))])
    print_table("Time (CPU)", ["", "stock, in microseconds", "default checks", "all checks"], rows)


def memory(rounds: int) -> None:
    table = torch.zeros(5, 1, device="cuda", requires_grad=True)  # Deferred mode would check a frozen one at once.
    ids = torch.zeros(1000, dtype=torch.int64, device="cuda")
    rows = []
    for mode in ("strict", "record", "deferred"):
        sizes = []
        with installed(mode=mode):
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
    timer = "{}; import time; started = time.perf_counter(); {}; print(time.perf_counter() - started)"
    compileall.compile_dir(Path(gpuguard.__file__).parent, quiet=2)  # as pip does, but not for an editable install
    rows, runs = [], min(rounds, 5)
    for before, code, label in (
        ("pass", "import torch", "`import torch`"),
        ("pass", INSTALL, f"`{INSTALL}`"),
        ("import torch", INSTALL, f"`{INSTALL}` after torch"),
    ):
        command = [sys.executable, "-c", timer.format(before, code)]
        times = [float(subprocess.check_output(command)) for _ in range(runs)]
        rows.append([label, f"{1000 * statistics.median(times):,.0f}"])
    print_table("Start-up (CPU)", ["", "milliseconds"], rows)


LINES_JOB = """
from collections.abc import Callable
import sys, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
{install}
{source}
mlp_epoch()()
print(*(module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "gpuguard"), sep="\\n")
"""


def lines(rounds: int) -> None:
    job = LINES_JOB.format(install=INSTALL, source=inspect.getsource(mlp_epoch))
    package, by_folder = Path(gpuguard.__file__).parent, collections.Counter[str]()
    for file in map(Path, subprocess.check_output([sys.executable, "-c", job], text=True).splitlines()):
        folder = file.relative_to(package).parts[0] if file.parent != package else "top level"
        by_folder[folder] += len(file.read_bytes().splitlines())
    rows = [[name, f"{count:,}"] for name, count in [*by_folder.most_common(), ("all", by_folder.total())]]
    print_table("Lines of gpuguard that a healthy job on the CPU loads", ["", "lines"], rows)


PARTS = {part.__name__: part for part in (host, bandwidth, memory, cpu, start_up, lines)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    use_a_gpu()
    print(machine())
    for name in options.only:
        PARTS[name](options.rounds)


if __name__ == "__main__":
    main()
