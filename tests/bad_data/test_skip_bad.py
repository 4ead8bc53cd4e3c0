"""`skip_bad` keeps bad samples out of the batch, says which they were, and raises when they are too many."""

import copy
import itertools
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import flat, needs
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import gpuguard
from gpuguard._diagnose.files.files import class_names, find_file

NAN = float("nan")


class Files(Dataset):
    """A sample is (its index, its label). `odd` gives some samples another label, or an exception to raise."""

    def __init__(self, size, odd=()):
        self.paths = [f"data/{index}.png" for index in range(size)]
        self.odd = dict(odd)
        self.classes = ["cat", "dog", "bird"]
        self.transform = None

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        label = self.odd.get(index, index % 3)
        if isinstance(label, BaseException):
            raise label
        return index, label

    def split(self):
        return Subset(self, range(5)), Subset(self, range(5, len(self)))

    def collate(self, samples):
        return samples


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from self.samples


def read_all(dataset):
    return [dataset[index] for index in range(len(dataset))]


def test_each_kind_of_bad_sample_is_replaced_and_logged_once(caplog):
    raw = Files(900, {7: 38, 8: OSError("truncated"), 9: IndexError("no frames"), 500: None})
    with pytest.raises(OSError, match="truncated"):
        list(DataLoader(raw, 8))
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    epochs = [read_all(dataset), dataset.__getitems__(list(range(900))), list(dataset)]
    assert epochs[0] == epochs[1] == epochs[2]
    assert [place for place, (index, _) in enumerate(epochs[0]) if index != place] == [7, 8, 9, 500]
    assert not {index for index, _ in epochs[0]} & {7, 8, 9, 500}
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


def test_a_nan_anywhere_is_bad_unless_allowed():
    image = torch.zeros(3, 4)
    image[1, 2] = NAN
    holders = [
        image, image.half(), image.numpy(), image.tolist(), image.to_sparse(), image.to(torch.float8_e5m2),
        image.to(torch.complex64), image.clone().requires_grad_(), Image.fromarray(image.numpy()), NAN, np.float32(NAN),
        {"boxes": [image]}, [1] * 20 + [NAN],
    ]  # fmt: skip
    infinite = torch.tensor([-torch.inf, torch.inf])
    for holder in holders:
        raw = [{"id": 0, "x": holder}, {"id": 1, "x": infinite, "y": infinite.numpy(), "z": infinite.tolist() * 9}]
        assert [sample["id"] for sample in read_all(gpuguard.skip_bad(raw, training=True))] == [1, 1], holder
        assert [sample["id"] for sample in read_all(gpuguard.skip_bad(raw, allow_nan=True, training=True))] == [0, 1]
        report = gpuguard.audit(raw)
        assert ([nan.sample for nan in report.non_finite], report.bad, report.good) == ([0], [], [0, 1])
    report = gpuguard.audit([(image, 1)], 2)
    assert "with NaN dataset[0]: NaN in sample[0] at [1, 2]" in flat(report)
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


@pytest.mark.parametrize("error", [NameError("x"), ImportError("x"), MemoryError(), KeyboardInterrupt()])
def test_a_fault_of_the_program_passes_through(error):
    raw = Files(20, {3: error})
    with pytest.raises(type(error)):
        gpuguard.skip_bad(raw, 3, training=True)[3]
    with pytest.raises(type(error)):
        gpuguard.audit(raw, 3)


def test_a_wrong_argument_raises_at_once():
    pairs = [("x", 0)]
    for dataset, arguments, kind, words in [
        (pairs, {"num_classes": 0}, ValueError, "at least 1"),
        (pairs, {"num_classes": "3"}, TypeError, "num_classes must be an integer"),
        (pairs, {"limit": 5}, ValueError, "0.01 for 1%"),
        (pairs, {"limit": NAN}, ValueError, "from 0 to 1"),
        (pairs, {"limit": None}, TypeError, "a share of the samples"),
        (pairs, {"allow_nan": "no"}, TypeError, "True or False"),
        (pairs, {"key": 1}, ValueError, "Pass num_classes too"),
        (pairs, {"ignore_index": 255}, ValueError, "Pass num_classes too"),
        ([{"label": 0}], {"num_classes": 2, "key": "lable"}, ValueError, "no field 'lable': a sample has 'label'"),
        (DataLoader(pairs), {}, TypeError, "Pass loader.dataset"),
        ({"train": pairs}, {}, TypeError, "train"),
        ("masks/", {}, TypeError, "cannot read a str"),
    ]:
        with pytest.raises(kind, match=words):
            gpuguard.skip_bad(dataset, training=True, **arguments)


def test_a_wrong_key_raises_at_the_first_read_and_logs_nothing(caplog):
    for dataset in (Files(500), Files(2), Stream([(0, 1)] * 500)):
        with pytest.raises(ValueError, match=r"^There is no field 'mask'.* Pass the label's name"):
            next(iter(gpuguard.skip_bad(dataset, 3, key="mask", training=True)))
    assert not caplog.messages


