"""`skip_bad(training=True)` keeps bad samples out of the batch, and says which they were."""

import copy
import dataclasses
import errno
import itertools
import os
import pickle
import random
import signal
import traceback
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bad_datasets import NAN, Files, Stream, read_all, skipped
from helpers import flat, needs
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Subset,
    TensorDataset,
    random_split,
)

import gpuguard
from gpuguard._diagnose.files.files import class_names, find_file
from gpuguard._diagnose.files.wrappers import delivered_indices


def test_each_kind_of_bad_sample_is_replaced_from_its_batch_and_logged_once(caplog):
    raw = Files(900, {7: 38, 8: OSError("truncated"), 9: IndexError("no frames"), 500: None})
    with pytest.raises(OSError, match="truncated"):
        list(DataLoader(raw, 8))
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    for _epoch in range(2):
        batches = [indices.tolist() for indices, _ in DataLoader(dataset, 4)]
        assert [batches[1], batches[2], batches[125]] == [[4, 5, 6, 4], [10, 11, 10, 11], [501, 501, 502, 503]]
    alone = [index for index, _ in dataset]
    assert [place for place, index in enumerate(alone) if index != place] == [7, 8, 9, 500]
    assert not set(alone) & {7, 8, 9, 500}
    assert {(record.name, record.levelname) for record in caplog.records} == {("gpuguard", "WARNING")}
    assert caplog.messages == [
        f"gpuguard: skip_bad replaced dataset[{index}], dataset.paths[{index}] is data/{index}.png: {reason}"
        for index, reason in [
            (7, "label 38"),
            (8, "OSError: truncated"),
            (9, "IndexError: no frames"),
            (500, "TypeError: the label is None, not a whole number"),
        ]
    ]


@pytest.mark.parametrize("arguments", [{}, {"training": None}, {"training": "yes"}])
def test_it_must_be_told_what_the_data_is_for(arguments):
    with pytest.raises(TypeError, match=r"Pass training=True for training data.*Pass training=False for validation"):
        gpuguard.skip_bad(Files(5), 3, **arguments)


def test_no_sample_crosses_a_split_or_a_shard():
    def rows(loader):
        return {index for indices, _ in loader for index in indices.tolist()}

    bad = set(range(7, 2000, 250))
    dataset = gpuguard.skip_bad(Files(2000, dict.fromkeys(bad, 38)), 3, training=True)
    twice = gpuguard.skip_bad(Subset(dataset, range(2000)), training=True)
    for wrapped in (dataset, twice):
        for part in random_split(wrapped, [0.8, 0.2], torch.Generator().manual_seed(0)):
            assert rows(DataLoader(part, 50)) == set(part.indices) - bad
        shard = DistributedSampler(wrapped, num_replicas=4, rank=3)
        assert rows(DataLoader(wrapped, 10, sampler=shard)) == set(shard) - bad


@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_no_sample_crosses_a_subset_where_its_batch_has_no_good_one(batch_size):
    bad = set(range(8, 2000, 250)) | set(range(9, 2000, 250))
    dataset = gpuguard.skip_bad(Files(2000, dict.fromkeys(bad, 38)), 3, training=True)
    generator = torch.Generator().manual_seed(0)
    for part in [
        *random_split(dataset, [0.7, 0.3], generator),
        *random_split(ConcatDataset([[(-1, 0)] * 500, dataset]), [0.7, 0.3], generator),
        Subset(Subset(dataset, np.arange(1000)), torch.arange(300)),
        ConcatDataset([Subset(dataset, range(-1000, -700))]),
    ]:
        batches = DataLoader(part, batch_size, collate_fn=lambda batch: batch if batch_size else [batch])
        rows = [index for batch in batches for index, _ in batch]
        asked = [find_row_number(part, position) for position in range(len(part))]
        assert set(rows) == set(asked) - bad and rows.count(-1) == asked.count(-1)


def find_row_number(dataset, position):
    if isinstance(dataset, Subset):
        return find_row_number(dataset.dataset, int(dataset.indices[position]))
    if isinstance(dataset, ConcatDataset):
        for member in dataset.datasets:
            if position < len(member):
                return find_row_number(member, position)
            position -= len(member)
    return -1 if isinstance(dataset, list) else position % len(dataset)


class Boxes:
    def __init__(self, owner):
        self.corners, self.owner = torch.zeros(4), owner


