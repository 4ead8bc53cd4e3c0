"""The tracer alone, given findings that are made here."""

import atexit
import copy
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import socket
import tempfile
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from helpers import caught_warnings
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    get_worker_info,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gpuguard._data import child, search
from gpuguard._data.recording import recorder as guard
from gpuguard._guard import PACKAGE
from gpuguard._report import kinds as roles
from gpuguard._report.out_of_range import Finding, Site, Survey
from gpuguard._settings import Settings

pytestmark = pytest.mark.skipif(not child.AVAILABLE, reason="needs Linux")


class Tracer(guard.SamplesGuard):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.start(Settings())

    def __call__(self, values, classes=10, *, late=False, role=roles.TARGET):
        """The sample behind the first bad value."""
        position = tuple(is_bad(values, classes).nonzero()[0].tolist())
        value = values[position].item()
        finding = Finding(
            site=Site("loss"), role=role, value=value, position=position, shape=tuple(values.shape), low=0,
            high=classes - 1, ignored=-100, tensors="", survey=None if late else Survey(1, (value, value), None),
        )  # fmt: skip
        return self.trace(finding, None if late else values)

    def indices(self, labels, classes=10, **options):
        """What is named for each bad tensor, as it comes."""
        return [getattr(self(y, classes, **options), "index", None) for y in labels if is_bad(y, classes).any()]


def is_bad(values, classes=10):
    return ~((values >= 0) & (values <= classes - 1)) & (values != -100)


class Computed(Dataset):
    def __init__(self, size, sample):
        self.files, self.sample = [f"masks/{index}.png" for index in range(size)], sample

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.sample(index)


def labelled(size, bad, seed=0):
    labels = torch.randint(10, (size,), generator=torch.Generator().manual_seed(seed))
    labels[list(bad)] = torch.tensor(list(bad.values()), dtype=torch.int64)
    return TensorDataset(torch.arange(size), labels)


def labels_of(loader):
    return (batch[1] for batch in loader)


def ahead(items, count):
    """As a trainer fetches a whole accumulation."""
    items = iter(items)
    while group := list(itertools.islice(items, count)):
        yield from group


@settings(max_examples=20)
@given(
    st.dictionaries(st.integers(0, 59), st.sampled_from([38, 10, -1]), min_size=1, max_size=4),
    st.sampled_from([1, 2, 7, 16]),
    st.sampled_from([1, 2, 64]),
    st.booleans(),
)
def test_whatever_is_named_is_the_culprit(bad, batch_size, fetched, late):
    trace = Tracer()
    loader = DataLoader(labelled(60, bad), batch_size, shuffle=True)
    for ids, labels in ahead(loader, fetched):
        if is_bad(labels).any():
            culprit, sample = int(ids[is_bad(labels)][0]), trace(labels, late=late)
            assert sample is None or (sample.index in (culprit, None) and f"dataset[{culprit}]" in sample.text)
            if (batch_size >= 7 and not late) or len(bad) == 1:
                assert sample.index == culprit
    trace.stop()


def test_samplers_and_workers():
    trace, dataset = Tracer(), labelled(90, {37: 38})
    batches = BatchSampler(RandomSampler(dataset), 8, False)
    for options in [
        {"batch_size": 8, "shuffle": True, "num_workers": 2},
        {"batch_size": 8, "shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"batch_size": 8, "sampler": DistributedSampler(dataset, 2, 1, shuffle=False)},
        {"batch_size": 8, "sampler": torch.randperm(90)},
        {"batch_sampler": batches},
        {"batch_sampler": np.arange(90).reshape(9, 10)},
        {"batch_size": None, "sampler": batches},
        {"batch_size": None},
    ]:
        loader = DataLoader(dataset, **options)
        assert [trace.indices(labels_of(loader)) for _ in range(2)] == [[37], [37]], options


def test_what_workers_have_only_prefetched_is_no_suspect():
    trace = Tracer()
    assert trace.indices(labels_of(DataLoader(labelled(9, {3: 38, 4: 38, 5: 38}), num_workers=2))) == [3, 4, 5]


def test_the_file_is_followed_through_subsets():
    trace = Tracer()
    dataset = Subset(ConcatDataset([labelled(5, {}), Computed(9, lambda i: (0, 38 if i == 6 else 1))]), [13, 11, 7])
    assert trace(next(labels_of(DataLoader(dataset, 3)))) == ("dataset[1], masks/6.png", 1, "masks/6.png")


def test_a_list_is_traced_after_its_iterator_has_ended():
    trace, loader = Tracer(), DataLoader([(0, 38 if index == 5 else index % 9) for index in range(256)], 4)
    assert trace.indices(list(labels_of(loader))) == [5]


def texts(bad):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 50, (12 + index % 7,), generator=generator) for index in range(40)]
    for index in bad:
        rows[index][5] = 77
    return rows


