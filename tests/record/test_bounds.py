"""Whatever a loader delivers, the record takes bounded memory and time, and reads only memory that is there."""

import collections
import pickle
import sys
import tracemalloc
import types

import numpy as np
import pytest
import torch
from helpers import python
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded import Computed, error_for, recorder
from torch.utils.data import DataLoader

import gpuguard
from gpuguard._record.recorded_fields import read_fields
from gpuguard._record.snapshot import unpack_samples

MB = 10**6
MOST_CALLS = 400_000


def measure(action):
    """Return the bytes that an action leaves allocated, the most that it used, and how many calls it made."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return held, peak, calls // 2


def holding_itself(items):
    items[1:1] = [items, items]
    return items


def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value


Pair = collections.namedtuple("Pair", "image label")
LONG_TEXT = "x" * 2 * MB
HUGE = [
    torch.zeros((), dtype=torch.int64).expand(2**20, 2**20),
    np.broadcast_to(np.float32(1), (2**20, 2**20)),
    # Filling it would start OpenMP's threads while tests are collected, and OpenMP then hangs in every forked test.
    torch.empty(2**18, dtype=torch.int64),
    np.ones((2, 600, 600), np.int64),
    ["w"] * 100_000 + [None],
    [0, *[LONG_TEXT[size:] for size in range(9)], 0],
    list(range(2**16)),
    dict.fromkeys(range(10**5)),
    {LONG_TEXT: 1},
    LONG_TEXT,
]
ARRAYS = st.tuples(
    st.lists(st.integers(-2, 40), max_size=6),
    st.sampled_from([np.array, torch.tensor, lambda row: torch.tensor([row, row]).T, lambda row: np.array(row)[::-1]]),
).map(lambda pair: pair[1](pair[0]))
LEAVES = st.integers() | st.floats() | st.booleans() | st.text(max_size=4) | st.none() | ARRAYS
ANYTHING = st.recursive(
    LEAVES | st.integers(0, len(HUGE) - 1).map(HUGE.__getitem__),
    lambda inner: (
        st.lists(inner, max_size=10)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.builds(types.SimpleNamespace, data=inner, label=inner)
        | st.dictionaries(st.text("ab*") | st.integers(0, 2), inner, max_size=3)
        | inner.map(lambda value: [value] * 40)
        | inner.map(lambda value: [0, value, *range(9)])
        | inner.map(lambda value: holding_itself([0, value, *range(9)]))
        | inner.map(lambda value: doubled(value, 40))
    ),
    max_leaves=8,
)


def fingerprint(value, seen):
    """Return the identity of every part of a value, and the contents of its small arrays."""
    if id(value) in seen or any(value is huge for huge in HUGE):
        return id(value)
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return id(value), value.tolist(), value._version, value.untyped_storage().resizable()
    if isinstance(value, np.ndarray):
        return id(value), pickle.dumps(value)
    parts = vars(value) if isinstance(value, types.SimpleNamespace) else value
    parts = [*parts, *parts.values()] if isinstance(parts, dict) else parts
    return id(value), [fingerprint(part, seen) for part in parts] if isinstance(parts, list | tuple) else None


@settings(max_examples=60)
@given(st.data())
def test_any_batch_arrives_unchanged_and_within_the_bounds(data):
    gpuguard.install(samples=False)
    gpuguard.install()
    # Drawn inside a function, the values are not printed, which for some of them would never end.
    samples, extra = data.draw(
        st.tuples(st.lists(ANYTHING, min_size=1, max_size=3), ANYTHING).map(lambda x: lambda: x)
    )()
    labels = torch.tensor([38, 1, 2][: len(samples)])
    before = fingerprint((samples, extra), set())[1]
    delivered = []
    loader = DataLoader(samples, 3, collate_fn=lambda batch: (labels, batch, extra))
    held, peak, calls = measure(lambda: delivered.extend(loader))
    ((same_labels, same_samples, same_extra),) = delivered
    assert same_labels is labels and same_extra is extra and list(map(id, same_samples)) == list(map(id, samples))
    assert fingerprint((samples, extra), set())[1] == before
    assert held < 26 * MB and peak < 40 * MB and calls < MOST_CALLS

    (delivery,) = recorder().deliveries()
    assert held < delivery.cost + sum(len(leaf[-1]) for leaf in delivery.large.values()) + MB / 4
    assert read_fields(delivery.leaves, delivery.large)[0,].tensor().equal(labels)
    if delivery.samples:
        assert len(unpack_samples(delivery.samples)) == len(samples)
    assert error_for(labels).sample in (None, *range(len(samples)))
    assert gpuguard.status().guards["samples"].state == "active"


@pytest.mark.parametrize(
    "samples",
    [
        [{"words": ["w"] * 100_000 + [None]}] * 8,
        [{"text": "short"}] + [{"text": "x" * 10 * MB}] * 7,
        [{"ids": [1]}] + [{"ids": [size] * 10**6} for size in range(1000, 1007)],
        [{"ids": [0] * 999 + ["x" * 30 * MB, 0]}] * 8,
        [[0, "é" * 30 * MB, *range(20)]] * 8,
        [holding_itself([0] * 10)] * 8,
        [(0, 1)] * 200_000,
    ],
    ids=[
        "a mixed list",
        "long texts",
        "long lists",
        "a text in ids",
        "a row",
        "a list that holds itself",
        "many samples",
    ],
)
def test_the_notes_on_samples_keep_to_their_budget(samples):
    def load():
        assert list(DataLoader(samples, len(samples), collate_fn=len)) == [len(samples)]

    _, stock_peak, stock_calls = measure(load)
    gpuguard.install()
    _, peak, calls = measure(load)
    assert peak - stock_peak < 10 * MB and calls - stock_calls < 2 * MOST_CALLS


def test_the_whole_record_stays_below_64_mb():
    gpuguard.install()
    batch = [torch.zeros(11, 1024, 1024, dtype=torch.int16), *torch.zeros(2, 2**18, dtype=torch.int64)]
    loaders = [DataLoader(Computed(2, lambda _: tuple(batch)), batch_size=None) for _ in range(12)]
    steps = zip(*loaders, strict=True)
    held, peak, _ = measure(lambda: next(steps))
    assert 40 * MB < held < peak < 64 * MB


def test_a_batch_with_a_large_field_is_freed_when_another_loader_pushes_it_out():
    gpuguard.install()
    batch = (*torch.zeros(3, 2**18, dtype=torch.int64), torch.zeros(600, 600, dtype=torch.int64))
    train = iter(DataLoader(Computed(9, lambda _: batch), batch_size=None))
    valid = DataLoader(Computed(60, lambda _: batch[0]), batch_size=None)
    held, _, _ = measure(lambda: ([next(train) for _ in range(4)], list(valid)))
    assert 40 * MB < held < 50 * MB


def test_the_copies_of_large_fields_go_when_the_loop_ends():
    gpuguard.install()
    batches = iter(
        DataLoader(Computed(6, lambda _: torch.zeros(400, 400, dtype=torch.int64)), 1, collate_fn=torch.stack)
    )

    def with_copies():
        return [delivery.position for delivery in recorder().deliveries() if delivery.large]

    for _ in range(6):
        next(batches)
    assert with_copies() == [5, 4, 3, 2]
    assert not list(batches) and with_copies() == [5]


@pytest.mark.parametrize(("side", "left"), [(400, [5, 4, 3, 2]), (3000, [5])])
def test_few_copies_of_large_fields_stay_when_the_loop_is_left_early(side, left):
    gpuguard.install()
    mask = torch.zeros(2, side, side // 2, dtype=torch.int16)
    loader = DataLoader(Computed(9, lambda _: mask), batch_size=None)
    for position, _ in enumerate(loader):
        if position == 5:
            break
    assert [delivery.position for delivery in recorder().deliveries() if delivery.large] == left


@pytest.mark.parametrize("values", [(0, 255), (-1, 127), (-100, 150), (0, 2**15), (-(2**40), 1)])
def test_a_large_mask_is_copied_exactly(values):
    gpuguard.install()
    masks = torch.tensor(values)[torch.randint(2, (4, 200, 200))]
    list(DataLoader(masks, 4))
    (delivery,) = recorder().deliveries()
    copy = read_fields(delivery.leaves, delivery.large)[()].tensor()
    assert copy.long().equal(masks)


@pytest.mark.parametrize("side", [256, 1536], ids=["copied", "too large to copy"])
def test_a_large_mask_under_a_random_crop_is_named(side):
    def crop(index):
        mask = torch.randint(3, (side + 16, side + 16), dtype=torch.uint8)
        mask[100, 100] = 38 if index == 9 else 0
        top, left = torch.randint(16, (2,)).tolist()
        return mask[top : top + side, left : left + side]

    gpuguard.install()
    torch.manual_seed(0)
    batches = (masks for masks in DataLoader(Computed(18, crop), 6, shuffle=True) if masks.max() == 38)
    assert error_for(next(batches).long(), classes=3).sample == 9


@pytest.mark.parametrize("count", [9, 40])
def test_the_latest_batch_of_each_of_many_loaders_is_remembered(count):
    gpuguard.install()
    datasets = [[(row * 7 + task) % 10 for row in range(64)] for task in range(count)]
    datasets[0][37] = 38
    steps = zip(*(DataLoader(dataset, 8) for dataset in datasets), strict=True)
    assert error_for(next(step[0] for step in steps if 38 in step[0])).sample == 37


def test_memory_that_is_gone_is_not_read(tmp_path):
    """Reading any of these arrays ends the process."""
    program = f"""
import os, sys, types, numpy, torch, gpuguard
from gpuguard._session import session

def mapped(name):
    numpy.save(path := {str(tmp_path)!r} + f"/{{name}}.npy", numpy.arange(10**5))
    array = numpy.load(path, mmap_mode="r+")
    return array, path, [array, array[::-3], array[-9:], torch.from_numpy(array), torch.from_numpy(array)[-90::9]]

gpuguard.install()
batches = torch.utils.data.DataLoader([0], collate_fn=lambda _: types.SimpleNamespace(gone=gone, label=1))
closed, _, gone = mapped("closed")
if sys.platform == "linux":
    _, path, cut = mapped("cut")
    os.truncate(path, 4096)
    gone += cut
for size in (0, 8):
    gone.append(torch.arange(10**6)[-500:])
    gone[-1].untyped_storage().resize_(size)
gone = dict(enumerate([*gone, [0, closed, *range(99)]]))
closed._mmap.close()
list(batches)
print([leaf[0] for leaf in session.guards["samples"].deliveries()[0].leaves])
"""
    assert python(program).stdout == "[('label',)]\n"
