"""Random loops that know which sample each value came from. They are the contract for `sample` and `source`."""

import itertools
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from recorded import ahead, is_bad, trace
from torch.utils.data import DataLoader, default_collate

import gpuguard

CLASSES = {"labels": 10, "tokens": 50, "masks": 10}
WEIGHT = torch.ones((), requires_grad=True)
LOOPS = ["plain", "mixup", "filter", "two loaders", "joined loaders", "replay", "micro-batches"]
#: Each maps twelve raw ids to ten classes, and has one wrong entry.
TABLES = [
    lambda chance: [0, 1, 2, 3, 4, 5, 6, 11, 8, 9, 7, 0],
    lambda chance: chance.sample([*range(10), 0, chance.choice([10, 11])], 12),
    lambda chance: [0, 1, 2, 3, 4, 5, 6, 11, 8, 9, 0, 7],
    lambda chance: [0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 9][::-1],
]


def collate_functions(chance):
    def shuffled(samples):
        return default_collate(chance.sample(samples, len(samples)))

    return [
        None,
        None,
        shuffled,
        lambda samples: default_collate(sorted(samples, key=lambda sample: sample["weight"])),
        lambda samples: default_collate([sample for sample in samples if sample["weight"] > 0.2] or samples),
        lambda samples: default_collate(samples + samples),
    ]


def targets_of(chance, data, size, has_table):
    classes = 12 if has_table else CLASSES[data]
    if data == "masks":  # They have regions, and half of those are background.
        targets = torch.randint(-classes, classes, (size, 3, 3)).clamp(min=0)
        targets = targets.repeat_interleave(2, 1).repeat_interleave(2, 2)
    else:
        targets = torch.randint(classes, (size, 12) if data == "tokens" else (size,))
    for index in chance.sample(range(size), 0 if has_table else chance.randint(1, 3)):
        own = targets[index].view(-1)
        own[chance.randrange(len(own))] = chance.choice([classes + 28, classes + 28, classes, -1])
    return targets


def batches_of(chance, name, data, has_table):
    """Yield each batch as a list of (target, path). The test reads the truth from the path."""
    size = chance.choice([40, 120])
    dataset = [
        {"target": target, "weight": chance.random(), "path": f"{name}/{index}.npy"}
        for index, target in enumerate(targets_of(chance, data, size, has_table))
    ]
    batch_size = chance.choice([1, 2, 4, 8, 8, 16, 16, 32])
    loader = DataLoader(dataset, batch_size, shuffle=True, collate_fn=chance.choice(collate_functions(chance)))
    for _ in range(chance.choice([1, 2])):
        for batch in ahead(loader, chance.choice([1, 1, 2, 16])):
            yield list(zip(batch["target"], batch["path"], strict=True))


def steps(chance, data, has_table):
    """Yield the rows that each loss of a random loop is given."""
    loop = chance.choice(LOOPS)
    # Many loops only evaluate, and leave no trace of which batch they are at.
    trains = chance.random() < 0.6
    others = batches_of(chance, "second", data, has_table)
    memory = []
    for batch in batches_of(chance, "first", data, has_table):
        if loop == "mixup":
            yield from (batch, chance.sample(batch, len(batch)))
        elif loop == "filter":
            yield [row for row in batch if chance.random() < 0.6]
        elif loop == "two loaders":
            yield from (next(others, []), batch)
        elif loop == "joined loaders":
            yield batch + next(others, [])
        elif loop == "replay":
            yield batch + chance.sample(memory, min(len(memory), 2))
            memory = (memory + batch)[-32:]
        elif loop == "micro-batches":
            yield from (batch[: len(batch) // 2], batch[len(batch) // 2 :])
        else:
            yield batch
        if trains:
            (WEIGHT * 2).backward()


def judge(facts, path):
    index = int(path.removesuffix(".npy").split("/")[1])
    if facts["sample"] is None and facts["source"] is None:
        return "candidate" if index in (facts["candidates"] or ()) else "lost"
    return "right" if (facts["sample"], facts["source"]) == (index, path) else "wrong"


def bad_values(seed):
    """Yield the outcome of each error of one loop, and the number of values that its loss was given."""
    chance = random.Random(seed)
    data = chance.choice(["labels", "labels", "tokens", "masks"])
    table = torch.tensor(chance.choice(TABLES)(chance)) if data != "tokens" and chance.random() < 0.2 else None
    for rows in filter(None, steps(chance, data, table is not None)):
        targets = torch.stack([target for target, _ in rows])
        targets = targets if table is None else table[targets]
        targets = targets[:, 1:].flatten() if data == "tokens" and seed % 2 else targets
        bad = is_bad(targets, CLASSES[data]).view(len(rows), -1).any(1)
        if bad.any():
            path = rows[int(bad.nonzero()[0])][1]
            yield judge(trace(targets, CLASSES[data]).facts(), path), targets.numel()


def nans(seed):
    """Yield the outcome of a loop's first NaN, which a sample brings, or causes, or has nothing to do with."""
    chance = random.Random(seed)
    cause = chance.choice(["loaded", "loaded", "overflow", "loop"])
    inputs, culprit = torch.rand(40, 8), chance.randrange(40)
    inputs[culprit, 3] = {"loaded": chance.choice([torch.nan, torch.inf]), "overflow": 1e6, "loop": 0}[cause]
    dataset = [
        {"input": row, "label": chance.randrange(10), "weight": 0.3 + chance.random(), "path": f"first/{index}.npy"}
        for index, row in enumerate(inputs)
    ]
    collate = chance.choice(collate_functions(chance))
    loader = DataLoader(dataset, chance.choice([1, 2, 4, 8, 16]), shuffle=True, collate_fn=collate)
    change = chance.choice([None, None, None, lambda x: x / 2, lambda x: x.roll(1, 0)]) or (lambda x: x)
    model = torch.nn.Linear(8, 10)
    with pytest.raises(gpuguard.NonFiniteError) as caught:
        for batch in ahead(loader, chance.choice([1, 1, 2, 16])):
            losses = F.cross_entropy(model(change(batch["input"])).abs().exp(), batch["label"], reduction="none")
            weights = torch.ones(len(losses))
            weights[0] = torch.nan if cause == "loop" and f"first/{culprit}.npy" in batch["path"] else 1
            (losses * weights).mean().backward()
    finding = gpuguard.findings()[-1]
    assert (caught.value.sample, caught.value.source) == (finding.sample, finding.source)
    if cause == "loop":
        assert finding.sample is None and finding.source is None, finding.message
    else:
        yield judge(vars(finding), f"first/{culprit}.npy"), batch["input"].numel()


def score(loop, seeds):
    """Return the outcomes of all errors, and of those with at least eight values."""
    outcomes, large = Counter(), Counter()
    for seed in seeds:
        gpuguard.install(samples=False)
        gpuguard.install(nan="raise")
        torch.manual_seed(seed)
        # A wrong table fails at nearly every step, and a few of those errors are enough.
        for outcome, count in itertools.islice(loop(seed), 3 + seed % 3):
            assert outcome != "wrong" and (outcome != "lost" or count < 8), seed
            outcomes[outcome] += 1
            large[outcome] += count >= 8
    print(outcomes, large)
    return outcomes, large


@pytest.mark.parametrize(
    ("loop", "loops", "errors"),
    [(bad_values, 100, 200), pytest.param(bad_values, 700, 2000, marks=pytest.mark.slow), (nans, 200, 120)],
)
def test_no_sample_is_wrong_and_most_are_named(loop, loops, errors):
    outcomes, large = score(loop, range(loops))
    assert outcomes.total() >= errors and large["right"] >= 0.75 * large.total()
