"""The recorder runs in every program, so looking at a batch must leave no mark."""

import collections
import copy
import dataclasses
import gc
import mmap
import os
import pickle
import random
import signal
import sys
import threading
import tracemalloc
import warnings
import weakref
from collections.abc import Mapping

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import caught_warnings, needs, sanitizes
from recorded import Computed, error_for, indices, labelled, labels_of, recorder, trace
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter, _SingleProcessDataLoaderIter

import gpuguard
from gpuguard._guard import PACKAGE
from gpuguard._record.iterator_state import mailboxes
from gpuguard._record.plain_values import unpack
from gpuguard._record.recorded_fields import read_fields

LARGE = (4, 200, 200)
needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")


def newest_fields():
    newest = recorder().deliveries()[0]
    return read_fields(newest.leaves, newest.large)


def deliver(batch):
    """Pass something through a loader, both as a sample and as the batch."""
    loader = DataLoader(Computed(1, lambda _: batch), 1, collate_fn=lambda samples: samples[0])
    (delivered,) = loader
    assert delivered is batch
    return loader


@sanitizes
@pytest.mark.parametrize("workers", [0, 1])
def test_no_code_of_the_dataset_runs_a_second_time(tmp_path, workers):
    """A dataset may delete what it cannot load, count its reads in shared memory, or open a log in its workers."""
    reads = torch.zeros(100, dtype=torch.int64).share_memory_()
    calls = torch.zeros(2, dtype=torch.int64).share_memory_()
    forks = []

    def sample(index):
        reads[index] += 1
        return 0, 38 if index == 90 else index % 5

    def collate(samples):
        calls[0] += 1
        return default_collate(samples)

    gpuguard.install(tolerate=5)
    os.register_at_fork(before=lambda: forks.append(1))
    options = {"num_workers": workers, "collate_fn": collate, "worker_init_fn": lambda _: calls[1].add_(1)}
    for labels in labels_of(DataLoader(Computed(100, sample), 4, **options)):
        F.cross_entropy(torch.zeros(4, 5, requires_grad=True), labels).backward()
    assert gpuguard.findings()[0].sample == 90
    assert (reads.tolist(), calls.tolist(), len(forks)) == ([1] * 100, [25, workers], workers)


@sanitizes
@needs("lmdb")
def test_an_lmdb_keeps_its_reader_slots(tmp_path):
    import lmdb

    with lmdb.open(str(tmp_path)) as database, database.begin(write=True) as writing:
        for index in range(400):
            writing.put(b"%d" % index, b"%d" % (38 if index == 200 else index % 5))
    database = lmdb.open(str(tmp_path), readonly=True)

    def sample(index):
        with database.begin() as reading:
            return 0, int(reading.get(b"%d" % index))

    gpuguard.install(tolerate=5)
    for labels in labels_of(DataLoader(Computed(400, sample), 8)):
        F.cross_entropy(torch.zeros(8, 5, requires_grad=True), labels).backward()
    assert gpuguard.findings()[0].sample == 200 and database.info()["num_readers"] == 1


def test_a_correct_program_is_unchanged():
    def epoch():
        torch.manual_seed(1)
        random.seed(1)
        loader = DataLoader(labelled(50, {}), 4, shuffle=True, collate_fn=lambda batch: default_collate(batch))
        order = [ids.tolist() for ids, _ in loader]
        plain = DataLoader(labelled(50, {}), 4)
        with pytest.raises(NotImplementedError):
            pickle.dumps(iterator := iter(plain))
        next(iterator)
        attributes = list(vars(copy.deepcopy(pickle.loads(pickle.dumps(plain))))), list(vars(iterator))
        return order, attributes, torch.get_rng_state().tolist(), random.getstate()

    classes = DataLoader, _BaseDataLoaderIter, _SingleProcessDataLoaderIter, _MapDatasetFetcher
    before = epoch()
    stock = [dict(vars(cls)) for cls in classes]
    gpuguard.install()
    assert epoch() == before and len(recorder().deliveries()) == 14
    gpuguard.uninstall()
    assert [dict(vars(cls)) for cls in classes] == stock


