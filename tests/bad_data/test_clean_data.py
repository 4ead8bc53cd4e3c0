"""With no bad sample, a loader delivers exactly what it would without `skip_bad`, or `skip_bad` refuses."""

import collections
import itertools
import pickle
import random

import pytest
import torch
from helpers import needs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

import gpuguard

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

Pair = collections.namedtuple("Pair", "inputs label")
FORMS = [lambda x, label: (x, label), lambda x, label: [x, label], Pair, lambda x, label: {"x": x, "label": label}]
SIZE = 13


class Augmented(data.Dataset):
    def __init__(self, form):
        self.form = form

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.form(torch.tensor([index, torch.rand(()), random.random()]), index % 3)


class Batched(Augmented):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


class Cursor:
    def __init__(self, samples):
        worker = data.get_worker_info()
        self.samples, self.position, self.step = samples, *((worker.id, worker.num_workers) if worker else (0, 1))

    def __iter__(self):
        return self

    def __next__(self):
        if self.position >= SIZE:
            raise StopIteration
        self.position += self.step
        return self.samples[self.position - self.step]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class StreamWithCursor(data.IterableDataset):
    def __init__(self, form):
        self.samples = Augmented(form)

    def __iter__(self):
        return Cursor(self.samples)


class GeneratorStream(StreamWithCursor):
    def __iter__(self):
        yield from Cursor(self.samples)


class StatefulStream(StreamWithCursor):
    cursor = state = None

    def __iter__(self):
        self.cursor = Cursor(self.samples)
        if self.state:
            self.cursor.load_state_dict(vars(self).pop("state"))
        return (sample for sample in self.cursor)

    def state_dict(self):
        return self.cursor.state_dict()

    def load_state_dict(self, state):
        self.state = state


WRAPPERS = [
    lambda dataset: dataset,
    lambda dataset: data.Subset(dataset, range(len(dataset) - 1, 1, -1)),
    lambda dataset: data.ConcatDataset([dataset, dataset]),
]
SAMPLERS = [
    lambda dataset: None,
    data.RandomSampler,
    lambda dataset: data.WeightedRandomSampler([1.0] * len(dataset), 9),
    lambda dataset: data.DistributedSampler(dataset, num_replicas=3, rank=1),
]


def exactly(value):
    """Return a form that is equal only for equal types and values."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, exactly(part)) for key, part in value.items()]
    return (type(value), list(map(exactly, value))) if isinstance(value, list | tuple) else (type(value), value)


def seed():
    torch.manual_seed(0)
    random.seed(0)


@settings(max_examples=60)
@given(
    kind=st.sampled_from([Augmented, Batched, StreamWithCursor, GeneratorStream]),
    form=st.sampled_from(FORMS),
    wrappers=st.tuples(st.sampled_from(WRAPPERS), st.sampled_from(WRAPPERS)),
    sampler=st.sampled_from(SAMPLERS),
    batch_size=st.sampled_from([None, 1, 2, 5]),
    collate=st.sampled_from([None, lambda samples: samples]),
    workers=st.sampled_from([0, 0, 0, 2]),
    training=st.booleans(),
)
def test_the_same_batches_and_random_state(kind, form, wrappers, sampler, batch_size, collate, workers, training):
    def two_epochs(protect):
        seed()
        if issubclass(kind, data.IterableDataset):
            dataset, order = protect(kind(form)), None
        else:
            dataset = wrappers[1](protect(wrappers[0](kind(form))))
            order = sampler(dataset)
        loader = data.DataLoader(dataset, batch_size, sampler=order, collate_fn=collate, num_workers=workers)
        return exactly([list(loader), list(loader), torch.rand(1), random.random()])

    assert two_epochs(lambda raw: gpuguard.skip_bad(raw, 3, training=training)) == two_epochs(lambda raw: raw)
    assert not gpuguard.findings()


@needs("torchdata")
@settings(max_examples=16)
@given(
    kind=st.sampled_from([Augmented, StreamWithCursor, GeneratorStream, StatefulStream]),
    workers=st.sampled_from([0, 2]),
    steps=st.integers(1, 4),
    training=st.booleans(),
)
def test_the_same_state_and_the_same_resumed_batches(kind, workers, steps, training):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def resume(protect):
        seed()
        first, second = (StatefulDataLoader(protect(kind(Pair)), 2, num_workers=workers) for _ in range(2))
        before = list(itertools.islice(first, steps))
        state = pickle.loads(pickle.dumps(first.state_dict()))
        second.load_state_dict(state)
        return exactly([before, state, list(second)])

    assert resume(lambda raw: gpuguard.skip_bad(raw, 3, training=training)) == resume(lambda raw: raw)


@pytest.mark.parametrize("ready", [tuple, list, lambda columns: dict(enumerate(columns))])
@pytest.mark.parametrize("batch_size", [2, 4])
def test_a_dataset_that_makes_its_own_batches_is_refused(ready, batch_size):
    class Table(data.TensorDataset):
        def __getitems__(self, indices):
            return ready(self[indices])

    dataset = gpuguard.skip_bad(Table(torch.rand(8, 4), torch.arange(8) % 3), 3, training=True)
    with pytest.raises(TypeError, match=r"skip_bad.*build the batch in collate_fn"):
        next(iter(data.DataLoader(dataset, batch_size, collate_fn=lambda batch: batch)))


def test_a_datapipe_is_refused_and_the_advice_keeps_its_shards():
    rows = [(index, 38 if index == 7 else 0) for index in range(40)]
    with pytest.raises(TypeError, match=r"IterableWrapper\(gpuguard.skip_bad"):
        gpuguard.skip_bad(IterableWrapper(rows).sharding_filter(), 3, training=False)
    pipe = IterableWrapper(gpuguard.skip_bad(rows, 3, training=False), deepcopy=False).sharding_filter()
    delivered = torch.cat([indices for indices, _ in data.DataLoader(pipe, 4, num_workers=2)])
    assert sorted(delivered.tolist()) == [index for index in range(40) if index != 7]
    assert gpuguard.audit(IterableWrapper(rows).sharding_filter(), 3, num_workers=2).counts == {0: 39, 38: 1}