def masked(rows):
    ids = pad_sequence(rows, True)
    return ids.where((torch.rand(ids.shape) > 0.15) | (ids == 77), 49)


@pytest.mark.parametrize("late", [False, True])
def test_padded_shifted_and_flattened_tokens(late):
    trace = Tracer()
    placeless = [pad_sequence, torch.cat]  # a position in these says nothing of the sample
    for collate in [
        lambda rows: pad_sequence(rows, True, -100)[:, 1:].reshape(-1),
        lambda rows: pad_sequence(rows, True)[:, :-1],
        lambda rows: pad_sequence([row[:14] for row in rows], True),
        masked,
        *placeless,
    ]:
        dataset = [
            {"meta": {"number": index + 60}, "text": {"ids": row.tolist()}} for index, row in enumerate(texts([22]))
        ]
        loader = DataLoader(
            dataset, 4, collate_fn=lambda batch, f=collate: f([torch.tensor(s["text"]["ids"]) for s in batch])
        )
        (sample,) = [trace(ids, 50, late=late) for ids in ahead(loader, 64) if is_bad(ids, 50).any()]
        assert "dataset[22]" in sample.text and sample.index == (None if late and collate in placeless else 22)


def test_the_same_token_in_several_samples():
    trace = Tracer()
    loader = DataLoader(
        texts([5, 6, 22, 31]), 4, collate_fn=lambda rows: pad_sequence(rows, True, -100)[:, 1:].flatten()
    )
    assert trace.indices(ahead(loader, 64), 50) == [5, 22, 31]


def test_a_collate_function_that_tokenizes_is_followed_and_one_that_pads_is_not():
    trace, words = Tracer(), [{"text": "bc" * (1 + index % 3) + "z" * (index == 22)} for index in range(40)]

    def collate(batch, padding=0):
        return {"ids": pad_sequence([torch.tensor([ord(c) - 97 for c in s["text"]]) for s in batch], True, padding)}

    batches = [batch["ids"] for batch in DataLoader(words, 4, collate_fn=collate)]
    assert trace(batches[5]) is None  # a list that only its loader led to
    loader = DataLoader(words, 4, collate_fn=collate)
    assert trace([batch["ids"] for batch in loader][5])[:2] == ("dataset[22], after collate_fn", 22)
    loader = DataLoader(words, 4, collate_fn=lambda batch: collate(batch, -1))
    assert trace(next(iter(loader))["ids"]) is None


@pytest.mark.parametrize("late", [False, True])
def test_a_value_made_after_loading_names_no_sample(late):
    def sample(index):
        image, features = torch.zeros(3, 4, 4, dtype=torch.uint8), torch.arange(10)
        image[0, 0, 0] = features[0] = 11 * (index == 11)
        return {"id": index, "image": image, "features": features, "height": 11, "label": index % 7}

    trace, dataset = Tracer(), Computed(12, sample)
    *_, batch = DataLoader(dataset, 4)
    batch["label"][3] = 11
    assert trace(batch["label"], late=late) is None
    assert trace(batch["label"] + 20, late=late) is None
    image, mask = next(iter(loader := DataLoader([(torch.arange(256).reshape(16, 16), torch.zeros(16, 16))])))
    assert loader and trace(mask.long().masked_fill(image < 9, 255), late=late) is None


def test_another_loaders_sample_is_not_blamed():
    trace = Tracer()
    first, second = (iter(DataLoader(labelled(32, {index: 38}, index), 16)) for index in (3, 9))
    one, two = next(first)[1], next(second)[1]
    assert trace.indices([one, two, torch.cat([two, labelled(4, {}).tensors[1]]), one.flip(0)]) == [3, 9, 9, 3]
    assert trace(one, late=True) == ("one of dataset[9], dataset[3]", None, None)
    clean = next(first)[1]
    clean[9] = 38
    assert trace(clean) is None


