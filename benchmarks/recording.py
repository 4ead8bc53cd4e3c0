"""What the record of batches costs: a loader's time, the wait for an answer, and memory. `data.py` runs this too."""

import argparse
import collections
import contextlib
import gc
import itertools
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from timing import print_table
from torch.utils.data import DataLoader, Dataset, TensorDataset

import gpuguard

CLASSES = 19
VOCABULARY = 50_000
BATCHES_TO_FILL = 260
SECONDS_TO_FILL = 0.7
PARTS_OF_AN_EPOCH = 20


class PngMasks(Dataset[torch.Tensor]):
    def __init__(self, count: int, side: int, folder: Path) -> None:
        self.paths = [folder / f"{side}-{number}.png" for number in range(count)]
        for path in self.paths:
            blocks = torch.randint(CLASSES, (16, 16), dtype=torch.uint8).numpy()
            Image.fromarray(blocks).resize((side, side), Image.Resampling.NEAREST).save(path)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(np.array(Image.open(self.paths[index]))).long()


def text_loader(count: int, tokens: int) -> DataLoader[Any]:
    """Return a loader as Trainer makes one: a tokenised Hugging Face dataset, and a collator that pads."""
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]")
    ids = [
        torch.randint(1, VOCABULARY, (int(length),)).tolist() for length in torch.randint(tokens // 2, tokens, (count,))
    ]
    rows = {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids], "label": [0] * count}
    return DataLoader(datasets.Dataset.from_dict(rows), 16, collate_fn=transformers.DataCollatorWithPadding(tokenizer))


def tiny_loader(batches: int, batch_size: int, **options: Any) -> DataLoader[Any]:
    size = batches * batch_size
    return DataLoader(TensorDataset(torch.rand(size, 8), torch.randint(CLASSES, (size,))), batch_size, **options)


def loaders(folder: Path) -> Iterator[tuple[str, DataLoader[Any]]]:
    for batch_size in (1, 8, 32):
        yield f"tiny samples, batches of {batch_size}", tiny_loader(300, batch_size)
    yield "64x64 PNG masks, batches of 8", DataLoader(PngMasks(320, 64, folder), 8)
    yield "512x512 PNG masks, batches of 8", DataLoader(PngMasks(48, 512, folder), 8)
    yield "up to 128 tokens, padded in batches of 16", text_loader(320, 128)
    yield "up to 1,024 tokens, padded in batches of 16", text_loader(96, 1024)


def seconds_to_read(loader: DataLoader[Any], samples: bool) -> float:
    """Return the time of one batch in the quietest part of an epoch, since other work can only add to it."""
    gpuguard.install(samples=samples)
    # Only while the record fills does it touch fresh memory, which costs more than the copy. A job is soon past that.
    deadline = time.monotonic() + SECONDS_TO_FILL
    for _ in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), BATCHES_TO_FILL):
        if time.monotonic() > deadline:
            break
    batches = iter(loader)
    count = max(1, len(loader) // PARTS_OF_AN_EPOCH)
    times = []
    for _ in range(len(loader) // count):
        started = time.process_time()
        collections.deque(itertools.islice(batches, count), maxlen=0)
        times.append((time.process_time() - started) / count)
    return min(times)


def loader_rows(rounds: int, folder: Path) -> Iterator[list[object]]:
    for name, loader in loaders(folder):
        orders = [(False, True), (True, False)]
        times = [{on: seconds_to_read(loader, on) for on in orders[number % 2]} for number in range(rounds)]
        stock = median(pair[False] for pair in times)
        added = median(pair[True] - pair[False] for pair in times)
        yield [name, f"{stock * 1e6:,.0f} us", f"{added * 1e6:+,.0f} us", f"{added / stock:+.1%}"]


def step_rows(rounds: int) -> Iterator[list[object]]:
    """Time whole steps of a tiny MLP. A step leaves the recorder's code cold, so it costs more here than above."""
    loader = tiny_loader(100, 32, shuffle=True)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    setups = {
        "stock": gpuguard.uninstall,
        "`samples=False`": lambda: gpuguard.install(samples=False),
        "`install()`": gpuguard.install,
    }
    times: dict[str, list[float]] = {name: [] for name in setups}
    for _ in range(10 * rounds):
        for name, set_up in setups.items():
            set_up()
            started = time.perf_counter()
            for inputs, labels in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                ended = time.perf_counter()
                times[name].append(ended - started)
                started = ended
    for name, seconds in times.items():
        yield [name, f"{median(seconds) * 1e6:,.0f} us", f"{median(seconds) / median(times['stock']):.2f}"]


def answer_rows(batches: int) -> Iterator[list[object]]:
    """Time a finding in the last batch of a full record, less the time that it takes with no record."""
    kinds = [("256 labels", (256,), CLASSES), ("16 x 1,024 tokens", (16, 1024), VOCABULARY)]
    for name, shape, classes in [*kinds, ("8 masks of 512x512", (8, 512, 512), CLASSES)]:
        count = 4 if len(shape) == 3 else min(batches, 256)
        labels = torch.randint(classes, (count * shape[0], *shape[1:]))
        labels.view(-1)[-5] = classes + 19
        logits = torch.zeros(()).expand(labels[: shape[0]].numel(), classes)
        seconds = {}
        for samples in (False, True):
            gpuguard.install(samples=samples)
            loader = DataLoader(labels, shape[0])
            (last,) = collections.deque(loader, maxlen=1)
            started = time.process_time()
            with contextlib.suppress(gpuguard.OutOfRangeError):
                F.embedding(last.reshape(-1), logits[:1].T)
            seconds[samples] = time.process_time() - started
        yield [name, f"{seconds[True] - seconds[False]:.3f} s"]


def memory_rows(batches: int) -> Iterator[list[object]]:
    tokens = DataLoader(torch.randint(VOCABULARY, (1600, 4096)), 16)
    for name, loader, count in [
        ("tiny samples", tiny_loader(100, 1), batches),
        ("16 x 4,096 tokens", tokens, batches // 20),
    ]:
        gpuguard.install(samples=False)
        gpuguard.install()
        epochs = max(2, count // len(loader))
        sizes = []
        tracemalloc.start()
        for epoch in range(1, epochs + 1):
            collections.deque(loader, maxlen=0)
            if epoch in (epochs // 2, epochs):
                gc.collect()
                sizes.append(f"{tracemalloc.get_traced_memory()[0] / 1e6:.2f} MB")
        tracemalloc.stop()
        yield [name, f"{epochs * len(loader):,} in {epochs:,} epochs", *sizes]


def print_recording_tables(rounds: int, batches: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = list(loader_rows(rounds, Path(folder)))
    print_table("Recording, in CPU time with no workers", ["loader", "a batch, samples=False", "added", "share"], rows)
    print_table("A whole step of a tiny MLP, on the CPU", ["", "median", "over stock"], step_rows(rounds))
    print_table("Naming the sample after a finding", ["batch", "CPU time"], answer_rows(batches))
    print_table("The record's memory", ["loader", "batches", "halfway", "at the end"], memory_rows(batches))
    gpuguard.uninstall()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=10_000, help="how many batches fill the record")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_recording_tables(options.rounds, options.batches)
