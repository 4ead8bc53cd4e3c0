"""What tracing costs a loader, and how an audit's speed compares with a bare pass. Needs no GPU."""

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
    """Of this process, so that other work on the machine matters little."""
    started = time.process_time()
    function(*arguments)
    return time.process_time() - started


def compare(stock: Callable[[], float], rival: Callable[[], float], rounds: int) -> tuple[float, float]:
    """The medians of the stock time and of the ratio to it. The two take turns to go first."""
    turns = [(stock, rival), (rival, stock)]
    times = [{each: each() for each in turns[number % 2]} for number in range(rounds)]
    return median(each[stock] for each in times), median(each[rival] / each[stock] for each in times)


def read_installed(samples: bool, *arguments: Any) -> float:
    gpuguard.install(samples=samples)
    return cpu_seconds(read, *arguments)


def loader_rows(rounds: int) -> Iterator[list[object]]:
    for batch_size, workers, batches in [(1, 0, 1000), (8, 0, 1000), (32, 0, 500), (64, 0, 500), (32, 2, 300)]:
        arguments = tensors(batch_size * batches), batch_size, workers
        stock, traced = (partial(read_installed, samples, *arguments) for samples in (False, True))
        seconds, ratio = compare(stock, traced, 1 + rounds // 10 if workers else rounds)
        yield [batch_size, workers, f"{seconds / batches * 1e6:.0f} us", f"{ratio - 1:+.1%}"]
    gpuguard.uninstall()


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
    parser.add_argument("--loader-rounds", type=int, default=400, help="a tenth as many with workers")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    header = ["batch size", "workers", "a batch, samples=False", "samples=True"]
    print_table("A loader of tiny samples, in the main process's CPU time", header, loader_rows(options.loader_rounds))
    header = ["dataset", "samples", "bare DataLoader, batches of 64", "audit's speed"]
    with tempfile.TemporaryDirectory() as folder:
        rows = list(audit_rows(options.sizes, options.rounds, Path(folder)))
    print_table("An audit, in CPU time", header, rows)


if __name__ == "__main__":
    main()
