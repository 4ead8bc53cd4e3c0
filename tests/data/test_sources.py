"""A sample's file, where the dataset looks up another row than the index."""

import os
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import needs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

import gpuguard
from gpuguard._data import child
from gpuguard._data.sources.files import Locator

pytestmark = pytest.mark.skipif(not child.AVAILABLE, reason="needs Linux")
SIZE = 24


class Listed(Dataset):
    """Row 5 is bad, unless others are given."""

    def __init__(self, read, bad=(5,), column=list, **attributes):
        self.files = column([f"masks/{row}.png" for row in range(SIZE)])
        self.labels = torch.tensor([38 if row in bad else row % 9 for row in range(SIZE)])
        self.read = types.MethodType(read, self)
        vars(self).update(attributes)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.read(index)

    def at(self, row):
        return len(self.files[row]), self.labels[row]


at = Listed.at


def traced(dataset):
    with gpuguard.guard(checks="all"), pytest.raises(gpuguard.OutOfRangeError) as raised:
        for _, labels in DataLoader(dataset, 8):
            F.cross_entropy(torch.zeros(len(labels), 10), labels)
    return raised.value.sample, raised.value.source


def audited(dataset):
    return [(each.sample, each.source) for each in gpuguard.audit(dataset, 10).bad]


def test_the_file_is_the_one_that_the_dataset_looks_up():
    for dataset, index in [
        (Listed(lambda self, i: at(self, len(self) - 1 - i)), 18),
        (Listed(lambda self, i: at(self, -1 - i), column=np.array), 18),
        (Listed(lambda self, i: at(self, torch.tensor(i + 7) % SIZE), column=tuple), 22),
        (Listed(lambda self, i: (0, self.labels[i * 5 % SIZE, ...])), 1),  # the paths are only kept
        (
            Listed(
                lambda self, i: self.inner[i ^ 1], files=[None] * SIZE, inner=Listed(lambda self, i: at(self, i ^ 2))
            ),
            6,
        ),
        (Subset(ConcatDataset([[(0, torch.tensor(0))], Listed(lambda self, i: at(self, i ^ 1))]), range(2, 20)), 3),
    ]:
        assert Locator(dataset)(index) != "masks/5.png"  # as the index alone has it
        assert [traced(dataset)] == audited(dataset) == [(index, "masks/5.png")]
    assert type(dataset.dataset.datasets[1].files) is list


@needs("pandas")
def test_a_row_of_a_table():
    import pandas

    plain = Listed(at)
    table = pandas.DataFrame({"mask": plain.files, "label": plain.labels.tolist()})
    dataset = Listed(lambda self, i: (0, self.table.iloc[i ^ 1, 1]), table=table)
    assert [traced(dataset)] == audited(dataset) == [(4, "masks/5.png")]


def test_a_shuffling_list_is_followed_only_where_the_paths_are_used():
    order = [row ^ 1 for row in range(SIZE)]
    assert traced(Listed(lambda self, i: at(self, self.order[i]), order=order)) == (4, "masks/5.png")
    assert traced(Listed(lambda self, i: (0, self.labels[self.order[i]]), order=order)) == (4, None)


def test_a_dataset_that_moves_on_from_an_unreadable_file():
    def skipping(self, index):
        return self[index + 1] if self.files[index] == "masks/4.png" else at(self, index)

    assert audited(Listed(skipping)) == [(4, "masks/4.png, masks/5.png"), (5, "masks/5.png")]


def test_a_partner_that_is_drawn_at_random_is_left_out():
    def with_a_negative(self, index):
        self.draws += 1
        self.files[(index + 1 + self.draws % 7) % SIZE]
        return at(self, index)

    dataset = Listed(with_a_negative, draws=0)
    assert [traced(dataset)] == audited(dataset) == [(5, "masks/5.png")]


def test_a_dataset_that_cannot_be_watched_keeps_its_listed_file():
    parent = os.getpid()
    for read in [
        lambda self, i: (0, torch.index_select(self.labels, 0, torch.tensor(i))),
        lambda self, i: at(self, i) if os.getpid() == parent else os._exit(1),
    ]:
        assert audited(Listed(read)) == [(5, "masks/5.png")]


def test_an_audit_reads_again_only_where_the_index_may_be_mapped(tmp_path):
    class Files(Dataset):
        def __init__(self):
            self.files, self.labels = ["0.png", "1.png", "2.png"], [38, 0, 0]

        def __len__(self):
            return len(self.files)

    class Plain(Files):
        def __getitem__(self, index):
            with open(tmp_path / "reads", "a") as reads:
                reads.write(str(index))
            return self.files[index] == "", self.labels[index]

    class Rebinding(Files):
        def __getitem__(self, index):
            index -= 1
            return 0, self.labels[index]

    class Computing(Files):
        def __getitem__(self, index):
            return 0, self.labels[index - 1]

    class Inheriting(Plain):
        def __getitem__(self, index):
            return super().__getitem__(index - 1)

    class Retrying(Files):
        def __getitem__(self, index):
            return self[0] if index == 1 else (0, self.labels[index])

    assert audited(Plain()) == [(0, "0.png")]
    assert (tmp_path / "reads").read_text() == "012"
    for kind in (Rebinding, Computing, Inheriting, Retrying):
        assert audited(kind())[-1] == (1, "0.png"), kind


@settings(max_examples=15)
@given(st.sets(st.integers(0, SIZE - 1), min_size=1), st.integers(0, 99))
def test_an_audit_gives_each_bad_sample_its_own_file_in_any_order(bad, seed):
    order = random.Random(seed).sample(range(SIZE), SIZE)
    found = audited(Listed(lambda self, i: at(self, order[i]), bad))
    assert found == [(index, f"masks/{row}.png") for index, row in enumerate(order) if row in bad]
