import contextlib
import dataclasses
import io
import pickle
import random
import sys
import time
import tracemalloc
import weakref
from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
from bad_datasets import ShardedStream
from helpers import caught_warnings, needs, python
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import gpuguard


class Computed(Dataset):
    def __init__(self, size, sample, **attributes):
        self.size, self.sample = size, sample
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.sample(index)


def records(report):
    return [(each.sample, each.value, each.position, each.count) for each in report.bad]


FORMS = [list, np.array, torch.tensor, lambda row: np.array(row, np.float64), lambda row: list(map(np.int64, row))]
LABEL = st.integers(0, 6) | st.sampled_from([-100, -1, 255, 2**21, -(2**40)])


@settings(max_examples=120)
@given(
    st.lists(st.lists(LABEL, max_size=3), max_size=80) | st.lists(st.lists(LABEL, min_size=2, max_size=2), max_size=80),
    st.lists(st.sampled_from(FORMS), min_size=1, max_size=2),
    st.sampled_from([None, -100, 255, 2]),
)
def test_it_agrees_with_a_plain_loop(rows, forms, ignored):
    dataset = [("x", forms[index % len(forms)](row)) for index, row in enumerate(rows)]
    report = gpuguard.audit(dataset, 5, ignore_index=ignored)
    places = [[n for n, label in enumerate(row) if label not in (*range(5), ignored)] for row in rows]
    assert records(report) == [(i, rows[i][bad[0]], (bad[0],), len(bad)) for i, bad in enumerate(places) if bad]
    assert list(report.counts.items()) == sorted(Counter(label for row in rows for label in row).items())
    assert "conclusion" in str(report)


def test_scalars_and_masks_of_every_kind():
    for form in (int, float, np.uint8, np.float32, torch.tensor, np.array):
        report = gpuguard.audit([("x", form(38 if index == 70 else index % 2)) for index in range(99)], 2)
        assert (records(report), report.counts) == ([(70, 38, (), 1)], {0: 49, 1: 49, 38: 1})
    mask = np.zeros((4, 5), np.uint8)
    mask[2, 3:] = 156  # as a byte, this is -100
    palette = Image.fromarray(mask).convert("P")
    for label in (mask, mask.astype(">u2"), mask.tolist(), torch.tensor(mask), Image.fromarray(mask), palette):
        assert records(gpuguard.audit([("x", label)] * 40, 19))[-1] == (39, 156, (2, 3), 2)
    assert gpuguard.audit([("x", mask > 0), ("x", True)], 2).counts == {0: 18, 1: 3}


@dataclasses.dataclass(slots=True)
class Item:
    image: str
    target: int


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unlabelled_split_may_come_first(workers):
    report = gpuguard.audit([{"x": 0}] * 2000 + [{"label": 1}] * 100, 2, key="label", num_workers=workers)
    assert (len(report.bad), report.counts) == (2000, {1: 100})


def test_one_workers_shard_may_lack_labels():
    rows = [{"label": 1} if index % 2 else {"x": 0} for index in range(2400)]
    report = gpuguard.audit(ShardedStream(rows), 2, key="label", num_workers=2)
    assert (len(report.bad), report.counts) == (1200, {1: 1200})


def test_a_wrong_key_does_not_cost_a_whole_reading():
    read = []

    class Rows(list):
        def __getitem__(self, index):
            read.append(index)
            return {"label": 0}

    with pytest.raises(ValueError, match="no field 'lable'"):
        gpuguard.audit(Rows(range(100_000)), 2, key="lable")
    assert len(read) < 600


def test_keys():
    cases = [
        *[({"image": 7, name: 9}, None) for name in ("label", "labels", "target", "mask")],
        ((7, 9), None), ([torch.zeros(2), 9], None), ((9,), None), (9, None), ([9], None), (Item("x", 9), None),
        (namedtuple("Row", "label x y")(9, 7, 7), None), (("x", {"boxes": 7, "labels": [9]}), None),
        ({"y": 9, "label": 7}, "y"), ((9, 7, 7), 0), ((7, 7, 9), np.int64(-1)), (torch.tensor([7, 9]), 1),
        (("x", {"masks": 9, "labels": 7}), "masks"), ({"a": {"b": 9}}, lambda sample: sample["a"]["b"]),
    ]  # fmt: skip
    for sample, key in cases:
        assert gpuguard.audit([sample] * 3, 10, key=key).counts == {9: 3}, sample
    assert gpuguard.audit([None, (7, 1)] * 50, 3).counts == {1: 50}
    assert gpuguard.audit(ConcatDataset([[("x", 1)] * 99, [{"label": 2}] * 99]), 3).counts == {1: 99, 2: 99}


