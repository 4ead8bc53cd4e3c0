"""`skip_bad(training=False)` gives each good sample once."""

import copy
import pickle

import pytest
import torch
from bad_datasets import NAN, Files, skipped
from helpers import needs
from torch.utils.data import ChainDataset, DataLoader, StackDataset, Subset, TensorDataset

import gpuguard

GOOD = [index for index in range(50) if index not in (7, 8, 49)]


@pytest.mark.parametrize("workers", [0, 2])
def test_it_holds_each_good_sample_once(workers):
    dataset = gpuguard.skip_bad(Files(50, {7: 38, 8: OSError(), 49: NAN}), 3, training=False, num_workers=workers)
    for same in (dataset, copy.copy(dataset), copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        assert len(same) == 47 and same.indices == GOOD
        assert torch.cat([indices for indices, _ in DataLoader(same, 8, num_workers=workers)]).tolist() == GOOD
    assert [(each.sample, each.value, each.dataset) for each in skipped()] == [
        (index, value, "Files (length 50)") for index, value in [(7, 38), (8, None), (49, None)]
    ]
    assert skipped()[0].message.startswith("skip_bad left out dataset[7]")


def test_after_two_calls_the_indices_are_those_of_the_original():
    rows = [{"row": row, "ids": 99 if row == 3 else 0, "label": 38 if row == 7 else 0} for row in range(10)]
    dataset = gpuguard.skip_bad(gpuguard.skip_bad(rows, 50, key="ids", training=False), 3, training=False)
    assert dataset.dataset is rows and dataset.indices == [each["row"] for each in dataset] == [0, 1, 2, 4, 5, 6, 8, 9]


def test_allow_nan_keeps_what_is_not_finite():
    raw = [(NAN, 0), (torch.inf, 1), (NAN, 38), (0.0, 2)]
    assert gpuguard.skip_bad(raw, 3, training=False).indices == [3]
    assert gpuguard.skip_bad(raw, 3, training=False, allow_nan=True).indices == [0, 1, 3]


def test_it_passes_on_nothing_that_is_out_of_step():
    class Listed(Files):
        def path_of(self, index):
            return self.paths[index]

        def all_paths(self):
            return list(self.paths)

        def set_epoch(self, epoch):
            self.epoch = epoch

    raw = Listed(20, {7: 38})
    dataset = gpuguard.skip_bad(raw, 3, training=False)
    dataset.transform = "crop"
    dataset.set_epoch(3)
    copy.copy(dataset).transform = "flip"
    assert (dataset.classes, raw.transform, raw.epoch, dataset.collate([1])) == (raw.classes, "crop", 3, [1])
    table = gpuguard.skip_bad(TensorDataset(torch.zeros(3), torch.tensor([0, 9, 0])), 3, training=False)
    for use in (
        lambda: dataset.paths,
        lambda: dataset.path_of(9),
        dataset.all_paths,
        dataset.split,
        lambda: table.tensors,
    ):
        with pytest.raises(AttributeError, match=r"out of step.*\.indices\[i\]"):
            use()
    assert gpuguard.skip_bad(Listed(20), 3, training=False).paths == raw.paths


def test_it_refuses_a_dataset_that_repeats_samples():
    for_training = gpuguard.skip_bad(Files(20, {7: 38}), 3, training=True)
    stream = gpuguard.skip_bad(iter([0]), 3, training=True)
    for dataset in (Subset(for_training, range(10)), StackDataset(image=for_training), stream, ChainDataset([stream])):
        with pytest.raises(ValueError, match="Split the original dataset first"):
            gpuguard.skip_bad(dataset, 3, training=False)
    assert list(gpuguard.skip_bad(gpuguard.skip_bad(iter([0, 9]), training=False), 3, training=False)) == [0]


def test_it_stops_at_a_long_run_or_if_nothing_is_left():
    with pytest.raises(RuntimeError, match="100 bad samples in a row"):
        gpuguard.skip_bad(Files(300, dict.fromkeys(range(100, 200), 38)), 3, training=False, limit=1)
    with pytest.raises(RuntimeError, match="no good sample"):
        gpuguard.skip_bad([38], 3, training=False)
    assert not skipped()


@needs("datasets")
@pytest.mark.slow
def test_a_hugging_face_dataset_stays_one_and_no_file_is_written(tmp_path):
    import datasets

    labels = [index % 3 if index in GOOD else 38 for index in range(50)]
    datasets.Dataset.from_dict({"id": range(50), "label": labels}).save_to_disk(tmp_path)
    raw, files = datasets.load_from_disk(tmp_path), set(tmp_path.iterdir())
    dataset = gpuguard.skip_bad(raw, 3, training=False)
    assert type(dataset) is datasets.Dataset and dataset.indices == list(dataset["id"]) == GOOD
    assert set(tmp_path.iterdir()) == files and not hasattr(raw, "indices")
    assert not any(hasattr(other, "indices") for other in (dataset.select([3, 1]), dataset.shuffle(seed=0)))
    assert skipped()[0].message == "skip_bad left out dataset[7], id 7: label 38"
    twice = gpuguard.skip_bad(dataset, 45, key="id", training=False)
    assert twice.indices == list(twice["id"]) == GOOD[:-4]
