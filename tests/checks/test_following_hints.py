"""Trains on faulty data, does what the hint says, and checks that the program is then right."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import flat, needs, sanitizes
from torch import nn
from torch.utils.data import DataLoader

import gpuguard
from gpuguard import OutOfRangeError


def error_of(action):
    with pytest.raises(OutOfRangeError) as caught:
        action()
    return caught.value


def paste(function, error, dataset):
    """Run the call that the message shows, which must be on one line."""
    call = re.search(rf"gpuguard\.{function}\(.*?\)", str(error))[0]
    return eval(call, {"gpuguard": gpuguard, "dataset": dataset})


def pairs(labels):
    return [(torch.zeros(1), label) for label in labels]


def with_one(label, at=417, num_classes=3, size=500):
    return pairs(label if index == at else index % num_classes for index in range(size))


def train(dataset, num_classes, batch_size=10, shift=0):
    """Return the labels that were trained on."""
    trained = []
    for _, labels in DataLoader(dataset, batch_size):
        labels = labels + shift
        F.cross_entropy(torch.zeros(len(labels), num_classes, *labels.shape[1:]), labels)
        trained += labels.tolist()
    return trained


# One bad sample


@pytest.mark.parametrize("label", [4, 7, -1, 255, 2**40])
def test_the_skip_bad_call_of_a_hint_leaves_out_the_one_bad_sample(label):
    gpuguard.install(checks="all")
    dataset = with_one(label)
    error = error_of(lambda: train(dataset, 3))
    assert "gpuguard.skip_bad(dataset, 3, key=1, training=True)" in error.hint
    trained = train(paste("skip_bad", error, dataset), 3)
    assert trained[:417] + trained[418:] == [index % 3 for index in range(500) if index != 417]


def test_the_calls_have_the_losss_ignore_index_and_the_samples_key():
    gpuguard.install(checks="all")
    dataset = [{"id": index, "seg": torch.tensor([[index % 19, 255], [3, 4]]), "label": 99} for index in range(200)]
    dataset[137]["seg"][1] = 38

    def segment(dataset):
        for batch in DataLoader(dataset, 4):
            F.cross_entropy(torch.zeros(4, 19, 2, 2), batch["seg"], ignore_index=255)

    error = error_of(lambda: segment(dataset))
    assert error.hint == (
        "Few values are bad and 34 earlier batches were clean, so look at this sample first. If 38 is a real class, "
        "the head is too small. gpuguard.audit(dataset, 19, key='seg', ignore_index=255) tells which. To leave such "
        "samples out, use gpuguard.skip_bad(dataset, 19, key='seg', ignore_index=255, training=True) as the dataset. "
        "For validation data, pass training=False."
    )
    assert [bad.sample for bad in paste("audit", error, dataset).bad] == [137]
    skipping = paste("skip_bad", error, dataset)
    segment(skipping)
    assert [index for index in range(200) if skipping[index]["id"] != index] == [137]


def test_the_call_for_a_validation_loop_counts_no_sample_twice():
    gpuguard.install()
    dataset, validate = with_one(7), torch.no_grad()(train)
    error = error_of(lambda: validate(dataset, 3))
    assert validate(paste("skip_bad", error, dataset), 3) == [index % 3 for index in range(500) if index != 417]


@pytest.mark.parametrize("model", ["embedding", "smoothing", "columns"])
def test_other_operators_get_the_skip_bad_call_too(model):
    gpuguard.install(checks="all")
    step = {
        "embedding": lambda batch: F.embedding(batch["input_ids"], torch.zeros(50, 1)),
        "smoothing": lambda batch: torch.zeros(8, 5).gather(1, batch["labels"][:, None]),
        "columns": lambda batch: torch.zeros(2, 5)[:, batch["labels"]],
    }[model]
    dataset = [{"input_ids": torch.tensor([7, index % 50, 3]), "labels": index % 5} for index in range(200)]
    dataset[137] = {"input_ids": torch.tensor([7, 900, 3]), "labels": 44}

    def run(dataset):
        return len([step(batch) for batch in DataLoader(dataset, 8)])

    error = error_of(lambda: run(dataset))
    assert error.sample == 137
    assert run(paste("skip_bad", error, dataset)) == 25


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["strict", pytest.param("deferred", marks=sanitizes)])
def test_a_padding_collate_function_on_the_gpu(mode):
    gpuguard.install(mode=mode)
    dataset = [([1] * (1 + index % 3), 44 if index == 57 else index % 5) for index in range(80)]

    def pad(samples):
        texts, labels = zip(*samples, strict=True)
        return torch.tensor(labels), nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts])

    def classify(dataset):
        for labels, _ in DataLoader(dataset, 8, collate_fn=pad):
            F.cross_entropy(torch.zeros(8, 5, device="cuda", requires_grad=True), labels.cuda()).backward()

    error = error_of(lambda: classify(dataset))
    assert "7 earlier batches were clean" in error.hint and "Unless a sample is (input, label)" in error.hint
    classify(paste("skip_bad", error, dataset))


# Where skipping would drop good data


@pytest.mark.parametrize(("per_class", "batch_size"), [(100, 1), (100, 10), (109, 10), (103, 10)])
def test_a_class_that_comes_late_in_sorted_data_is_not_skipped(per_class, batch_size):
    gpuguard.install(checks="all")
    dataset = pairs(index // per_class for index in range(4 * per_class))
    error = error_of(lambda: train(dataset, 3, batch_size))
    assert "comes late" in error.hint and "skip_bad" not in error.hint
    assert "needs num_classes=4" in flat(paste("audit", error, dataset))
    assert set(train(dataset, 4)) == {0, 1, 2, 3}


def test_labels_from_1_are_not_skipped_although_many_batches_pass_before_the_last_class():
    gpuguard.install(checks="all")
    labels = [1 + 7 * (index + 1) % 300 for index in range(900)]
    error = error_of(lambda: train(pairs(labels), 300, batch_size=4))
    assert error.sample > 200
    assert "labels start at 1" in error.hint and "skip_bad" not in error.hint
    assert "The labels start at 1" in flat(paste("audit", error, pairs(labels)))
    assert set(train(pairs(label - 1 for label in labels), 300)) == set(range(300))


def test_a_late_class_after_a_gap_in_sorted_labels_is_not_skipped():
    gpuguard.install(checks="all")
    dataset = pairs(label for label in (0, 1, 2, 5) for _ in range(102))
    assert "skip_bad" not in error_of(lambda: train(dataset, 3)).hint


def test_one_label_just_past_the_end_is_left_to_the_audit():
    gpuguard.install(checks="all")
    error = error_of(lambda: train(with_one(3), 3))
    assert "look at this batch's data first" in error.hint and "skip_bad" not in error.hint
    assert [bad.sample for bad in paste("audit", error, with_one(3)).bad] == [417]


def test_a_bad_sample_in_the_first_batches_is_too_early_to_tell():
    gpuguard.install(checks="all")
    assert "skip_bad" not in error_of(lambda: train(with_one(7, at=23), 3)).hint


def test_a_rare_foreground_of_255_is_not_skipped():
    gpuguard.install(checks="all")
    masks = [torch.tensor([[0, 0], [0, 255 if index == 137 else 0]]) for index in range(200)]
    hint = error_of(lambda: train(pairs(masks), 2)).hint
    assert "Map 255 to 1" in hint and "skip_bad" not in hint and "ignore_index" not in hint


def test_a_loop_that_subtracts_1_is_told_what_the_sample_holds():
    gpuguard.install(checks="all")
    labels = [11 if index == 417 else 1 + index % 10 for index in range(500)]
    error = error_of(lambda: train(pairs(labels), 10, shift=-1))
    assert "holds 11; the program subtracted 1" in flat(error) and "correct the sample" in error.hint
    assert "skip_bad" not in error.hint
    labels[error.sample] = 1
    assert set(train(pairs(labels), 10, shift=-1)) == set(range(10))


@needs("torchvision")
def test_a_notebooks_checkpoints_in_an_image_folder(tmp_path):
    from PIL import Image
    from torchvision.datasets import ImageFolder

    gpuguard.install(checks="all")
    for name in (".ipynb_checkpoints", "cat", "dog", "fox"):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(12):
            Image.new("RGB", (1, 1)).save(tmp_path / "data" / name / f"{number}.png")

    def load():
        return ImageFolder(tmp_path / "data", transform=lambda image: torch.zeros(1))

    hint = error_of(lambda: train(load(), 3, batch_size=4)).hint
    assert hint == (
        "The samples are not at fault. dataset.classes has 4 names: '.ipynb_checkpoints', 'cat', 'dog', 'fox'. "
        "'.ipynb_checkpoints' is a folder that is no class, but it takes up a label. Move it out of the dataset's "
        "folder, and build the dataset again."
    )
    assert flat(gpuguard.audit(load(), 3)).endswith(f"conclusion {hint}")
    (tmp_path / "data" / ".ipynb_checkpoints").rename(tmp_path / "checkpoints")
    assert train(load(), 3) == [0] * 12 + [1] * 12 + [2] * 12


# The count of earlier batches


def counted(error):
    count = re.search(r"([\d,]+) earlier batches", error.hint)
    return count and int(count[1])


def test_a_loss_that_runs_once_for_each_row_counts_batches():
    gpuguard.install(checks="all")

    def train_by_row(dataset, batch_size):
        for _, labels in DataLoader(dataset, batch_size):
            for label in labels:
                F.cross_entropy(torch.zeros(1, 3), label[None])

    assert counted(error_of(lambda: train_by_row(with_one(77, at=611, size=700), 2))) in (305, None)
    first_batch = error_of(lambda: train_by_row(with_one(78, at=40), 64))
    assert counted(first_batch) is None and "skip_bad" not in first_batch.hint


def test_earlier_runs_of_the_same_line_are_not_counted():
    gpuguard.install(checks="all")
    train(with_one(0), 3)
    counts = [counted(error_of(lambda: train(with_one(7, at=85), 3))) for _ in range(3)]
    assert counts == [8, None, None]


def test_batches_that_the_loss_never_saw_or_refused_are_not_called_clean():
    gpuguard.install(checks="all")
    dataset = with_one(7)
    dataset[450] = (torch.zeros(1), 8)
    loader = DataLoader(dataset, 10)

    def errors():
        for _, labels in loader:
            try:
                F.cross_entropy(torch.zeros(10, 3), labels)
            except OutOfRangeError as error:
                yield error

    assert len(list(loader)) == 50  # A script may read its data once, to compute the mean.
    assert [counted(error) for error in errors()] == [None, None]


def test_a_refused_batch_is_not_called_clean_by_a_line_that_runs_for_each_head():
    gpuguard.install(checks="all")
    dataset = with_one(7, at=15)
    dataset[417] = (torch.zeros(1), 8)

    def errors():
        for _, labels in DataLoader(dataset, 10):
            for _head in range(4):
                try:
                    F.cross_entropy(torch.zeros(10, 3), labels)
                except OutOfRangeError as error:
                    yield error
                    break

    assert [counted(error) for error in errors()] == [None, None]


@pytest.mark.gpu
@sanitizes
def test_calls_after_a_deferred_one_are_not_called_earlier():
    gpuguard.install(mode="deferred")
    logits = torch.zeros(8, 3, device="cuda", requires_grad=True)
    losses = [F.cross_entropy(logits, torch.tensor([0] * 7 + [label], device="cuda")) for label in [9] + [1] * 11]
    assert "clean" not in error_of(sum(losses).backward).hint


def test_without_a_loader_no_count_is_given():
    gpuguard.install(checks="all")
    error = error_of(lambda: [F.cross_entropy(torch.zeros(2, 3), torch.tensor([0, label])) for label in [1] * 9 + [7]])
    assert "earlier calls were clean" in error.hint and "skip_bad" not in error.hint


# x[index], which accepts negative indices


def look_up(dataset):
    """Return the indices that were used."""
    return [index for _, batch in DataLoader(dataset, 10) for index in torch.arange(3)[batch].tolist()]


@pytest.mark.parametrize("lowest", [-1, -2])
def test_skipping_is_not_advised_where_other_indices_count_from_the_end(lowest):
    gpuguard.install(checks="all")
    error = error_of(lambda: look_up(pairs(57 if index == 417 else index % 3 + lowest for index in range(500))))
    assert error.sample == 417 and "skip_bad" not in error.hint