def test_bad_arguments_say_what_to_do():
    pairs, reads = [("x", 0)], []
    endless = Computed(10**6, lambda index: reads.append(index) or {"input_ids": [1], "y": 0})
    for dataset, arguments, kind, words in [
        (endless, {}, ValueError, r"obviously the label: a sample has 'input_ids' \(list\), 'y' \(int\). Pass"),
        ([{"labels": 0, "mask": 1}], {}, ValueError, "'labels' .*'mask'"),
        ([{"targets": 0, "mask": 1}], {}, ValueError, "'targets' .*'mask'"),
        ([(1, 2, 3)], {}, ValueError, r"0 \(int\), 1 \(int\), 2"),
        ([{"label": 0}], {"key": "lable"}, ValueError, "no field 'lable': a sample has 'label'"),
        (pairs, {"key": 2}, ValueError, "no field 2"),
        (pairs, {"key": 1.5}, TypeError, "a name, a position or a function"),
        (pairs, {"num_classes": 0}, ValueError, "at least 1"),
        (pairs, {"num_classes": 2.0}, TypeError, "num_classes must be an integer"),
        (pairs, {"num_workers": -1}, ValueError, "0 or more"),
        (DataLoader(pairs), {}, TypeError, "Pass loader.dataset"),
        ({"train": pairs}, {}, TypeError, "train"),
        ("masks/", {}, TypeError, "cannot read a str"),
    ]:
        with pytest.raises(kind, match=words):
            gpuguard.audit(dataset, **{"num_classes": 2, **arguments})
    assert len(reads) < 1000


@pytest.mark.parametrize("workers", [0, 2])
def test_broken_samples_are_listed_and_the_audit_goes_on(workers):
    odd = {3: 2.5, 40: "cat", 41: None, 42: torch.tensor([1, float("nan")]), 90: 7}

    def sample(index):
        if index == 0:
            raise OSError("truncated file")
        return {"x": 0} if index == 1 else {"label": odd.get(index, 1)}

    dataset = Computed(300, sample, files=[f"{index}.png" for index in range(300)])
    report = gpuguard.audit(dataset, 2, num_workers=workers)
    assert [each.sample for each in report.bad] == [0, 1, *odd] and "dataset.files[40] is 40.png" in str(report)
    for record, words in zip(report.bad, ["OSError: truncated", "'x'", "2.5", "a str", "None", "nan"], strict=False):
        assert words in record.error and words in str(report)
    assert report.counts == {1: 293, 7: 1}
    assert pickle.loads(pickle.dumps(report)) == report


def test_an_iterable_dataset():
    class Stream(IterableDataset):
        def __iter__(self):
            yield from (("x", 9 if index == 33 else 0) for index in range(50))
            raise OSError("connection lost")

    report = gpuguard.audit(Stream(), 2, num_workers=2)
    assert ([each.sample for each in report.bad], report.counts) == ([33, 50], {0: 49, 9: 1})
    assert "read no further" in report.bad[1].error
    assert str(gpuguard.audit(iter([0, 1, 1]), 2)).startswith("0 of 3 samples")


def test_a_dataset_that_refills_one_object():
    def rows():
        for index in range(200):
            row["label"] = 9 if index == 100 else 1
            yield row

    def sample(index):
        mask[:] = 9 if index == 100 else 1
        return "x", mask

    row, mask = {}, np.zeros(2, int)
    for dataset in (rows(), Computed(200, sample)):
        assert [each.sample for each in gpuguard.audit(dataset, 3).bad] == [100]


def test_an_unlabelled_split_that_comes_first():
    report = gpuguard.audit([{"x": 1}] * 90 + [{"x": 1, "label": 2}] * 10, 3)
    assert (len(report.bad), report.counts) == (90, {2: 10})


def test_long_lists_are_cut_in_print_only():
    report = gpuguard.audit(TensorDataset(torch.zeros(3000), torch.arange(3000)), 1000)
    assert (len(report.bad), len(report.counts)) == (2000, 3000)
    assert len(str(report).splitlines()) < 25
    assert "and 1,990 more, in .bad" in str(report) and "(976 more, in .counts)" in str(report)


def test_it_reads_once_keeps_nothing_and_draws_no_random_number():
    reads, alive = Counter(), weakref.WeakSet()

    def sample(index):
        reads[index] += 1
        alive.add(label := torch.zeros(2, dtype=torch.int64))
        assert len(alive) < 1100
        return random.random() + np.random.rand() + torch.rand(1), label

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    assert not gpuguard.audit(Computed(9000, sample), 1).bad
    assert (reads, states()) == (Counter(range(9000)), before)

    tracemalloc.start()
    gpuguard.audit(Computed(100_000, lambda index: ("x", index % 9)), 9)
    assert tracemalloc.get_traced_memory()[1] < 300_000