def test_a_sample_that_was_reported_before_is_not_blamed_again():
    trace = Tracer()
    for index, labels in enumerate(labels_of(DataLoader(labelled(9, {2: 38, 4: 38})))):
        if index in (2, 4):
            assert trace.indices([labels, labels]) == [index, index]  # two losses
        if index == 6:
            assert trace(labels * 0 + 38) is None


def test_twins_are_listed_and_a_crowd_is_not():
    trace = Tracer()
    loader = DataLoader(Computed(30, lambda index: (0, {3: 38, 8: 38}.get(index, 12 if index > 22 else 1))))
    batches = list(labels_of(loader))
    assert trace(batches[3]) == ("one of dataset[8] (masks/8.png), dataset[3] (masks/3.png)", None, None)
    assert trace(batches[-1]) is None


def test_a_late_finding_in_another_place_is_only_a_perhaps():
    trace, dataset = Tracer(), labelled(8, {1: 38})
    sample = trace(next(labels_of(DataLoader(dataset, 8))).flip(0), late=True)
    assert sample.index is None and sample.text.startswith("perhaps dataset[1],")


def test_fields_of_any_kind_are_passed_over():
    odd = [torch.eye(1).to_sparse(), torch.ones(1, dtype=torch.bfloat16), 1j, 2**70, np.array(["a"]), b"", [], object()]
    trace, dataset = Tracer(), Computed(8, lambda index: {"odd": (*odd,), "boxes": [{"class": 38 * (index == 5)}]})
    loader = DataLoader(dataset, 4, collate_fn=lambda batch: torch.tensor([s["boxes"][0]["class"] for s in batch]))
    assert trace.indices(loader) == [5]


def test_random_crops_are_traced_and_random_faults_are_not():
    def cropped(index):
        mask = torch.randint(10, (24, 24), generator=torch.Generator().manual_seed(index))
        mask[10:14, 10:14] = 38 if index == 21 else 0
        top, left = random.randrange(8), np.random.randint(8)
        return torch.randint(256, (16, 16)), mask[top : top + 16, left : left + 16]

    trace = Tracer()
    assert trace.indices(labels_of(DataLoader(Computed(40, cropped), 4, shuffle=True))) == [21]
    noisy = Computed(120, lambda index: (0, 38 if torch.rand(()) < 0.05 else 1))
    assert set(trace.indices(labels_of(DataLoader(noisy, 2)))) == {None}


def test_floats_and_roles():
    trace, masks = Tracer(), torch.rand(20, 4, 4, dtype=torch.float64)
    masks[7, 1, 1], masks[13, 0, 0] = 255, torch.nan
    dataset = TensorDataset(torch.zeros(20), masks)
    assert trace.indices((y.float() for y in labels_of(DataLoader(dataset, 4))), 2, role=roles.SOFT_TARGET) == [7, 13]
    assert trace.indices(labels_of(DataLoader(dataset, 4)), 2, role=roles.WEIGHT) == [None, None]


def test_a_dataset_that_needs_its_worker_init_fn():
    def start(_):
        get_worker_info().dataset.sample = labelled(20, {13: 38}).__getitem__

    trace = Tracer()
    assert trace.indices(labels_of(DataLoader(Computed(20, None), 4, num_workers=1, worker_init_fn=start))) == [13]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterable_dataset_gives_the_batchs_number(workers):
    class Stream(IterableDataset):
        def __iter__(self):
            return ((0, 38 if index == 13 else 1) for index in range(40))

    trace = Tracer()
    (sample,) = [trace(y) for y in labels_of(DataLoader(Stream(), 4, num_workers=workers)) if is_bad(y).any()]
    assert sample.text.startswith("batch 3 of an iterable dataset") and sample.index is None


