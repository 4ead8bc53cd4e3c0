"""What the nan guard costs, beside the tools that people use for a NaN loss.

The model is a Llama so small that its step is all host time, which is the worst case. It runs on the CPU, and each
figure is the least CPU time of several interleaved rounds. With --gpu it also times the reading of a loss from the GPU.
"""

import argparse
import contextlib
import functools
import platform
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch
import transformers
from timing import Rival, installed, machine, print_table, use_a_gpu
from transformers.debug_utils import DebugUnderflowOverflow

import gpuguard

# The range checks are off, so that the figures are the nan guard's alone.
with_nan = functools.partial(installed, checks=(), caches=False, context=False)


def llama(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 99}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False))


def least_seconds(rivals: Mapping[str, Rival], steps: int, rounds: int) -> dict[str, float]:
    least = dict.fromkeys(rivals, float("inf"))
    for _ in range(rounds):
        for name, (step, scope) in rivals.items():
            with scope():
                step()
                started = time.process_time()
                for _ in range(steps):
                    step()
                least[name] = min(least[name], (time.process_time() - started) / steps)
    return least


@contextlib.contextmanager
def module_hooks(model: torch.nn.Module) -> Iterator[None]:
    DebugUnderflowOverflow(model)
    yield
    for module in model.modules():
        module._forward_hooks.clear()


def whole_steps(rounds: int) -> None:
    model = llama(layers=3)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    ids = torch.randint(99, (4, 12))

    def step() -> None:
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    scopes: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
        "stock": contextlib.nullcontext,
        "stock again": contextlib.nullcontext,
        '`nan="warn"`': functools.partial(with_nan, nan="warn"),
        '`nan="raise"` (aim: 1.4)': functools.partial(with_nan, nan="raise"),
        "`DebugUnderflowOverflow`": functools.partial(module_hooks, model),
        "`detect_anomaly`": torch.autograd.detect_anomaly,
    }
    seconds = least_seconds({name: Rival(step, scope) for name, scope in scopes.items()}, 2, rounds)
    rows = ([name, f"{1e3 * own:.1f}", f"{own / seconds['stock']:.2f}"] for name, own in seconds.items())
    print_table("A host-bound training step", ["", "ms", "over stock"], rows)


def added_to_a_step(device: str, rounds: int) -> None:
    x = torch.ones((), device=device, requires_grad=True)

    def step() -> None:
        x.neg().backward()

    modes = ["strict", "record"] if device == "cuda" else ["strict"]
    rivals = {"stock": Rival(step)} | {mode: Rival(step, functools.partial(with_nan, mode=mode)) for mode in modes}
    seconds = least_seconds(rivals, 200, rounds)
    row = [f"{1e6 * seconds['stock']:.1f}", *(f"{1e6 * (seconds[mode] - seconds['stock']):.1f}" for mode in modes)]
    print_table(f"A backward of one node on {device}", ["stock, us", *(f"{mode} adds, us" for mode in modes)], [row])


def one_search(layers: int, rounds: int) -> None:
    """The fault is in the first layer, so the search crosses the whole graph."""
    model = llama(layers)
    model.model.layers[0].mlp.up_proj.weight.data[0] = 3e38
    ids = torch.randint(99, (4, 12))
    least = float("inf")
    with with_nan(nan="raise"):
        for _ in range(min(rounds, 3)):
            loss = model(ids, labels=ids).loss
            started = time.process_time()
            try:
                loss.backward()
            except gpuguard.NonFiniteError as error:
                least = min(least, time.process_time() - started)
                origin = f"{error.op} in {error.module}"
    print_table(
        "One search",
        ["nodes", "seconds (aim: 1 for 5,000)", "it found"],
        [[f"{count_nodes(loss):,}", f"{least:.2f}", origin]],
    )


def count_nodes(loss: torch.Tensor) -> int:
    nodes = [loss.grad_fn]
    seen = {loss.grad_fn, None}
    for node in nodes:
        sources = {source for source, _ in node.next_functions} - seen
        seen |= sources
        nodes += sources
    return len(nodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--layers", type=int, default=66, help="of the searched model; 66 give over 5,000 nodes")
    parser.add_argument("--gpu", action="store_true", help="use the GPU, or the simulator if there is none")
    options = parser.parse_args()
    if options.gpu:
        use_a_gpu()
        print(machine())
        added_to_a_step("cuda", options.rounds)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
    print(f"\nCPU, gpuguard {gpuguard.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    added_to_a_step("cpu", options.rounds)
    whole_steps(options.rounds)
    one_search(options.layers, options.rounds)


if __name__ == "__main__":
    main()