def test_torchs_warnings_point_where_they_did():
    class Short(torch.utils.data.IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            return iter(range(2))

    def places():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loader = DataLoader(Short(), pin_memory=True)
            assert len(loader) == 1 and len(list(loader)) == 2
        return [(warning.filename, warning.lineno) for warning in caught]

    stock = places()
    gpuguard.install()
    assert places() == stock != []


@pytest.mark.parametrize("shape", [(4,), LARGE])
def test_a_tensor_can_still_be_resized_swapped_and_freed(shape):
    marked = torch.zeros(shape, dtype=torch.int64)
    marked.numpy()
    with pytest.raises(RuntimeError, match="not resizable"):  # This is what the obvious way to look would do.
        marked.resize_(10**6)

    gpuguard.install()
    gc.disable()
    tensor = torch.zeros(shape, dtype=torch.int64)
    deliver(tensor)
    assert tensor._version == 0 and not vars(tensor)
    torch.utils.swap_tensors(tensor, torch.ones(3))
    loader = deliver(tensor := torch.zeros(shape, dtype=torch.int64))
    tensor.resize_(10**6)
    assert error_for(torch.tensor([1, 38])).sample is None
    loader = DataLoader(labelled(50, {1: 38}), 4)
    labels = next(iterator := iter(loader))[1]
    assert trace(labels).index == 1
    watched = [weakref.ref(thing) for thing in (labels, iterator, loader, loader.dataset)]
    del labels, iterator, loader
    assert [reference() for reference in watched] == [None] * 4


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_no_large_field_is_kept_alive(options):
    gpuguard.install()
    gc.disable()
    loader = DataLoader(Computed(3, lambda _: torch.zeros(LARGE, dtype=torch.int64)), **options)
    for batch in loader:
        storage = StorageWeakRef(batch.untyped_storage())  # In torch 2.4, Python's own outlives a worker's storage.
        del batch
        assert storage.expired() and newest_fields()[()].tensor().shape == (1, *LARGE)


def test_an_array_that_was_the_dataset_can_still_be_resized_and_swapped():
    gpuguard.install()
    array, table = np.zeros((8, 2)), torch.zeros(8, 2)
    for dataset in (array, table):
        loader = DataLoader(dataset, 4)
        assert len(list(loader)) == 2 and recorder().deliveries()[0].source.dataset() is dataset
    array.resize((16, 2), refcheck=False)
    torch.utils.swap_tensors(table, torch.ones(8, 2))


def test_a_samples_class_is_not_kept_alive():
    @dataclasses.dataclass
    class Sample:
        label: int

    gpuguard.install()
    deliver(Sample(3))
    assert newest_fields()["label",].tensor() == 3
    cls = weakref.ref(Sample)
    del Sample
    gc.collect()
    assert cls() is None


def test_a_samples_text_does_not_grow():
    """Pickling a string that is not ASCII leaves a second copy inside it."""
    gpuguard.install()
    text = "".join(["données"] * 9)
    size = sys.getsizeof(text)
    for sample in (text, [text], {"text": text}):
        deliver(sample)
    assert sys.getsizeof(text) == size


def test_freeing_a_loader_runs_no_python_code():
    """Python drops a KeyboardInterrupt that arrives inside a weak reference's callback."""
    gpuguard.install()
    iterators = [iter(DataLoader(Computed(4, int), 2, collate_fn=sum))]
    next(iterators[0])
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    iterators.clear()
    sys.setprofile(None)
    assert not [name for name in calls if name.startswith(PACKAGE)]
    assert not recorder()._followed and not mailboxes


def test_a_signal_handlers_exception_passes_through_the_recorder(monkeypatch):
    def on_signal(number, frame):
        del number, frame
        raise TimeoutError

    gpuguard.install()
    previous = signal.signal(signal.SIGUSR1, on_signal)
    monkeypatch.setattr("gpuguard._record.snapshot.copy_tensor", lambda *_: signal.raise_signal(signal.SIGUSR1))
    try:
        for options in ({}, {"collate_fn": len}):
            with pytest.raises(TimeoutError):
                next(iter(DataLoader(torch.ones(2), **options)))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert gpuguard.status().guards["samples"].state == "active"


def test_a_slice_does_not_keep_its_shard_alive():
    gpuguard.install()
    shards = [torch.empty(2**10, 200, 200, dtype=torch.int16)]
    storage = weakref.ref(shards[0].untyped_storage())
    loader = DataLoader(Computed(1, lambda _: shards.pop()[:4].fill_(3)), batch_size=None)
    collections.deque(loader, maxlen=0)
    assert storage() is None and newest_fields()[()].tensor().unique().tolist() == [3]


def test_a_large_field_stays_as_it_was_delivered():
    gpuguard.install()
    deliver(masks := torch.ones(LARGE, dtype=torch.int64))
    masks.zero_().untyped_storage().resize_(0)
    assert newest_fields()[()].tensor().unique().tolist() == [1]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "bfloat16", "bool", "int64"])