def test_a_correct_program_is_unchanged():
    def epoch():
        torch.manual_seed(1)
        loader = DataLoader(labelled(50, {}), 4, shuffle=True)
        order = [ids.tolist() for ids, _ in loader]
        with pytest.raises(NotImplementedError):
            pickle.dumps(iterator := iter(loader))
        attributes = list(vars(copy.deepcopy(pickle.loads(pickle.dumps(loader))))), list(vars(iterator))
        return order, attributes, torch.get_rng_state().tolist()

    stock, before = (_BaseDataLoaderIter._next_index, DataLoader._get_iterator), epoch()
    trace = Tracer()
    trace.start(Settings())
    assert epoch() == before

    gc.disable()
    loader = DataLoader(labelled(50, {1: 38}), 4)
    labels = next(iterator := iter(loader))[1]
    assert trace(labels).index == 1
    watched = [weakref.ref(each) for each in (labels, iterator, loader, loader.dataset)]
    del labels, iterator, loader
    assert [each() for each in watched] == [None] * 4
    trace.stop()
    assert (_BaseDataLoaderIter._next_index, DataLoader._get_iterator) == stock


def test_an_iterator_that_outlives_a_stop_is_traced_again():
    trace, iterator = Tracer(), labels_of(DataLoader(labelled(32, {21: 38}), 4))
    next(iterator)
    trace.stop()
    next(iterator)
    trace.start(Settings())
    assert trace.indices(iterator) == [21]


def test_torch_compile_sees_none_of_it():
    trace = Tracer()
    torch.compile(lambda loader: [y + 1 for _, y in loader], backend="eager")(DataLoader(labelled(8, {}), 4))
    files = {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert trace._ended and __file__ in files and not [name for name in files if name.startswith(PACKAGE)]


def test_what_is_remembered_is_bounded():
    trace = Tracer()
    for batch_size in (1, 1, 1, 1, 1, 2**15):
        for _ in DataLoader(range(200 * batch_size if batch_size == 1 else 2**18), batch_size, collate_fn=len):
            pass
    assert [len(each.entries) for each in (*trace._open.values(), *trace._ended)] == [160, 160, 160, 4]


def test_the_search_leaves_the_job_alone(tmp_path, capfd):
    (tmp_path / "labels").write_bytes(bytes([1, 2, 38, 3] * 4))
    ours, theirs = socket.socketpair()
    parent, reads = os.getpid(), []
    with open(tmp_path / "labels", "rb", buffering=0) as labels, open(tmp_path / "log", "w") as log, ours, theirs:

        def sample(index):
            reads.append(index)
            if os.getpid() != parent:
                print("noise", flush=True)
                log.flush()
                gc.collect()
                os.write(theirs.fileno(), b"a query")
                os.kill(os.getpid(), signal.SIGTERM)
            labels.seek(index)
            return torch.rand(1), labels.read(1)[0]

        trace, dataset = Tracer(), Computed(16, sample)
        batch = next(labels_of(DataLoader(dataset, 4)))
        gc.disable()
        garbage = [folder := tempfile.TemporaryDirectory(dir=tmp_path)]
        garbage.append(garbage)
        name = folder.name
        del garbage, folder
        atexit.register((tmp_path / "exited").touch)
        signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "exited").touch())
        log.write("once")
        state, files = torch.get_rng_state(), os.listdir("/proc/self/fd")

        assert trace(batch).index == 2
        assert (reads, labels.tell(), os.listdir("/proc/self/fd")) == ([0, 1, 2, 3], 4, files)
        assert torch.equal(torch.get_rng_state(), state) and os.path.isdir(name)
        with pytest.raises(BlockingIOError):
            ours.recv(9, socket.MSG_DONTWAIT)
    assert (tmp_path / "log").read_text() == "once" and not (tmp_path / "exited").exists()
    assert capfd.readouterr() == ("", "")
    with pytest.raises(ChildProcessError):
        os.wait()


@pytest.mark.gpu
def test_the_search_uses_no_gpu_tensor():
    trace, dataset = Tracer(), labelled(8, {1: 38})
    on_gpu = TensorDataset(*(each.cuda() for each in dataset.tensors))
    assert trace(next(labels_of(DataLoader(on_gpu, 4))).cpu()) is None
    assert trace(next(labels_of(DataLoader(dataset, 4)))).index == 1
    assert on_gpu[1][1].item() == 38


def test_a_daemon_and_a_thread_can_trace():
    def work():
        dataset, trace = labelled(8, {1: 38}), Tracer()
        labels = next(labels_of(DataLoader(dataset, 4)))
        thread = threading.Thread(target=lambda: os._exit(trace(labels).index + 40))
        thread.start()
        thread.join()

    process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 41


