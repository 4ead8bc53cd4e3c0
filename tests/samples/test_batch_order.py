"""A dataset that sorts the indices of a batch, as HDF5 wants them, gets no innocent sample blamed."""

import pytest
import torch
from recorded import labels_of, trace
from torch.utils.data import BatchSampler, DataLoader, Dataset, Subset, default_collate

import gpuguard

BAD = 5
BACKWARDS = [7, 6, 5, 4, 3, 2, 1, 0]


class InOrder(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return sorted([index, 0])[1], 38 if index == BAD else index

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Sorts(InOrder):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


class SortsInAHelper(InOrder):
    @torch.no_grad()
    def __getitems__(self, indices):
        return self.read(indices)

    def read(self, indices):
        return [self[index] for index in torch.tensor(indices).sort().values.tolist()]


class ReadsOnlyBatches(InOrder):
    __getitem__ = Dataset.__getitem__

    def __getitems__(self, indices):
        return Sorts().__getitems__(sorted(indices))


class TakesAList(InOrder):
    def __getitem__(self, indices):
        return default_collate([InOrder.__getitem__(self, index) for index in sorted(indices)])


@pytest.mark.parametrize("collate", [None, lambda batch: default_collate(batch)], ids=["default", "custom"])
@pytest.mark.parametrize("kind", [InOrder, Sorts, SortsInAHelper, ReadsOnlyBatches])
def test_a_finding_names_the_right_sample_or_only_the_batch(kind, collate):
    gpuguard.install()
    loader = DataLoader(Subset(kind(), range(8)), 8, sampler=BACKWARDS, collate_fn=collate)
    sample = trace(next(labels_of(loader)))
    listed = ("one of these indices of the dataset: 7, 6, 5, 4, 3, 2, 1, 0", None)
    assert sample[:2] == ((f"dataset[{BAD}]", BAD) if kind is InOrder else listed)


def test_a_getitem_that_takes_the_whole_batch():
    gpuguard.install()
    loader = DataLoader(TakesAList(), None, sampler=BatchSampler(BACKWARDS, 8, False))
    assert trace(next(labels_of(loader)))[:2] == ("one of these indices of the dataset: 7, 6, 5, 4, 3, 2, 1, 0", None)


@pytest.mark.parametrize("kind", [InOrder, Sorts, SortsInAHelper, ReadsOnlyBatches])
def test_an_audits_good_indices_leave_out_the_bad_sample(kind):
    dataset = Subset(kind(), BACKWARDS * 100)
    good = gpuguard.audit(dataset, 10, num_workers=0).good
    assert [BACKWARDS[index % 8] for index in good] == [7, 6, 4, 3, 2, 1, 0] * 100


@pytest.mark.parametrize("kind", [InOrder, Sorts, SortsInAHelper, ReadsOnlyBatches])
def test_skip_bad_logs_the_bad_samples_own_index(kind, caplog):
    _, labels = next(iter(DataLoader(gpuguard.skip_bad(kind(), 10), 8, sampler=BACKWARDS)))
    assert set(labels.tolist()) == set(BACKWARDS) - {BAD}
    (message,) = caplog.messages
    assert f"dataset[{BAD}]" in message
