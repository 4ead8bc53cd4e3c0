"""A dataset that reads a whole batch at once may sort its indices, as HDF5 wants. No innocent sample is blamed."""

import pytest
import torch
from recorded import index_of, labelled, labels_of, trace
from torch.utils.data import BatchSampler, DataLoader, Dataset, Subset, default_collate

import gpuguard

BAD = 5
BACKWARDS = [7, 6, 5, 4, 3, 2, 1, 0]


class ReadsSamples(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return 0, 38 if index == BAD else index


class Sorts(ReadsSamples):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


class LeavesOneOut(ReadsSamples):
    def __getitems__(self, indices):
        return [self[index] for index in indices[1:]]


class ReadsOnlyBatches(Sorts):
    __getitem__ = Dataset.__getitem__

    def __getitems__(self, indices):
        return Sorts().__getitems__(indices)


class TakesAList(ReadsSamples):
    def __getitem__(self, indices):
        return default_collate(Sorts().__getitems__(indices))


@pytest.mark.parametrize("collate", [None, lambda batch: default_collate(batch)], ids=["default", "custom"])
@pytest.mark.parametrize("kind", [ReadsSamples, Sorts, LeavesOneOut, ReadsOnlyBatches])
def test_a_finding_names_the_right_sample_or_only_the_batch(kind, collate):
    gpuguard.install()
    loader = DataLoader(Subset(kind(), range(8)), 8, sampler=BACKWARDS, collate_fn=collate)
    sample = trace(next(labels_of(loader)))
    assert (index_of(sample), sample.candidates) == ((BAD, None) if kind is ReadsSamples else (None, tuple(BACKWARDS)))


def test_a_dataset_that_the_program_has_dropped():
    gpuguard.install()
    sample = trace(next(labels_of(DataLoader(Sorts(), 8, sampler=BACKWARDS))))
    assert (index_of(sample), sample.candidates) == (None, tuple(BACKWARDS))


def test_a_getitem_that_takes_the_whole_batch():
    gpuguard.install()
    for dataset, expected in [(TakesAList(), None), (labelled(8, {BAD: 38}), BAD)]:
        loader = DataLoader(dataset, None, sampler=BatchSampler(BACKWARDS, 8, False))
        assert index_of(trace(next(labels_of(loader)))) == expected
        torch.ones((), requires_grad=True).backward()


@pytest.mark.parametrize("kind", [Sorts, ReadsOnlyBatches])
def test_an_audits_good_indices_leave_out_the_bad_sample(kind):
    dataset = Subset(kind(), BACKWARDS * 100)
    good = gpuguard.audit(dataset, 10, num_workers=0).good
    assert [BACKWARDS[index % 8] for index in good] == [7, 6, 4, 3, 2, 1, 0] * 100


@pytest.mark.parametrize("kind", [Sorts, ReadsOnlyBatches])
def test_skip_bad_reports_the_bad_samples_own_index(kind):
    _, labels = next(iter(DataLoader(gpuguard.skip_bad(kind(), 10, training=True), 8, sampler=BACKWARDS)))
    assert set(labels.tolist()) == set(BACKWARDS) - {BAD}
    assert gpuguard.findings()[-1].sample == BAD
