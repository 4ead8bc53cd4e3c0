"""What `skip_bad` costs a loader, in time and in memory. `data.py` prints these tables too."""

import argparse
import collections
import itertools
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from timing import print_table
from torch.utils.data import DataLoader, Dataset

import gpuguard

CLASSES = 19
VOID = 255
FILES = 16


class Computed(Dataset[Any]):
    def __init__(self, size: int, load: Callable[[int], Any]) -> None:
        self.size = size
        self.load = load

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return self.load(index)


def write_files(folder: Path) -> None:
    """Write textured photographs, and masks whose regions have a void border."""
    random = np.random.default_rng(0)
    for number in range(FILES):
        texture = Image.fromarray(random.integers(256, size=(96, 96, 3), dtype=np.uint8))
        texture.resize((500, 375)).save(folder / f"photo_{number}.jpg", quality=90)
        texture.resize((512, 512)).save(folder / f"scene_{number}.jpg", quality=90)
        regions = Image.fromarray(random.integers(CLASSES, size=(16, 16), dtype=np.uint8))
        mask = np.array(regions.resize((512, 512), Image.Resampling.NEAREST))
        mask[::32] = VOID
        Image.fromarray(mask).save(folder / f"mask_{number}.png")


def to_tensor(image: Image.Image) -> torch.Tensor:
    """Do what torchvision's ToTensor and Normalize do."""
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)
    return pixels.sub(0.45).div_(0.22)


def loaders(folder: Path) -> Iterator[tuple[str, str, Callable[[int], Any]]]:
    """Yield each kind of sample's name, its aim and the function that loads one."""

    def photo(index: int) -> torch.Tensor:
        return to_tensor(Image.open(folder / f"photo_{index}.jpg").resize((224, 224), Image.Resampling.BILINEAR))

    def scene(index: int) -> torch.Tensor:
        return to_tensor(Image.open(folder / f"scene_{index}.jpg"))

    def mask(index: int) -> torch.Tensor:
        return torch.from_numpy(np.array(Image.open(folder / f"mask_{index}.png"))).long()

    yield "500x375 JPEG resized to 224x224, class label", "5%", lambda index: (photo(index), index)
    yield "512x512 JPEG, 512x512 PNG mask", "15%", lambda index: (scene(index), mask(index))
    yield "512x512 PNG mask with no image", "", lambda index: (index, mask(index))
    row = torch.rand(8)
    yield "8 floats in memory, class label", "", lambda index: (row, index)


def cpu_seconds(dataset: Any, **options: Any) -> float:
    started = time.process_time()
    collections.deque(DataLoader(dataset, batch_size=8, **options), maxlen=0)
    return time.process_time() - started


def time_rows(folder: Path, rounds: int) -> Iterator[list[object]]:
    for name, aim, load in loaders(folder):
        bare = Computed(FILES, load)
        protected = gpuguard.skip_bad(bare, CLASSES, training=True, ignore_index=VOID)
        # The two take turns to go first, so that a change in the machine's speed hits both alike.
        orders = itertools.islice(itertools.cycle([(bare, protected), (protected, bare)]), rounds)
        times = [{dataset: cpu_seconds(dataset) for dataset in order} for order in orders]
        seconds = median(turn[bare] for turn in times) / FILES
        share = median(turn[protected] / turn[bare] for turn in times) - 1
        yield [name, f"{seconds * 1e6:,.0f} us", f"{share * seconds * 1e6:+,.0f} us", f"{share:+.1%}", aim]


def field_rows(rounds: int) -> Iterator[list[object]]:
    """Time samples whose fields are dicts that all refer to the same list of themselves."""
    for fields in (10, 100, 1000):
        nodes: list[dict[str, object]] = []
        nodes += [{"weight": torch.ones(2), "neighbours": nodes} for _ in range(fields)]
        dataset = gpuguard.skip_bad([{"nodes": nodes}] * FILES, training=True)
        seconds = min(cpu_seconds(dataset, collate_fn=len) for _ in range(rounds)) / FILES
        yield [f"{fields:,}", f"{seconds * 1e6:,.0f} us"]


def memory_rows(samples: int) -> Iterator[list[object]]:
    dataset = gpuguard.skip_bad(Computed(samples, lambda index: (0.5, index % CLASSES)), CLASSES, training=True)
    dataset[0]
    tracemalloc.start()
    for start, end in itertools.pairwise([0, samples // 100, samples // 10, samples]):
        cpu_seconds(dataset, sampler=range(start, end), collate_fn=len)
        yield [f"{end:,}", f"{tracemalloc.get_traced_memory()[0] / 1000:.1f} kB"]
    tracemalloc.stop()


def print_skipping_tables(rounds: int, samples: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        header = ["sample", "bare DataLoader, a sample", "skip_bad adds", "share", "aim"]
        print_table("skip_bad, in CPU time", header, time_rows(Path(folder), rounds))
    print_table("skip_bad, by the size of a sample", ["fields", "a sample"], list(field_rows(rounds)))
    print_table("skip_bad's memory", ["good samples read", "Python's heap has grown by"], list(memory_rows(samples)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="of each loader")
    parser.add_argument("--samples", type=int, default=10_000_000, help="over which memory is followed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_skipping_tables(options.rounds, options.samples)