@pytest.mark.parametrize("side", [4, 600])
def test_a_strided_tensor_of_any_dtype_is_copied(dtype, side):
    gpuguard.install()
    strided = torch.randint(300, (2, side, side + 1)).to(getattr(torch, dtype)).permute(2, 0, 1)[1:]
    deliver([torch.zeros(8, 3, 200, 200), strided])
    assert newest_fields()[1,].tensor().double().equal(strided.double())


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((64, 224, 224, 3), np.uint8),
        lambda: [torch.zeros(3, 224, 224, dtype=torch.uint8)] * 64,
        lambda: {"audio": [[0.5] * 2**15] * 8},
        lambda: {"audio": [0.5] * 2**18},
        lambda: [0, np.zeros(2**23, np.float32), 1],
    ],
    ids=["images", "a list of images", "lists of floats", "a list of floats", "between numbers"],
)
def test_large_inputs_are_not_copied(make):
    gpuguard.install()
    batch = make()
    deliver(0)
    tracemalloc.start()
    loader = DataLoader(Computed(1, lambda _: batch), batch_size=None, collate_fn=lambda sample: sample)
    next(iter(loader))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (5e6 if len(batch) == 64 else 3e5)
    assert recorder().deliveries()[0].source.dataset() is loader.dataset


def test_data_that_a_sampler_yields_is_not_copied():
    gpuguard.install()
    samples = [(index, list(range(1000))) for index in range(4)] + [(4, 0.5)]
    loader = DataLoader(Computed(5, lambda sample: sample[0]), batch_sampler=[samples])
    assert next(iter(loader)).tolist() == [0, 1, 2, 3, 4]
    assert unpack(recorder().deliveries()[0].indices) == [None] * 5
    assert list(DataLoader(Computed(1, lambda _: 0), batch_size=None, sampler=[range(10**30)])) == [0]
    assert unpack(recorder().deliveries()[0].indices) is None


@pytest.mark.filterwarnings("ignore:.*jit.*deprecated", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("transform", ["grad", "vmap", "trace"])
def test_a_loader_inside_a_transform(transform):
    if transform == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no tracer")
    masks = torch.zeros(LARGE, dtype=torch.int64)
    batch = {"large": masks, "strided": masks[:, :3, :3], "large and strided": masks.mT}

    def run():
        iterator = iter(DataLoader([batch], collate_fn=lambda samples: samples[0]))

        def function(weight):
            next(iterator)
            return weight.sum()

        if transform == "trace":
            return [node.kind() for node in torch.jit.trace(function, torch.ones(2), check_trace=False).graph.nodes()]
        return getattr(torch.func, transform)(function)(torch.ones(2)).tolist()

    stock = run()
    gpuguard.install()
    assert run() == stock and gpuguard.status().guards["samples"].state == "active"


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray])
def test_borrowed_memory_can_still_be_closed(wrap):
    gpuguard.install()
    memory = mmap.mmap(-1, 8 * 4 * 200 * 200)
    memory[8 * 50_000] = 38
    loader = DataLoader(Computed(1, lambda _: 0), collate_fn=lambda _: wrap(np.frombuffer(memory, int).reshape(LARGE)))
    labels = torch.as_tensor(next(iter(loader))).clone()
    memory.close()  # It raises BufferError while anything refers to its memory.
    assert len(newest_fields()) == 1 and labels.max() == 38


@pytest.mark.parametrize("shape", [(4,), LARGE])
def test_no_subclass_and_no_mode_sees_a_call(shape):
    seen = []

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

        def size(self, *_):
            seen.append("size")

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    labels = torch.zeros(shape, dtype=torch.int64)
    batch = {"plain": labels, "strided": labels.expand(2, *shape), "subclass": labels.as_subclass(Subclass)}

    def calls():
        seen.clear()
        with Functions(), Operators():
            deliver(batch)
        return list(map(str, seen))

    stock = calls()
    gpuguard.install()
    assert calls() == stock and len(newest_fields()) == 3