@dataclasses.dataclass
class Record:
    label: int
    table_row: torch.Tensor
    parts: dict


def test_a_repeat_is_an_object_of_its_own():
    table, tokenizer = torch.zeros(1000, 2), object()
    parts = {"ids": [1, 2], "array": np.zeros(2), "image": Image.new("L", (2, 2)), "boxes": Boxes(tokenizer)}
    first, repeat = gpuguard.skip_bad([Record(0, table[0], parts), None], 3, training=True).__getitems__([0, 1])
    repeat.table_row += 1
    repeat.parts["ids"].append(3)
    repeat.parts["array"] += 1
    repeat.parts["image"].putpixel((0, 0), 1)
    repeat.parts.pop("boxes").corners.add_(1)
    assert first.parts is parts and parts["ids"] == [1, 2] and not parts["image"].getbbox()
    assert not table.any() and not parts["array"].any() and not parts["boxes"].corners.any()
    assert repeat.table_row.untyped_storage().nbytes() == 8


def test_a_failed_read_is_tried_once_more():
    class Flaky(Files):
        def __getitem__(self, index):
            if index in self.odd:
                if failure := self.odd.pop(index):
                    raise failure
                return None
            return super().__getitem__(index)

    assert read_all(gpuguard.skip_bad(Flaky(9, {3: TimeoutError(), 4: None}), 3, training=True)) == read_all(Files(9))
    assert not gpuguard.audit(Flaky(9, {3: TimeoutError(), 4: None}), 3).bad and not skipped()


def reworded(error):
    try:
        raise error
    except OSError:
        try:
            raise ValueError("cannot load the sample")
        except ValueError as outer:
            return outer