def masks(labels):
    return [(0, torch.tensor([[index % 3, label]])) for index, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("samples", "num_classes", "words"),
    [
        ([(0, index % 10) for index in range(999)], 7, "num_classes=10"),
        ([(0, index % 10 + 1) for index in range(999)], 10, "start at 1"),
        (masks([255, 1] * 500), 3, "ignore_index=255"),
        (
            [(0, torch.tensor([0, 1, 2, 3 * (index % 40 == 0)] * 9)) for index in range(999)],
            3,
            "Either they are corrupt",
        ),
        (masks([255] * 999), 3, "ignore_index=255"),
        ([(NAN if index % 9 == 0 else 0.0, 0) for index in range(999)], 3, "allow_nan=True"),
        ([None if index % 9 == 0 else (0, 0) for index in range(999)], 3, "raise `limit`"),
        ([None] * 999, 3, "No sample could be read"),
    ],
    ids=["class count", "from 1", "void", "stray region", "void everywhere", "NaN", "unreadable", "nothing readable"],
)
def test_past_the_limit_it_raises_with_the_cause(samples, num_classes, words):
    for dataset in (samples, Stream(samples)):
        with pytest.raises(RuntimeError, match=r"found 11 bad samples .* limit=0\.01") as raised:
            list(gpuguard.skip_bad(dataset, num_classes, training=True))
        assert words in flat(raised.value).partition("conclusion")[2]


def test_the_limit_counts_distinct_samples():
    ten = gpuguard.skip_bad(Files(30, dict.fromkeys(range(10), 38)), 3, limit=0, training=True)
    one_percent = gpuguard.skip_bad(Files(2000, dict.fromkeys(range(99, 2000, 100), 38)), 3, training=True)
    stream = gpuguard.skip_bad(Stream([38, 0] * 10), 3, training=True)
    for dataset, _epoch in itertools.product((ten, one_percent, stream), range(5)):
        assert len(list(dataset)) in (20, 30, 2000)
    assert len({ten[0] for _ in range(300)}) == 1

    # Many clean epochs do not hide the files that break later.
    one_percent.odd.update(dict.fromkeys(range(0, 2000, 50), 38))
    with pytest.raises(RuntimeError, match="21 bad samples among the 2,000"):
        list(one_percent)
    assert len(list(gpuguard.skip_bad(Files(2000, one_percent.odd), 3, limit=0.05, training=True))) == 2000


def test_faults_that_pass_do_not_add_up():
    raw = Files(500)
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    for epoch in range(20):
        raw.odd = {epoch * 2: TimeoutError(), epoch * 2 + 1: TimeoutError()}
        assert len(list(dataset)) == 500


@pytest.mark.parametrize("limit", [0.01, 1])
def test_a_disk_that_goes_raises_however_many_samples_were_good(limit):
    raw = Files(20_000)
    dataset = gpuguard.skip_bad(raw, 3, limit=limit, training=True)
    read_all(dataset)
    raw.odd = dict.fromkeys(range(20_000), OSError("Stale file handle"))
    with pytest.raises(RuntimeError, match=r"(?s)100 bad samples in a row.*Stale file handle.*disk") as raised:
        dataset[0]
    assert isinstance(raised.value.__cause__, OSError)

    endless = itertools.chain([{"id": 0, "label": 0}] * 20_000, itertools.repeat({"id": 0, "label": None}))
    with pytest.raises(RuntimeError, match=r"(?s)100 bad samples in a row.*disk"):
        list(gpuguard.skip_bad(endless, 3, limit=limit, training=True))


def test_an_outer_skip_bad_does_not_swallow_an_inner_ones_error():
    inner = gpuguard.skip_bad([(0, index % 10) for index in range(999)], 7, training=True)
    with pytest.raises(RuntimeError, match="num_classes=10"):
        list(gpuguard.skip_bad(inner, limit=1, training=True))


def test_a_stream_keeps_its_length(caplog):
    def records():
        labels = [38, 0, 38, 38, 1, 2, 38]
        return [{"id": f"r{row}", "file": f"{row}.wav", "label": label} for row, label in enumerate(labels)]

    raw = Stream(records())
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    assert isinstance(dataset, IterableDataset) and not hasattr(dataset, "__len__")
    # A collate function may take its samples apart, so each replacement must be a copy.
    assert [record.pop("label") for record in dataset] == [0, 0, 1, 1, 1, 2, 0]
    raw.samples = records()[::-1]
    assert len(list(dataset)) == 7
    assert len(caplog.messages) == 4
    assert caplog.messages[1] == "gpuguard: skip_bad replaced sample 2 of the stream, id r2, 2.wav: label 38"
    with pytest.raises(RuntimeError, match="no good one"):
        list(gpuguard.skip_bad(Stream([38]), 3, training=True))


def test_an_exception_is_a_bad_sample_only_if_the_stream_goes_on():
    assert list(gpuguard.skip_bad(map(int, ["1", "x", "2"]), 3, training=True)) == [1, 2, 2]
    generator = Stream(map(int, ["1", "x", "2"]))
    around_a_generator = map(abs, Stream(map(int, ["1", "x", "2"])))
    for stream in (generator, around_a_generator):
        with pytest.raises(ValueError, match="invalid literal"):
            list(gpuguard.skip_bad(stream, 3, training=True))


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


def test_a_finding_in_a_replacement_is_not_put_down_to_the_replaced_file():
    raw = Files(40, {7: OSError()})
    replacement, _ = gpuguard.skip_bad(raw, training=True)[7]
    raw.odd[replacement] = 38
    for indices, expected in [(range(8), (None, None)), (range(8, 40), (replacement, f"data/{replacement}.png"))]:
        with gpuguard.guard(), pytest.raises(gpuguard.OutOfRangeError) as raised:
            for _, labels in DataLoader(gpuguard.skip_bad(raw, training=True), 8, sampler=indices, num_workers=1):
                F.cross_entropy(torch.zeros(8, 3), labels)
        assert (raised.value.sample, raised.value.source) == expected


@needs("datasets")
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
    with pytest.raises(ValueError, match="no field 'labels'"):
        gpuguard.skip_bad(raw, 3, key="labels", training=True)
