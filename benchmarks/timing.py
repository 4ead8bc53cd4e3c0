"""Interleaved timing, so that a machine's changes of speed hit every rival alike."""

import contextlib
import gc
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple


class Rival(NamedTuple):
    step: Callable[[], object]
    scope: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def race(
    rivals: Mapping[str, Rival], steps: int, rounds: int, finish: Callable[[], object] = object
) -> dict[str, list[float]]:
    """Each rival's seconds a step, in every round."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(rivals), len(rivals)):
            step, scope = rivals[name]
            with scope():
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
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