def test_time_is_limited_for_each_finding_and_for_all(monkeypatch):
    monkeypatch.setattr(guard, "_SECONDS_EACH", 1.0)
    monkeypatch.setattr(guard, "_SECONDS_IN_ALL", 2.5)
    trace, dataset = Tracer(), Computed(4, lambda index: (0, 36 + index))
    labels = next(labels_of(DataLoader(dataset, 4)))
    dataset.sample = lambda index: time.sleep(60)
    started = time.monotonic()
    assert trace.indices([labels] * 50) == [None] * 50
    assert 1 < time.monotonic() - started < 5


def test_a_slow_dataset_is_not_read_to_the_end(monkeypatch):
    monkeypatch.setattr(search, "_THOROUGH_SECONDS", 0.1)
    trace, dataset = Tracer(), Computed(600, labelled(600, {597: 38}).__getitem__)
    *_, labels = labels_of(DataLoader(dataset, 4))
    dataset.sample = lambda index, quick=dataset.sample: time.sleep(0.05) or quick(index)
    started = time.monotonic()
    assert trace(labels).index == 597
    assert time.monotonic() - started < 4


def test_a_common_value_is_not_pinned_on_a_twin_when_time_runs_out(monkeypatch):
    monkeypatch.setattr(guard, "_SECONDS_EACH", 1.0)
    monkeypatch.setattr(search, "_THOROUGH_SECONDS", 0.1)
    labels = [1, 10, 2, 3, *[0, 10] * 124, 1, 10, 2, 3]
    trace, dataset = Tracer(), Computed(256, lambda index: (0, labels[index]))
    first, *_ = labels_of(DataLoader(dataset, 4))
    dataset.sample = lambda index, quick=dataset.sample: time.sleep(0.01) or quick(index)
    sample = trace(first)
    assert sample.index is None and sample.text.startswith("perhaps dataset[253]")


@pytest.mark.faults
def test_failures(monkeypatch):
    trace, dataset = Tracer(), Computed(4, lambda index: (0, 38 * (index == 1)))
    labels = next(labels_of(DataLoader(dataset, 4)))
    for dataset.sample in (lambda _: 1 / 0, lambda _: os._exit(1), lambda _: exit(), lambda _: os.abort()):
        assert trace(labels) is None

    monkeypatch.setattr(search, "search", lambda *_: 1 / 0)
    with caught_warnings() as texts:
        assert trace(labels) is None
        trace.failure = None
        monkeypatch.setattr(guard, "History", None)
        assert len(list(DataLoader(range(9), 3))) == 3
    assert len(texts) == 2 and "ZeroDivisionError" in texts[0] and "samples guard failed" in texts[1]


def test_without_linux_nothing_is_patched(monkeypatch):
    monkeypatch.setattr(child, "AVAILABLE", False)
    stock, trace = DataLoader._get_iterator, Tracer()
    assert DataLoader._get_iterator is stock and trace.status().state == "off"
    assert trace.indices(labels_of(DataLoader(labelled(8, {1: 38}), 4))) == [None]


def test_what_a_sampler_yields_beside_indices_is_not_kept():
    class Cut:
        pass

    def cuts():
        for _ in range(9):
            alive.add(cut := Cut())
            yield cut

    def views():
        alive.add((order := torch.arange(40)).untyped_storage())
        yield from order.split(4)

    trace, alive = Tracer(), weakref.WeakSet()
    assert len(list(DataLoader(Computed(9, lambda cut: 0), batch_size=None, sampler=cuts()))) == 9
    loader = DataLoader(Computed(40, lambda index: 38 if index == 37 else int(index) % 9), batch_sampler=views())
    *_, last = loader
    assert not alive
    assert trace(last).index == 37


def test_batches_of_any_length_and_kind_after_the_first():
    batches = [[0, 1], [2, 3, 4], [5, np.int64(6)], (7, 8), [9, 2**70], [10, 11]]
    for bad in (4, 6, 8, 2**70, 11):
        trace, dataset = Tracer(), Computed(12, lambda index, bad=bad: (0, 38 if index == bad else int(index) % 9))
        loader = DataLoader(dataset, batch_sampler=batches)
        assert trace.indices(labels_of(loader)) == [bad]
        trace.stop()
