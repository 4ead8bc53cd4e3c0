"""What recording and `skip_bad` cost a loader, and how an audit's speed compares with a bare pass. Needs no GPU."""

import argparse
import collections
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from recording import print_recording_tables
from skipping import print_skipping_tables
from timing import print_table
from torch.utils.data import DataLoader, Dataset, TensorDataset

import gpuguard

CLASSES, VOCABULARY = 19, 50_000


class Masks(Dataset[tuple[int, np.ndarray]]):
    """A hundred files, read again and again."""

    def __init__(self, size: int, folder: Path) -> None:
        self.paths = [folder / f"{number % 100}.png" for number in range(size)]
        for path in self.paths[:100]:
            Image.fromarray(torch.randint(CLASSES, (8, 8), dtype=torch.uint8).numpy()).resize((64, 64), 0).save(path)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[int, np.ndarray]:
        return index, np.array(Image.open(self.paths[index]))


def tensors(size: int) -> TensorDataset:
    return TensorDataset(torch.rand(size, 8), torch.randint(CLASSES, (size,)))


def datasets(size: int, folder: Path) -> Iterator[tuple[str, Any, int]]:
    yield "`TensorDataset`, one label", tensors(size), CLASSES
    yield "list of (tensor, int)", [(row, int(label)) for row, label in tensors(size)], CLASSES
    ids = torch.randint(VOCABULARY, (size, 128))
    yield "`TensorDataset`, 128 token ids", TensorDataset(ids, ids), VOCABULARY
    yield "64x64 PNG masks", Masks(size, folder), CLASSES


def read(dataset: Any, batch_size: int, workers: int = 0) -> None:
    collections.deque(DataLoader(dataset, batch_size, num_workers=workers), maxlen=0)


def cpu_seconds(function: Callable[..., object], *arguments: object) -> float:
    """Return the CPU time that a call takes, which other work on the machine changes little."""
    started = time.process_time()
    function(*arguments)
    return time.process_time() - started


def compare(stock: Callable[[], float], rival: Callable[[], float], rounds: int) -> tuple[float, float]:
    """Return the medians of the stock time and of the ratio to it. The two take turns to go first."""
    turns = [(stock, rival), (rival, stock)]
    times = [{run: run() for run in turns[number % 2]} for number in range(rounds)]
    return median(turn[stock] for turn in times), median(turn[rival] / turn[stock] for turn in times)


def audit_rows(sizes: list[int], rounds: int, folder: Path) -> Iterator[list[object]]:
    for size in sizes:
        for name, dataset, classes in datasets(size, folder):
            stock, audit = (
                partial(cpu_seconds, read, dataset, 64),
                partial(cpu_seconds, gpuguard.audit, dataset, classes),
            )
            seconds, ratio = compare(stock, audit, rounds)
            yield [name, f"{size:,}", f"{seconds:.3f} s", f"{1 / ratio:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000], help="of the audited datasets")
    parser.add_argument("--rounds", type=int, default=5, help="of each audit")
    parser.add_argument("--loader-rounds", type=int, default=15, help="of each loader")
    parser.add_argument("--batches", type=int, default=100_000, help="over which memory is followed")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print_recording_tables(options.loader_rounds, options.batches)
    print_skipping_tables(options.loader_rounds, options.batches)
    header = ["dataset", "samples", "bare DataLoader, batches of 64", "audit's speed"]
    with tempfile.TemporaryDirectory() as folder:
        rows = list(audit_rows(options.sizes, options.rounds, Path(folder)))
    print_table("An audit, in CPU time", header, rows)


if __name__ == "__main__":
    main()