def test_no_container_runs_code():
    ran = []

    def spy(base, *names):
        def method(name):
            return lambda *_: ran.append(name)

        return type("Spy", (base,), {name: method(name) for name in names})

    class Lazy(Mapping):
        __getitem__ = __iter__ = __len__ = lambda *_: ran.append("lazy")

    class Proxy:
        __class__ = property(lambda _: ran.append("class"))
        __dict__ = property(lambda _: ran.append("dict"))

    class Watchful:
        def __getattribute__(self, name):
            ran.append(name)

    class Unhashable(metaclass=spy(type, "__hash__", "__eq__")):
        pass

    common = "__iter__", "__len__", "__getitem__", "__eq__", "__bool__"
    labels = torch.tensor([1, 2])
    text = spy(str, *common, "__str__")("a.png")
    batch = [
        spy(dict, *common, "items", "keys")(labels=labels),
        spy(list, *common)([labels, labels]),
        spy(tuple, *common)([1, 2]),
        spy(int, "__index__", "__int__")(3),
        np.arange(3).view(spy(np.ndarray, "tobytes", "view", "__getitem__")),
        (text, Lazy(), Proxy(), Watchful(), (ran.append("generator") for _ in "a")),
        spy(collections.UserDict, "items", "__iter__", "__getitem__")(labels=labels),
    ]
    gpuguard.install()
    list(DataLoader({}.fromkeys([key := Unhashable()], key), batch_sampler=[[key]], collate_fn=len))
    deliver(batch)
    assert ran == [] and len(newest_fields()) >= 6


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|quantize|deprecated)")
def test_tensors_of_any_kind_are_passed_over():
    @dataclasses.dataclass
    class Holder:
        labels: torch.Tensor

    @dataclasses.dataclass(slots=True)
    class Slotted:
        labels: torch.Tensor

    with torch.inference_mode():
        inference = torch.zeros(LARGE, dtype=torch.int64)
    emptied = torch.zeros(9)
    emptied.untyped_storage().resize_(0)
    circle = {}
    circle["self"] = circle
    odd = [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr(), torch.eye(2).to_mkldnn(), inference, emptied, circle]
    odd += [torch.zeros(2, device="meta"), torch.ones(2, requires_grad=True) * 2, torch.ones(1, dtype=torch.bfloat16)]
    odd += [torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), torch.nn.Linear(2, 2), torch.ones(2) * 1j]
    odd += [torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged), torch.zeros(0, 3)]
    odd += [1j, 2**70, np.array(["a"]), np.zeros(2, ">i4"), np.zeros(2, np.longdouble), b"", [], [1, "a", 2], object()]
    odd += [[1, object(), 2], [[1], [2, 3]], "\udce9", torch.nn.UninitializedParameter(), np.timedelta64(1, "s")]
    odd += [Slotted(torch.ones(2))]
    gpuguard.install()
    dataset = Computed(8, lambda index: {"odd": dict(enumerate(odd)), "boxes": [{"class": 38 * (index == 5)}]})

    def collate(batch):
        return batch[0]["odd"], Holder(torch.tensor([sample["boxes"][0]["class"] for sample in batch]))

    assert indices(holder.labels for _, holder in DataLoader(dataset, 4, collate_fn=collate)) == [5]
    assert gpuguard.status().guards["samples"].state == "active"


@pytest.mark.simulator
def test_a_tensor_on_the_gpu_is_left_alone():
    from simulator import controls

    gpuguard.install()
    labels = torch.tensor([1, 38]).cuda()
    with controls.count() as added:
        deliver(labels)
    assert not any(vars(added).values()) and not newest_fields()


@pytest.mark.gpu
def test_a_pinned_batch_is_freed_by_the_program():
    """Freeing it calls CUDA, which aborts the process after a device-side assert, and in a forked worker."""
    gpuguard.install()
    loader = DataLoader(Computed(1, lambda _: torch.ones(LARGE, dtype=torch.int64)), pin_memory=True)
    batch = next(iter(loader))
    assert batch.is_pinned()
    storage = weakref.ref(batch.untyped_storage())
    del batch
    assert storage() is None and newest_fields()[()].tensor().all()


@needs_proc
def test_the_record_is_bounded_in_descriptors_and_bytes():
    gpuguard.install()

    def sample(_):
        return torch.zeros(4, dtype=torch.int64), torch.zeros(LARGE, dtype=torch.int64), torch.zeros(2**16).long()

    loader = DataLoader(Computed(130, sample), num_workers=1, collate_fn=lambda batch: default_collate(batch))
    counts = [len(os.listdir("/proc/self/fd")) for _ in loader]
    assert max(counts) <= counts[5] + 3 and 60 < len(recorder().deliveries()) < 100
    datasets = [Computed(300, int) for _ in range(12)]  # If one took a dead one's id, the record would forget that.
    for dataset in datasets:
        collections.deque(DataLoader(dataset), maxlen=0)
    assert len(recorder().deliveries()) == 512 and not recorder()._followed


def test_what_a_sampler_yields_is_not_kept():
    class Cut:
        pass

    def cuts():
        for _ in range(9):
            alive.add(cut := Cut())
            yield cut

    def views():
        alive.add((order := torch.arange(40)).untyped_storage())
        yield from order.split(4)

    gpuguard.install()
    alive = weakref.WeakSet()
    assert len(list(DataLoader(Computed(9, lambda cut: 0), batch_size=None, sampler=cuts()))) == 9
    loader = DataLoader(Computed(40, lambda index: 38 if index == 37 else int(index) % 9), batch_sampler=views())
    *_, last = loader
    assert not alive and trace(last).index == 37