@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_bar_needs_a_terminal(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    gpuguard.audit([0] * 77, 1)
    assert ("/77" in stream.getvalue()) == terminal


@needs("pandas")
def test_a_column_of_pandas_is_read_by_position():
    import pandas

    table = pandas.DataFrame({"label": [0] * 7 + [9, 0]})
    assert records(gpuguard.audit(table.label[4:], 2)) == [(3, 9, (), 1)]
    assert list(gpuguard.skip_bad(table.label[::-1], 2, training=False)) == [0] * 8
    with pytest.raises(TypeError, match="Pass its column"):
        gpuguard.audit(table, 2, key="label")


@pytest.mark.parametrize("workers", [0, 1])
def test_source_is_a_fact_or_none(workers):
    files = [f"masks/{index}.png" for index in range(4)]
    masks = [torch.tensor([9 if index == 2 else 0]) for index in range(4)]
    for dataset, source in [
        (Computed(4, lambda index: {"path": files[index], "mask": masks[index]}), "masks/2.png"),
        (Computed(4, lambda index: {"meta": {"path": files[index]}, "mask": masks[index]}), "masks/2.png"),
        (Subset([{"path": path, "mask": mask} for path, mask in zip(files, masks, strict=True)], [2]), "masks/2.png"),
        (Computed(4, lambda index: {"mask": masks[3 - index]}, files=files), None),
    ]:
        assert [bad.source for bad in gpuguard.audit(dataset, 2, num_workers=workers).bad] == [source]


def test_a_dataset_whose_batches_come_ready_is_read_one_by_one():
    class Table(TensorDataset):
        def __getitems__(self, indices):
            return self[indices]

    table = Table(torch.zeros(40), torch.arange(40) // 39 * 9)
    assert [bad.sample for bad in gpuguard.audit(table, 3).bad] == [39]


class Lazy(Dataset):
    """Each process opens the file at its first read, which is the usual way to be safe with workers."""

    def __init__(self, path, mode="rb"):
        self.path, self.mode, self.file = path, mode, None
        path.write_bytes(bytes(range(200)))

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.file = self.file or self.path.open(self.mode, buffering=0)
        self.file.seek(index)
        time.sleep(0.001)
        return self.file.read(1)[0], 0


def rows_from_workers(dataset, workers=2):
    return [row for rows, _ in DataLoader(dataset, 10, num_workers=workers) for row in rows.tolist()]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_workers_that_are_forked_later_read_the_right_rows(tmp_path):
    by_hand, audited, evaluated = (Lazy(tmp_path / name) for name in "abc")
    by_hand[0]
    with contextlib.suppress(IndexError):  # They may even read past the end.
        assert rows_from_workers(by_hand) != list(range(100))
    with caught_warnings() as warnings:
        gpuguard.audit(audited, 1)
        evaluated = gpuguard.skip_bad(evaluated, 1, training=False)
    assert rows_from_workers(audited) == rows_from_workers(evaluated) == list(range(100)) and not warnings


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_worker_starts_a_lazily_opened_stream_at_its_beginning(tmp_path):
    class Lines(IterableDataset):
        file = None

        def __iter__(self):
            self.file = self.file or (tmp_path / "lines").open()
            return ((int(line), 0) for line in self.file)

    (tmp_path / "lines").write_text("1\n2\n3\n")
    gpuguard.audit(lines := Lines(), 1)
    assert rows_from_workers(lines, 1) == [1, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_handle_that_cannot_be_reopened_is_named_with_the_remedy(tmp_path):
    with caught_warnings() as warnings:
        gpuguard.audit(spoiled := Lazy(tmp_path / "a", "r+b"), 1)
        gpuguard.audit(spared := Lazy(tmp_path / "b", "r+b"), 1, num_workers=1)
    (warning,) = warnings
    assert str(spoiled.path) in warning and "num_workers=1" in warning
    assert rows_from_workers(spared) == list(range(100))


def test_importing_gpuguard_imports_nothing_heavy():
    python("import sys, gpuguard; gpuguard.audit; assert not {'torch', 'numpy', 'tqdm'} & set(sys.modules)")


@needs("torchvision", "datasets")
@pytest.mark.slow
def test_torchvision_and_hugging_face(tmp_path):
    import datasets
    import torchvision

    paths = [tmp_path / name / "0.png" for name in "abc"]
    for number, path in enumerate(paths):
        path.parent.mkdir()
        Image.new("L", (2, 2), number).save(path)
    report = gpuguard.audit(torchvision.datasets.ImageFolder(tmp_path), 2)
    assert [each.source for each in report.bad] == [str(paths[2])]

    table = datasets.Dataset.from_dict({"image": [str(paths[0])] * 3, "mask": list(map(str, paths))})
    table = table.cast_column("image", datasets.Image()).cast_column("mask", datasets.Image()).select([2, 0, 1])
    for formatted in (table, table.with_format("torch")):
        assert [(each.sample, each.source) for each in gpuguard.audit(formatted, 2).bad] == [(0, str(paths[2]))]
    tokens = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3, 4, 50], []] * 30})
    assert records(gpuguard.audit(tokens, 50, key="input_ids"))[-1] == (88, 50, (2,), 1)