@pytest.mark.parametrize(
    "error",
    [
        NameError("x"),
        ImportError("x"),
        MemoryError(),
        KeyboardInterrupt(),
        OSError(errno.EMFILE, os.strerror(errno.EMFILE)),
        RuntimeError("unable to open shared memory object: Too many open files (24)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        reworded(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_fault_of_the_program_or_the_process_passes_through(error):
    raw = Files(20, {3: error})
    for job in (
        lambda: gpuguard.skip_bad(raw, 3, training=True)[3],
        lambda: gpuguard.skip_bad(raw, 3, training=False),
        lambda: list(gpuguard.skip_bad(map(raw.__getitem__, range(20)), 3, training=True)),
        lambda: gpuguard.audit(raw, 3),
    ):
        with pytest.raises(type(error)):
            job()
    assert not skipped()


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_signal_handlers_exception_passes_through(in_batches):
    class Signalled(Files):
        def __getitem__(self, index):
            if self.odd.pop(index, None):
                signal.raise_signal(signal.SIGTERM)
            return super().__getitem__(index)

        __getitems__ = (lambda self, indices: [self[index] for index in indices]) if in_batches else None

    def on_signal(number, frame):
        raise TimeoutError("preempted")

    signal.signal(signal.SIGTERM, on_signal)
    with pytest.raises(TimeoutError, match="preempted"):
        list(DataLoader(gpuguard.skip_bad(Signalled(20, {5: True}), 3, training=True), 4))
    with pytest.raises(TimeoutError, match="preempted"):
        gpuguard.audit(Signalled(20, {5: True}), 3)


def test_a_batch_that_is_sorted_and_padded_by_the_dataset():
    class Sorting(Files):
        def __getitems__(self, indices):
            indices.sort()
            return [(torch.full((indices[-1],), index), self[index][1]) for index in indices]

    raw = Sorting(400, {2: 38, 11: OSError()})
    batches = DataLoader(gpuguard.skip_bad(raw, 3, training=True), 8, sampler=range(15, -1, -1))
    assert [set(rows[:, 0].tolist()) for rows, _ in batches] == [{*range(8, 16)} - {11}, {*range(8)} - {2}]
    assert [finding.sample for finding in skipped()] == [11, 2]
    assert [bad.sample for bad in gpuguard.audit(raw, 3).bad] == [2, 11]


def test_fields_that_refer_to_each_other_are_visited_once():
    visits = []

    class Node(dict):
        def items(self):
            visits.append(self)
            return super().items()

    nodes = [Node(weight=1.0) for _ in range(100)]
    for node in nodes:
        node["neighbours"] = list(nodes)
    nodes[-1]["weight"] = NAN
    (found,) = gpuguard.audit([{"nodes": nodes}]).non_finite
    assert found.error == "NaN in sample['nodes'][99]['weight']" and len(visits) == 100


def test_nothing_private_is_shown(caplog):
    url = "https://user:SECRET@data.invalid/7.jpg?X-Amz-Signature=SECRET"
    raw = Files(400, {7: OSError(f"404 for url: {url}")})
    rows = [{"id": url, "path": url, "label": 38}, {"counts": {"the SECRET words": NAN}, "label": 0}, {"label": 0}]
    texts = []
    for dataset in (raw, rows, Stream(rows)):
        report = gpuguard.audit(dataset, 3)
        texts += [str(report), repr(report.bad), repr(report.non_finite)]
        for training in (True, False):
            list(gpuguard.skip_bad(dataset, 3, training=training))
    with pytest.raises(RuntimeError) as raised:
        gpuguard.skip_bad(Files(20, dict.fromkeys(range(20), raw.odd[7])), 3, training=True)[0]
    texts += [*traceback.format_exception(raised.value), *caplog.messages, repr(gpuguard.findings())]
    assert [text for text in texts if "SECRET" in text] == []
    assert "https://data.invalid/7.jpg" in caplog.messages[0] and len(skipped()) == 10


@pytest.mark.parametrize("workers", [0, 2])
def test_a_finding_in_a_refilled_batch_names_the_sample_that_was_delivered(workers):
    # skip_bad is given no class count, so it repeats the sample with the bad label in the unreadable one's place.
    raw = Files(0, {5_000_001: OSError(), 5_000_000: 38})
    raw.paths = range(2**23)
    dataset = gpuguard.skip_bad(raw, training=True)
    for outer, first in [(dataset, 5_000_000), (Subset(dataset, range(4_999_992, 5_000_008)), 8)]:
        loader = DataLoader(outer, 4, sampler=range(first - 8, first + 8), num_workers=workers)
        with gpuguard.guard(), pytest.raises(gpuguard.OutOfRangeError) as raised:
            for indices, labels in loader:
                F.cross_entropy(torch.zeros(4, 3) * indices[:, None], labels)
        assert raised.value.sample == first


def test_which_index_each_slot_held():
    raw = Files(40, {7: OSError(), 8: None})
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    nested = gpuguard.skip_bad(dataset, 39, key=0, training=True)
    for outer, offset, batch in [
        (dataset, 0, [6, 7, 8, 9]),
        (dataset, 0, [7, 8]),
        (nested, 0, [39, 7, 3]),
        (Subset(dataset, range(5, 20)), 5, [0, 2, 4]),
        (ConcatDataset([Files(0), dataset]), 0, [7, 9]),
        (ConcatDataset([[(0, 0)] * 3, dataset]), -3, [10, 12]),
    ]:
        ((held, _),) = DataLoader(outer, batch_sampler=[batch])
        assert delivered_indices(outer, batch) == (held - offset).tolist()
    assert [finding.sample for finding in skipped()] == [7, 8, 39]
    Subset(dataset, [7])[0]
    assert delivered_indices(Subset(dataset, [7]), [0]) == [None]
    raw.odd.clear()
    dataset.__getitems__([6, 7, 8, 9])
    assert delivered_indices(dataset, [6, 7, 8, 9]) == [6, 7, 8, 9]


LABEL = st.integers(0, 4) | st.sampled_from([-100, -99, -1, 5, 156, 254, 255, 256, 2**33])
FORMS = [list, np.array, torch.tensor, lambda row: torch.tensor(row).to(torch.uint8)]


@settings(max_examples=150)
@given(
    st.lists(st.lists(LABEL, max_size=3), max_size=10),
    st.sampled_from(FORMS),
    st.sampled_from([None, -100, -1, 0, 4, 255]),
)
def test_it_replaces_exactly_what_a_plain_loop_and_the_audit_call_bad(rows, form, ignored):
    raw = [(index, form(row)) for index, row in enumerate([*rows, [1]])]
    good = [index for index, row in raw if all(int(label) in (*range(5), ignored) for label in row)]
    assert gpuguard.audit(raw, 5, ignore_index=ignored).good == good
    given_out = [index for index, _ in read_all(gpuguard.skip_bad(raw, 5, ignore_index=ignored, training=True))]
    assert set(given_out) == set(good) and [given_out[index] for index in good] == good


def test_a_nan_or_an_infinity_anywhere_is_bad_unless_allowed():
    image = torch.zeros(3, 4)
    image[1, 2] = NAN
    holders = [
        image, image.half(), image.numpy(), image.tolist(), image.to_sparse(), image.to(torch.float8_e5m2),
        image.to(torch.complex64), image.clone().requires_grad_(), Image.fromarray(image.numpy()), NAN, np.float32(NAN),
        {"boxes": [image]}, [1] * 20 + [NAN],
    ]  # fmt: skip
    infinite = torch.tensor([1, -torch.inf])
    holders += [infinite, infinite.half(), infinite.numpy(), infinite.tolist() * 9, -infinite.double(), -torch.inf]
    huge = torch.full((9,), 3e38)  # Its sum overflows.
    for holder in holders:
        raw = [{"id": 0, "x": holder}, {"id": 1, "x": huge, "y": huge.numpy(), "z": [1e308] * 9}]
        assert [sample["id"] for sample in read_all(gpuguard.skip_bad(raw, training=True))] == [1, 1], holder
        assert [sample["id"] for sample in read_all(gpuguard.skip_bad(raw, allow_nan=True, training=True))] == [0, 1]
        report = gpuguard.audit(raw)
        assert ([nan.sample for nan in report.non_finite], report.bad, report.good) == ([0], [], [0, 1])
    report = gpuguard.audit([(image, 1)], 2)
    assert "not finite dataset[0]: NaN in sample[0] at [1, 2]" in flat(report)
    assert pickle.loads(pickle.dumps(report)) == report


def test_an_image_that_is_opened_but_truncated_is_bad(tmp_path):
    paths = [tmp_path / "0.jpg", tmp_path / "1.jpg"]
    for path in paths:
        Image.effect_noise((64, 64), 50).save(path)
    paths[0].write_bytes(paths[0].read_bytes()[:900])
    with Image.open(paths[0]) as truncated, Image.open(paths[1]) as whole:
        assert gpuguard.skip_bad([(truncated, 0), (whole, 1), None], training=True)[0] == (whole, 1)


def test_a_good_sample_is_the_same_object_and_is_read_once():
    reads = []

    class Batched(Files):
        def __getitems__(self, indices):
            reads.append(indices)
            return [self[index] for index in indices]

    dataset = gpuguard.skip_bad(Subset(Batched(100, {50: OSError()}), range(100)), 3, training=True)
    assert dataset.__getitems__([1, 2]) == [(1, 1), (2, 2)] and reads == [[1, 2]]
    assert [index for index, _ in dataset.__getitems__([49, 50, 51])][::2] == [49, 51]

    sample = (torch.zeros(3), torch.zeros(2, dtype=torch.int64))
    assert gpuguard.skip_bad([sample], 3, training=True)[0] is sample
    for tensor in sample:
        tensor.resize_(99)  # This fails once `.numpy()` has been called.


def test_no_random_number_is_drawn():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    read_all(gpuguard.skip_bad(Files(50, {3: 38}), 3, training=True))
    list(gpuguard.skip_bad(Stream([0, 38, 1, 38]), 3, training=True))
    assert states() == before


def test_it_stands_for_its_dataset():
    raw = Files(20, {7: 38})
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    assert (len(dataset), dataset.classes, class_names(dataset)) == (20, raw.classes, tuple(raw.classes))
    assert dataset[-1] == dataset[np.int64(19)] == dataset[torch.tensor(19)] == raw[19]
    for index in (20, -21):
        with pytest.raises(IndexError):
            dataset[index]
    with pytest.raises(TypeError, match="one integer"):
        dataset[:3]
    assert not hasattr(dataset, "no_such_attribute")

    dataset.transform = "crop"
    copy.copy(dataset).transform = "flip"
    assert raw.transform == "crop"
    assert pickle.loads(pickle.dumps(dataset.collate))([1]) == [1]
    for derived in (pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset), dataset + dataset, dataset.split()[1]):
        assert {label for _, label in read_all(derived)} == {0, 1, 2}


def test_a_wrong_argument_raises_at_once():
    pairs = [("x", 0)]
    for dataset, arguments, kind, words in [
        (pairs, {"num_classes": 0}, ValueError, "at least 1"),
        (pairs, {"num_classes": "3"}, TypeError, "num_classes must be an integer"),
        (pairs, {"num_workers": 2}, ValueError, "only to a map-style dataset with training=False"),
        (pairs, {"limit": 5}, ValueError, "0.01 for 1%"),
        (pairs, {"limit": NAN}, ValueError, "from 0 to 1"),
        (pairs, {"limit": None}, TypeError, "a share of the samples"),
        (pairs, {"allow_nan": "no"}, TypeError, "True or False"),
        (pairs, {"key": 1}, ValueError, "Pass num_classes too"),
        (pairs, {"ignore_index": 255}, ValueError, "Pass num_classes too"),
        (DataLoader(pairs), {}, TypeError, "Pass loader.dataset"),
        ({"train": pairs}, {}, TypeError, "train"),
        ("masks/", {}, TypeError, "cannot read a str"),
    ]:
        with pytest.raises(kind, match=words):
            gpuguard.skip_bad(dataset, training=True, **arguments)


def test_a_wrong_key_raises_at_the_first_read_and_logs_nothing(caplog):
    for dataset in (Files(500), Files(2), [(0, 1)], Stream([(0, 1)] * 500)):
        with pytest.raises(ValueError, match=r"^There is no field 'mask'.* Pass the label's name"):
            next(iter(gpuguard.skip_bad(dataset, 3, key="mask", training=True)))
    assert not caplog.messages


def test_memory_does_not_grow_with_good_samples():
    dataset = gpuguard.skip_bad(TensorDataset(torch.zeros(6000), torch.arange(6000) % 3), 3, training=True)
    for index in range(3000):  # Python's own free lists fill up first.
        dataset[index]
    tracemalloc.start()
    for index in range(3000, 6000):
        dataset[index]
    assert tracemalloc.get_traced_memory()[1] < 20_000


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_give_the_same_batches_and_share_what_they_replaced(start):
    if start not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"needs {start}")
    raw = [{"file": f"{index}.png", "label": 38 if index == 7 else index % 3} for index in range(40)]
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    files = [batch["file"] for batch in DataLoader(dataset, 8, num_workers=1, multiprocessing_context=start)]
    outer = ConcatDataset([dataset])
    assert find_file(outer, 7) is None and find_file(outer, 8).path == "8.png"
    assert files == [batch["file"] for batch in DataLoader(gpuguard.skip_bad(raw, 3, training=True), 8)]


@needs("datasets")
@pytest.mark.slow
def test_what_is_derived_from_a_hugging_face_dataset_stays_protected(caplog):
    import datasets

    labels = [38 if row == 7 else row % 3 for row in range(40)]
    raw = datasets.Dataset.from_dict({"id": [f"r{row}" for row in range(40)], "label": labels})
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    assert isinstance(dataset, datasets.Dataset) and dataset.column_names == ["id", "label"]
    stream = dataset.to_iterable_dataset()
    for derived in [
        dataset,
        dataset.map(lambda row: {"x": 1}),
        gpuguard.skip_bad(gpuguard.skip_bad(raw, training=True), 3, training=True).remove_columns("id"),
        gpuguard.skip_bad(dataset, training=True).remove_columns("id"),
        dataset.filter(lambda row: row["id"] != "r0"),
        dataset.select(range(3, 20)).shuffle(seed=0),
        dataset.remove_columns("id").with_format("torch"),
        dataset.with_transform(lambda rows: {"label": rows["label"]}),
        dataset.train_test_split(0.5, shuffle=False)["train"],
        pickle.loads(pickle.dumps(dataset)),
        stream,
        stream.map(lambda row: {"x": 1}).shuffle(seed=0).take(40),
    ]:
        assert set(torch.cat([batch["label"] for batch in DataLoader(derived, 8)]).tolist()) == {0, 1, 2}
    assert caplog.messages[0] == "gpuguard: skip_bad replaced dataset[7], id r7: label 38"

    with pytest.raises(ValueError, match="No one field is obviously the label"):
        dataset.remove_columns("label")[0]
    for join, part in itertools.product(
        [datasets.concatenate_datasets, datasets.interleave_datasets], [dataset, stream]
    ):
        with pytest.raises(AttributeError, match="call skip_bad on the result"):
            join([part, part])
    with pytest.raises(AttributeError, match="cost its whole batch"):
        stream.batch(8)
    with pytest.raises(ValueError, match="no field 'labels'"):
        gpuguard.skip_bad(raw, 3, key="labels", training=True)[0]