def test_whoever_reads_the_workers_queue_gets_the_bare_batch():
    gpuguard.install()
    iterator = iter(DataLoader(range(4), 2, num_workers=1, collate_fn=tuple))
    assert iterator._worker_result_queue.get(timeout=60) == (0, (0, 1))


def test_another_librarys_fetch_gets_the_bare_batch(monkeypatch):
    def fetch(fetcher, indices):
        return fetcher.collate_fn([fetcher.dataset[index] for index in indices]) + 1

    monkeypatch.setattr(_MapDatasetFetcher, "fetch", fetch)
    gpuguard.install()
    assert list(DataLoader(range(4), 2, num_workers=1, collate_fn=sum)) == [2, 6]
    gpuguard.uninstall()


def test_a_subclass_that_delivers_in_its_own_way_leaves_nothing_behind():
    class OwnWay(torch.utils.data.dataloader._MultiProcessingDataLoaderIter):
        def _next_data(self):
            task, batch = self._get_data()
            del self._task_info[task]
            self._tasks_outstanding -= 1
            self._try_put_index()
            return batch

    gpuguard.install()
    iterator = OwnWay(DataLoader(range(999), num_workers=1))
    assert [int(next(iterator)) for _ in range(200)] == list(range(200))
    assert len(recorder()._followed[id(iterator)]._indices) < 100


def test_a_copied_fetcher_patches_nothing():
    stock = _MapDatasetFetcher.fetch
    gpuguard.install()
    iterator = iter(DataLoader(range(4), collate_fn=sum))
    del iterator._collate_fn
    gpuguard.uninstall()
    assert copy.deepcopy(iterator._dataset_fetcher).fetch([1, 2]) == 3 and _MapDatasetFetcher.fetch is stock


def test_a_collate_object_keeps_its_attributes():
    class Collate:
        length = 1

        def __call__(self, samples):
            return samples[: self.length]

    gpuguard.install()
    iterator = iter(loader := DataLoader(range(8), 4, collate_fn=Collate()))
    iterator._dataset_fetcher.collate_fn.length += 1
    assert (next(iterator), loader.collate_fn.length, type(loader.collate_fn)) == ([0, 1], 2, Collate)


def test_loaders_in_several_threads():
    gpuguard.install()
    sys.setswitchinterval(1e-5)
    loaders = [DataLoader(labelled(400, {100 + seed: 38}, seed), 8) for seed in range(4)]
    batches = [[] for _ in loaders]
    threads = [
        threading.Thread(target=out.extend, args=[labels_of(it)]) for out, it in zip(batches, loaders, strict=True)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert [indices(labels) for labels in batches] == [[100], [101], [102], [103]]


@pytest.mark.slow
def test_torch_compile_sees_none_of_it():
    gpuguard.install()
    loader = DataLoader(labelled(8, {}), 4, collate_fn=lambda batch: default_collate(batch))
    torch.compile(lambda loader: [y + 1 for _, y in loader], backend="eager")(loader)
    files = {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert len(recorder().deliveries()) == 2 and __file__ in files
    assert not [name for name in files if name.startswith(PACKAGE)]


@pytest.mark.faults
def test_a_fault_of_the_recorder_costs_only_the_sample(monkeypatch):
    gpuguard.install()
    monkeypatch.setattr("gpuguard._record.snapshot.Snapshot._visit", None)
    with caught_warnings() as texts:
        (labels,) = labels_of(DataLoader(labelled(4, {1: 38}), 4, collate_fn=lambda batch: default_collate(batch)))
        error = error_for(labels)
    assert (error.value, error.sample, len(texts)) == (38, None, 1)
    assert gpuguard.status().guards["samples"].state == "failed"


@pytest.mark.parametrize("when", ["install", "first batch"])
def test_a_loader_that_is_not_understood_turns_the_recorder_off(monkeypatch, when):
    if when == "install":
        monkeypatch.delattr(torch.utils.data.dataloader, "_MultiProcessingDataLoaderIter")
    else:
        monkeypatch.setattr("gpuguard._torch.private.loader.COLLATE_FN", "_renamed")
    stock = DataLoader._get_iterator
    gpuguard.install()
    assert error_for(next(labels_of(DataLoader(labelled(4, {1: 38}), 4)))).sample is None
    status = gpuguard.status().guards["samples"]
    assert status.state == "off" and "is not understood" in status.reason and DataLoader._get_iterator is stock
