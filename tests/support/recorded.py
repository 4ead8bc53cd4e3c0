"""Helpers for the tests that look at which sample a finding names."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset, TensorDataset

import gpuguard
from gpuguard._diagnose.samples.lookup import sample_of_bad_value
from gpuguard._findings import kinds
from gpuguard._findings.out_of_range import CallInfo, OutOfRangeFinding
from gpuguard._session import session
from gpuguard._torch import clock


def recorder():
    return session.guards["samples"]


def is_bad(values, classes=10):
    return ~((values >= 0) & (values <= classes - 1)) & (values != -100)


def error_for(labels, classes=10):
    """The error of a real loss on these labels."""
    logits = torch.zeros(()).expand(len(labels), classes, *labels.shape[1:]) if labels.dim() else torch.zeros(classes)
    with pytest.raises(gpuguard.OutOfRangeError) as caught:
        F.cross_entropy(logits, labels)
    return caught.value


def row_of(error):
    """The text of a message's `sample` row, or None."""
    match = re.search(r"^  sample   (.*)", str(error), re.MULTILINE)
    return match and match[1]


def trace(values, classes=10, *, late=False):
    """The sample behind the first bad value. A late finding, as record mode gives it, has no tensor."""
    position = tuple(is_bad(values, classes).nonzero()[0].tolist())
    facts = values[position].item(), position, tuple(values.shape), 0, classes - 1, -100
    finding = OutOfRangeFinding(CallInfo("cross_entropy"), kinds.TARGET, *facts)
    if late:
        return sample_of_bad_value(recorder().deliveries(), finding, None, None)
    return sample_of_bad_value(recorder().deliveries(), finding, values, clock.backward_passes + 1)


def index_of(sample):
    """What `error.sample` would be."""
    return sample and sample.facts()["sample"]


def indices(tensors, classes=10, **options):
    """The index that is named for each bad tensor, as it comes."""
    return [index_of(trace(y, classes, **options)) for y in tensors if is_bad(y, classes).any()]


class Computed(Dataset):
    def __init__(self, size, sample):
        self.size, self.sample = size, sample

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.sample(index)


def labelled(size, bad, seed=0):
    """Each sample is its own index and a label."""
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
