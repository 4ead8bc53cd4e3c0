"""Random training loops that know which sample each label came from, as a measure of how often the name is right."""

import random
from collections import Counter

import torch
from recorded import ahead, is_bad, trace
from torch.utils.data import DataLoader, default_collate

import gpuguard

CLASSES = 10


def collate_functions(chance):
    """Each gets samples of a label, a weight, and a text from which the test reads the truth."""

    def shuffled(samples):
        return default_collate(chance.sample(samples, len(samples)))

    return [
        None,
        None,
        shuffled,
        lambda samples: default_collate(sorted(samples, key=lambda sample: sample[1])),
        lambda samples: default_collate([sample for sample in samples if sample[1] > 0.2] or samples),
        lambda samples: default_collate(samples + samples),
    ]


def batches_of(chance, name):
    """Yield each batch as a list of (label, truth)."""
    size = chance.choice([40, 120])
    labels = [chance.randrange(CLASSES) for _ in range(size)]
    for index in chance.sample(range(size), chance.randint(1, 3)):
        labels[index] = chance.choice([38, 38, CLASSES, -1])
    dataset = [(label, chance.random(), f"{name} {index}") for index, label in enumerate(labels)]
    batch_size = chance.choice([1, 2, 4, 8, 8, 16, 16, 32])
    loader = DataLoader(dataset, batch_size, shuffle=True, collate_fn=chance.choice(collate_functions(chance)))
    for _ in range(chance.choice([1, 2])):
        for labels, _, truths in ahead(loader, chance.choice([1, 1, 2, 16])):
            yield list(zip(labels.tolist(), truths, strict=True))


def steps(chance):
    """Yield what each loss of a random loop is given."""
    batches = batches_of(chance, "first")
    kind = chance.choice(["plain", "mixup", "filter", "two loaders", "joined loaders", "replay", "micro-batches"])
    others = batches_of(chance, "second")
    memory = []
    for batch in batches:
        if kind == "mixup":
            yield from (batch, chance.sample(batch, len(batch)))
        elif kind == "filter":
            yield [row for row in batch if chance.random() < 0.6]
        elif kind == "two loaders":
            yield from (next(others, []), batch)
        elif kind == "joined loaders":
            yield batch + next(others, [])
        elif kind == "replay":
            yield batch + chance.sample(memory, min(len(memory), 2))
            memory = (memory + batch)[-32:]
        elif kind == "micro-batches":
            yield from (batch[: len(batch) // 2], batch[len(batch) // 2 :])
        else:
            yield batch


def score(seeds):
    outcomes = Counter()
    for seed in seeds:
        gpuguard.install(samples=False)
        gpuguard.install()
        torch.manual_seed(seed)
        for step in steps(random.Random(seed)):
            labels = torch.tensor([label for label, _ in step], dtype=torch.int64)
            if is_bad(labels, CLASSES).any():
                truth = int(step[int(is_bad(labels, CLASSES).nonzero()[0])][1].split()[1])
                sample = trace(labels, CLASSES)
                named = sample and sample.index
                outcomes["unnamed" if named is None else "right" if named == truth else "wrong"] += 1
    return outcomes


def test_most_samples_are_named_and_hardly_any_wrongly():
    outcomes = score(range(160))
    print(outcomes)
    errors = outcomes.total()
    assert errors >= 500 and outcomes["right"] >= 0.75 * errors and outcomes["wrong"] <= errors / 500, outcomes
