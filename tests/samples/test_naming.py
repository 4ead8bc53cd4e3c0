"""Which sample the record of batches names for a bad value."""

import pathlib
import random
import socket

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import needs
from recorded import Computed, ahead, error_for, index_of, indices, is_bad, labelled, labels_of, row_of, trace
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

import gpuguard
from gpuguard._record.recorded_fields import Field

late_or_not = pytest.mark.parametrize("late", [False, True], ids=["with the tensor", "late"])


def start():
    gpuguard.install()
    torch.manual_seed(0)
    random.seed(0)


def by_label(samples):
    """A collate function that reorders its samples."""
    return default_collate(sorted(samples, key=lambda sample: -int(sample[1])))


@pytest.mark.parametrize("collate", [None, by_label])
def test_samplers_and_workers(collate):
    start()
    dataset = labelled(90, {37: 38})
    batches = BatchSampler(RandomSampler(dataset), 8, False)
    options = [
        {"batch_size": 8, "shuffle": True},
        {"batch_size": 8, "shuffle": True, "num_workers": 2},
        {"batch_size": 8, "shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"batch_size": 8, "sampler": DistributedSampler(dataset, 2, 1, shuffle=False)},
        {"batch_size": 8, "sampler": torch.randperm(90)},
        {"batch_sampler": batches},
        {"batch_sampler": np.arange(90).reshape(9, 10)},
        {"batch_sampler": torch.arange(90).split(7)},
        {"batch_sampler": [range(start, start + 9) for start in range(0, 90, 9)]},
        {"batch_sampler": [[0, 1], (2, 37, 4, 3), [5, np.int64(6)]]},
    ]
    if hasattr(DataLoader(dataset), "in_order"):
        options.append({"batch_size": 8, "num_workers": 2, "in_order": False})
    if not collate:
        options += [{"batch_size": None, "sampler": batches}]
    for option in options:
        loader = DataLoader(dataset, collate_fn=collate, **option)
        next(iter(loader))  # An epoch that is broken off leaves batches on their way.
        assert [indices(labels_of(loader)) for _ in range(2)] == [[37], [37]], option


def test_what_workers_have_only_prefetched_is_no_suspect():
    start()
    assert indices(labels_of(DataLoader(labelled(80, {33: 38, 37: 38, 41: 38}), 4, num_workers=2))) == [33, 37, 41]


def trained_on(batches):
    for batch in batches:
        yield batch
        torch.ones((), requires_grad=True).backward()


@pytest.mark.parametrize("batch_size", [1, None])
def test_one_equal_number_makes_a_sample_only_a_candidate(batch_size):
    start()
    loader = DataLoader(labelled(40, {3: 38, 21: 38}), batch_size)
    samples = [trace(labels) for labels in trained_on(labels_of(loader)) if is_bad(labels).any()]
    assert [(index_of(sample), sample.candidates[0]) for sample in samples] == [(None, 3), (None, 21)]
    assert samples[1].describe().startswith("perhaps dataset[21]")
    # `tolerate` must still know it in the next epoch.
    again = [trace(labels).identity for labels in trained_on(labels_of(loader)) if is_bad(labels).any()]
    assert again == [sample.identity for sample in samples] and len(set(again)) == 2


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_a_wrong_entry_in_a_table_of_labels_blames_no_sample(batch_size):
    """Raw id 7 becomes 11, and other samples hold 11 as their raw id."""
    table = torch.tensor([0, 1, 2, 3, 4, 5, 6, 11, 8, 9, 7, 0])
    start()
    raw = torch.randint(12, (200,))
    loader = DataLoader(TensorDataset(torch.arange(200), raw), batch_size)
    for numbers, labels in loader:
        if 7 in labels:
            facts = trace(table[labels]).facts()
            assert facts["sample"] is None and int(numbers[labels == 7][0]) in facts["candidates"]
            assert facts["dataset"] == "TensorDataset (length 200)"


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("others", [[3, 5], range(8, 70)], ids=["few", "many"])
def test_a_table_that_swaps_two_ids_blames_no_sample(others, is_shuffled):
    """The loss is given just the batch's own values."""
    table = torch.arange(101)
    table[7], table[100] = 100, 7
    start()
    labels = next(iter(DataLoader([7, 100, *others], 64)))
    facts = trace(table[labels.flip(0) if is_shuffled else labels], 100).facts()
    assert facts["sample"] is None and 0 in facts["candidates"]


def test_a_label_just_past_the_range_is_only_likely_once_the_order_is_lost():
    start()
    loader = DataLoader(labelled(200, {137: 10}), 8)
    (sample,) = [trace(y.flip(0)) for y in trained_on(labels_of(loader)) if is_bad(y).any()]
    assert index_of(sample) is None and sample.describe().startswith("perhaps dataset[137]")


@pytest.mark.parametrize(("fetched", "expected"), [(1, range(60, 64)), (4, range(48, 64))])
def test_the_candidates_are_the_batches_in_flight(fetched, expected):
    start()
    training, validation = (DataLoader(labelled(size, {}), 4) for size in (64, 8))
    list(validation)
    *_, sample = [trace(labels * 0 + 38) for labels in trained_on(ahead(labels_of(training), fetched))]
    assert not sample.describe() and sorted(sample.candidates) == list(expected)


def test_a_validation_that_fills_the_record_leaves_the_count_of_earlier_batches():
    start()
    loader = DataLoader(labelled(200, {137: 38}), 8)
    training = trained_on(labels_of(loader))
    fetched = [next(training) for _ in range(18)][-1]
    list(DataLoader(labelled(600, {}, 1)))
    assert index_of(trace(fetched)) is None
    (sample,) = [trace(labels) for labels in trained_on(labels_of(loader)) if 38 in labels]
    assert (index_of(sample), sample.earlier_batches) == (137, 18 + 17)


def test_many_loaders_in_one_step():
    start()
    loaders = [DataLoader(labelled(64, {} if task else {37: 38}, task), 8) for task in range(20)]
    assert indices(labels for batches in zip(*loaders, strict=True) for _, labels in batches) == [37]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_that_goes_on_after_a_failed_batch(workers):
    start()
    data = labelled(40, {30: 38})
    iterator = iter(DataLoader(Computed(40, lambda i: 1 / 0 if i == 9 else data[i]), 4, num_workers=workers))
    named = []
    for _ in range(10):
        try:
            named += indices([next(iterator)[1]])
        except ZeroDivisionError:
            named.append("failed")
    assert named == ["failed", 30]


def test_a_list_is_traced_after_its_iterator_has_ended():
    start()
    loader = DataLoader([(0, 38 if index == 5 else index % 9) for index in range(256)], 4)
    assert indices(list(labels_of(loader))) == [5]


def test_an_iterator_from_before_install():
    iterator = labels_of(DataLoader(labelled(64, {41: 38}), 4, num_workers=1))
    next(iterator)
    start()
    assert indices(iterator) == [41]


def texts(bad):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 50, (12 + index % 7,), generator=generator) for index in range(40)]
    for index in bad:
        rows[index][5] = 77
    return rows


def masked(ids):
    return ids.where((torch.rand(ids.shape) > 0.15) | (ids == 77), 49)


COLLATE_TOKENS = {
    "padded": lambda rows: pad_sequence(rows, True, -100),
    "padded on the left": lambda rows: pad_sequence([row.flip(0) for row in rows], True).flip(1),
    "sorted": lambda rows: pad_sequence(sorted(rows, key=len, reverse=True), True),
    "cut": lambda rows: pad_sequence([row[:14] for row in rows], True),
    "masked": lambda rows: masked(pad_sequence(rows, True)),
    "mostly ignored": lambda rows: (ids := pad_sequence(rows, True, -100)).where((ids % 4 == 0) | (ids == 77), -100),
    "time first": pad_sequence,
    "joined": torch.cat,
}
USE_TOKENS = {
    "whole": lambda ids: ids,
    "shifted": lambda ids: ids[..., 1:].reshape(-1),
    "without the last": lambda ids: ids[..., :-1],
    "padded and shifted": lambda ids: F.pad(ids, (0, 1), value=-100)[..., 1:].reshape(-1),
    "masked": masked,
}


@late_or_not
@pytest.mark.parametrize("collate", COLLATE_TOKENS)
def test_tokens(collate, late):
    dataset = [{"meta": {"number": index + 60}, "text": {"ids": row.tolist()}} for index, row in enumerate(texts([22]))]
    for name, use in USE_TOKENS.items():
        gpuguard.uninstall()
        start()
        loader = DataLoader(
            dataset,
            4,
            collate_fn=lambda batch: COLLATE_TOKENS[collate]([torch.tensor(s["text"]["ids"]) for s in batch]),
        )
        (sample,) = [trace(use(ids), 50, late=late) for ids in ahead(loader, 64) if is_bad(ids, 50).any()]
        # Without the tensor, nothing shows where joined tokens were cut.
        is_lost = late and collate == "joined" and name not in ("whole", "masked")
        assert sample.index == 22 and (sample.is_fact or is_lost), (name, sample)


@pytest.mark.parametrize("has_inputs", [False, True])
def test_the_same_label_in_two_samples_under_a_collate_function(has_inputs):
    start()
    rows = [(torch.rand(3) if has_inputs else 0, label) for _, label in labelled(16, {3: 38, 9: 38})]
    sample = trace(next(labels_of(DataLoader(rows, 16, collate_fn=by_label))))
    if has_inputs:
        assert index_of(sample) == 3 and [bad.index for bad in sample.all_bad] == [3, 9]
    else:
        assert (index_of(sample), sample.candidates, sample.all_bad) == (None, (3, 9), ())


def test_the_work_for_a_streams_many_bad_values_grows_no_faster_than_the_batch(monkeypatch):
    def reads(size):
        class Rows(IterableDataset):
            def __iter__(self):
                return ((f"{index}.png", 1 + index % 10) for index in range(size))

        gpuguard.uninstall()
        start()
        labels = next(labels_of(DataLoader(Rows(), size)))
        calls.clear()
        assert len(trace(labels).all_bad) == size // 10
        return len(calls)

    calls = []
    texts = Field.texts
    monkeypatch.setattr(Field, "texts", lambda field: calls.append(1) or texts(field))
    assert reads(200) <= 2.2 * reads(100)


def test_the_same_token_in_several_samples():
    start()
    loader = DataLoader(texts([5, 6, 22, 31]), 4, collate_fn=COLLATE_TOKENS["padded"])
    assert indices((ids[:, 1:].flatten() for ids in ahead(loader, 64)), 50) == [5, 22, 31]


def test_a_collate_function_that_tokenizes_gives_only_the_batch():
    start()
    words = [{"text": "bc" * (1 + index * 5 % 7) + "z" * (index == 22) + "b"} for index in range(40)]

    def collate(batch):
        return pad_sequence([torch.tensor([ord(c) - 97 for c in sample["text"]]) for sample in batch], True)

    (sample,) = [trace(ids) for ids in DataLoader(words, 4, collate_fn=collate) if is_bad(ids).any()]
    assert (index_of(sample), sample.candidates) == (None, (20, 21, 22, 23))


def test_flattened_labels_whose_first_tokens_are_ignored():
    start()

    def flatten(rows):
        return torch.cat([row.index_fill(0, torch.tensor([0]), -100) for row in rows])[None]

    assert indices(DataLoader(texts([21]), 4, collate_fn=flatten), 50) == [21]
    gpuguard.uninstall()
    start()
    (sample,) = [trace(ids, 50) for ids in DataLoader(texts([21, 22]), 4, collate_fn=flatten) if 77 in ids]
    assert (index_of(sample), sample.candidates) == (None, (21, 22))


@pytest.mark.parametrize("join", [torch.cat, pad_sequence], ids=["joined", "time first"])
def test_a_tokens_place_is_not_taken_for_a_row(join):
    """The labels show that the rows are in order, but a token's row in these is its place in time."""
    start()
    dataset = [(index, "bcdefzbcdef" if index == 3 else "bcd" * (3 + index % 3)) for index in range(8)]

    def collate(batch):
        ids = [torch.tensor([ord(letter) - 97 for letter in text]) for _, text in batch]
        return torch.tensor([label for label, _ in batch]), join(ids)

    sample = trace(next(labels_of(DataLoader(dataset, 8, collate_fn=collate))))
    assert sample[:2] == ("one of these indices of the dataset: 0, 1, 2, 3, 4, 5, 6, 7", None)


@pytest.mark.parametrize("layout", ["packed", "time first"])
def test_tokens_in_as_many_rows_as_samples_are_not_taken_for_one_row_each(layout):
    start()
    words = ["bcdz", "cd", "de", "ef"] if layout == "time first" else ["bcdefghz", "cd", "de", "efg"]

    def collate(batch):
        ids = [torch.tensor([ord(letter) - 97 for letter in text]) for _, text in batch]
        packed = torch.cat([*ids, torch.zeros(1, dtype=torch.int64)])
        tokens = packed.view(4, 4).roll(-1, 1) if layout == "packed" else pad_sequence(ids).roll(1, 1)
        return torch.tensor([label for label, _ in batch]), tokens

    sample = trace(next(labels_of(DataLoader(list(enumerate(words)), 4, collate_fn=collate))))
    assert sample[:2] == ("one of dataset[0], dataset[1], dataset[2], dataset[3]", None)


def test_a_samples_label_is_not_taken_for_the_source_of_a_few_tokens():
    start()
    dataset = [(1, "1 38 5"), (2, "2 6"), (38, "7")]
    loader = DataLoader(
        dataset, 3, collate_fn=lambda batch: torch.tensor([int(w) for _, s in batch for w in s.split()])
    )
    assert trace(next(iter(loader)))[:2] == ("one of dataset[0], dataset[1], dataset[2]", None)


def test_an_objects_place_is_not_taken_for_a_row():
    """Four images happen to have four objects, and the collate function looks their classes up by name."""
    start()
    dataset = list(enumerate([["cat", "cat", "emu"], ["cat"], [], []]))

    def collate(batch):
        classes = [{"cat": 7, "emu": 38}[name] for _, names in batch for name in names]
        return torch.tensor([number for number, _ in batch]), torch.tensor(classes)

    assert trace(next(labels_of(DataLoader(dataset, 4, collate_fn=collate)))).index is None


@pytest.mark.parametrize("size", [2, 8])
def test_samples_and_batches_that_are_lists_of_fields(size):
    start()
    dataset = Computed(96, lambda index: [0.5, torch.rand(3), 38 if index == 36 else index % 10])
    assert indices(labels_of(DataLoader(dataset, size, collate_fn=lambda batch: default_collate(batch)[1:]))) == [36]


@pytest.mark.parametrize("collate", [None, by_label])
def test_where_the_indices_are_unknown_the_batch_and_the_row_are_named(collate):
    class Reversing(torch.utils.data.dataloader._SingleProcessDataLoaderIter):
        def _next_index(self):
            return super()._next_index()[::-1]

    start()
    dataset = labelled(8, {2: 38})
    lazy = DataLoader(dataset, batch_sampler=[iter(range(8))], collate_fn=collate)
    assert trace(next(labels_of(lazy)))[:2] == ("batch 0 of the loader (from 0), row 2", None)
    gpuguard.uninstall()
    start()
    assert indices(labels_of(Reversing(DataLoader(dataset, 8, collate_fn=collate)))) == [None]


@pytest.mark.parametrize("mask", [torch.arange(8) >= 4, [False] * 4 + [True] * 4])
def test_a_mask_that_a_sampler_yields_is_no_list_of_indices(mask):
    start()
    sample = trace(next(labels_of(DataLoader(labelled(8, {5: 38}), batch_size=None, sampler=[mask]))))
    assert sample[:2] == ("batch 0 of the loader (from 0)", None)


def test_long_annotations_do_not_crowd_out_the_labels():
    start()
    annotations = [dict.fromkeys("abcdefghij", 0.5)] * 60
    dataset = [{"annotations": annotations, "labels": torch.tensor([1, 38 if n == 13 else 2])} for n in range(16)]
    targets = next(iter(loader := DataLoader(dataset, 16, collate_fn=list)))
    assert trace(torch.cat([target["labels"] for target in targets])).index == 13 and loader


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate", [None, by_label])
@pytest.mark.parametrize("size", [40, 200_000])
def test_a_batch_that_skip_bad_has_refilled(size, collate, workers):
    """It lets 38 through, so each of the batch's good samples in turn is the one that the loss refuses."""
    start()
    asked = list(range(size - 4, size))
    for culprit in asked[1:]:
        labels = {asked[0]: 500, culprit: 38}
        data = Computed(size, lambda index, labels=labels: (0, labels.get(index, index % 10)))
        dataset = gpuguard.skip_bad(data, 50, key=1, training=True)
        loader = DataLoader(dataset, batch_sampler=[asked], collate_fn=collate, num_workers=workers)
        sample = trace(next(labels_of(loader)))
        assert index_of(sample) == culprit and [bad.index for bad in sample.all_bad] == [culprit]


def test_padding_that_the_collate_function_made_names_no_sample():
    start()
    assert trace(next(iter(DataLoader(texts([]), 4, collate_fn=lambda rows: pad_sequence(rows, True, -1)))), 50) is None


def test_where_only_the_batch_is_known_its_indices_are_listed():
    start()
    names = ["cat", "dog", "emu"]
    dataset = [{"name": names[2 if index == 21 else index % 2]} for index in range(40)]
    codes = {"cat": 0, "dog": 1, "emu": 38}
    loader = DataLoader(dataset, 8, collate_fn=lambda batch: (0, torch.tensor([codes[s["name"]] for s in batch])))
    (error,) = [error_for(labels) for labels in labels_of(loader) if is_bad(labels).any()]
    assert (error.sample, row_of(error)) == (
        None,
        "one of these indices of the dataset: 16, 17, 18, 19, 20, 21, 22, 23",
    )


@late_or_not
def test_a_value_made_after_loading_names_no_sample(late):
    def sample(index):
        image, features = torch.zeros(3, 4, 4, dtype=torch.uint8), torch.arange(10)
        image[0, 0, 0] = features[0] = 11 * (index == 11)
        return {"id": index, "image": image, "features": features, "height": 11, "label": index % 7}

    start()
    *_, batch = DataLoader(Computed(12, sample), 4)
    batch["label"][3] = 11
    assert index_of(trace(batch["label"], late=late)) is None
    assert not trace(batch["label"] + 20, late=late).describe()
    image, mask = next(iter(DataLoader([(torch.arange(256).reshape(16, 16), torch.zeros(16, 16))])))
    assert not trace(mask.long().masked_fill(image < 9, 255), late=late).describe()


@pytest.mark.parametrize("in_place", [False, True])
def test_labels_from_one(in_place):
    start()
    for stray in (11, 0):
        dataset = labelled(200, {137: stray - 1})
        dataset.tensors[1].add_(1)
        shifted = (labels.sub_(1) if in_place else labels - 1 for labels in labels_of(DataLoader(dataset, 8)))
        (sample,) = [trace(labels) for labels in shifted if is_bad(labels).any()]
        assert sample.text == f"dataset[137], which holds {stray}; the program subtracted 1"
        assert (sample.index, sample.shift, sample.key, sample.earlier_batches) == (137, -1, 1, 17)
        gpuguard.uninstall()
        start()


def test_an_ordinary_label_that_the_loop_moves_out_of_range_names_no_sample():
    start()
    assert set(indices(labels + 1 for labels in labels_of(DataLoader(labelled(200, {}), 8)))) == {None}


def test_another_loaders_sample_is_not_blamed():
    start()
    first, second = (iter(DataLoader(labelled(32, {index: 38}, index), 16)) for index in (3, 9))
    one, two = next(first)[1], next(second)[1]
    assert indices([one, two, torch.cat([two, labelled(4, {}).tensors[1]])]) == [3, 9, 9]
    assert index_of(trace(one.flip(0))) in (3, None)
    late = trace(one, late=True)
    assert index_of(late) is None and set(late.candidates[:2]) == {3, 9}
    clean = next(first)[1]
    clean[9] = 38
    assert index_of(trace(clean)) is None


def test_a_sample_whose_step_is_over_is_not_blamed_again():
    start()
    for index, labels in enumerate(trained_on(labels_of(DataLoader(labelled(36, {9: 38, 17: 38}), 4)))):
        if index in (2, 4):
            assert indices([labels, labels]) == [4 * index + 1] * 2  # Two losses look at one batch.
        if index == 6:
            assert not trace(labels * 0 + 38).describe()


def test_twins_are_listed():
    start()
    loader = DataLoader(Computed(40, lambda index: (0, 38 if index in (3, 11) else index % 4)), 4)
    first, *_ = labels_of(loader)
    sample = trace(first)
    assert (index_of(sample), sample.candidates) == (None, (11, 3))


def test_a_late_finding_in_another_place_is_only_a_perhaps():
    start()
    sample = trace(next(labels_of(DataLoader(labelled(8, {1: 38}), 8))).flip(0), late=True)
    assert index_of(sample) is None and sample.describe().startswith("perhaps dataset[1],")


@pytest.mark.parametrize(("value", "expected"), [(38, 5), (10, None)])
def test_a_late_finding_from_far_behind_a_loop_that_never_waits(value, expected):
    start()
    loader = DataLoader(labelled(200, {5: value}), 16)
    first, *_ = trained_on(labels_of(loader))
    list(DataLoader(labelled(64, {}), 16))
    sample = trace(first, late=True)
    assert index_of(sample) == expected and "dataset[5]" in sample.describe()


def test_labels_that_the_loop_repeats_for_several_crops():
    start()
    batches = trained_on(labels_of(DataLoader(labelled(64, {21: 38}), 8)))
    (sample,) = [trace(labels.repeat_interleave(5)) for labels in batches if 38 in labels]
    assert index_of(sample) is None and sample.describe().startswith("perhaps dataset[21]")


def test_one_column_of_a_table_of_categories():
    start()
    table = torch.stack([torch.randint(size, (64,)) for size in (1000, 10, 50)], 1)
    table[21, 1] = table[18, 0] = 38
    assert indices(rows[:, 1] for rows in DataLoader(table, 8)) == [21]


def test_lists_that_the_default_collate_function_transposes():
    start()
    rows = [{"ids": row[:12].tolist()} for row in texts([22])]
    batches = (torch.stack(batch["ids"], 1) for batch in DataLoader(rows, 4))
    (sample,) = [trace(ids, 50) for ids in batches if 77 in ids]
    assert (index_of(sample), sample.candidates) == (None, (20, 21, 22, 23))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_list_of_dicts_as_detection_gives(workers):
    def sample(index):
        labels = torch.randint(10, (index % 4,), generator=torch.Generator().manual_seed(index))
        labels[1:2] += 38 * (index == 22)
        return torch.rand(3, 8, 8), {"boxes": torch.rand(len(labels), 4), "labels": labels, "image_id": 900 + index}

    start()
    loader = DataLoader(Computed(40, sample), 4, collate_fn=lambda b: tuple(zip(*b, strict=True)), num_workers=workers)
    *_, targets = next(batch for number, batch in enumerate(loader) if number == 5)
    labels = [target["labels"] for target in targets]
    matched_anchors = torch.tensor([1, 1, 0, 1, 0])
    assert indices([torch.cat(labels), labels[2], labels[2][matched_anchors]]) == [22, 22, 22]


def cropped(index, size, crop):
    mask = torch.randint(10, (size // 8, size // 8), generator=torch.Generator().manual_seed(index))
    mask = mask.repeat_interleave(8, 0).repeat_interleave(8, 1)
    if index == 21:
        mask[size // 2 - 2 : size // 2 + 2, 8:-8] = 38
    top, left = random.randrange(size - crop), np.random.randint(size - crop)
    top = size // 2 - crop // 2 if index == 21 else top
    return torch.rand(3, crop, crop), mask[top : top + crop, left : left + crop]


def padded_and_reversed(samples):
    images, masks = default_collate(samples[::-1])
    return F.pad(images, (0, 5, 0, 3)), F.pad(masks, (0, 5, 0, 3), value=-100)


@late_or_not
@pytest.mark.parametrize("crop", [16, 128], ids=["small", "large"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"collate_fn": padded_and_reversed}], ids=["plain", "workers", "padded"]
)
def test_a_mask_under_a_random_crop(crop, options, late):
    start()
    loader = DataLoader(Computed(40, lambda index: cropped(index, 160, crop)), 4, shuffle=True, **options)
    assert indices(ahead(labels_of(loader), 2), late=late) == [21]


def test_a_mask_that_the_model_resizes():
    start()
    loader = DataLoader(Computed(40, lambda index: cropped(index, 160, 128)), 4)
    assert indices(masks[:, ::2, ::2] for masks in labels_of(loader)) == [21]


def test_a_large_mask_that_the_program_changes_in_place_blames_no_sample():
    start()
    loader = DataLoader(Computed(4, lambda index: cropped(index, 160, 128)), 4)
    masks = next(labels_of(loader))
    masks[2, 5, 5] = 38
    assert index_of(trace(masks)) is None


def test_a_large_mask_that_was_fetched_far_ahead():
    start()
    loader = DataLoader(Computed(80, lambda index: cropped(index, 160, 128)), 4)
    assert indices(list(labels_of(loader))) == [21]


@pytest.mark.parametrize("size", [4, 128])
def test_soft_targets(size):
    start()
    masks = torch.rand(20, size, size, dtype=torch.float64)
    masks[7, 1, 1], masks[13, 0, 0] = 255, torch.nan
    named = []
    for _, targets in DataLoader(TensorDataset(torch.zeros(20, 3, size, size), masks), 4):
        try:
            F.binary_cross_entropy(torch.rand(targets.shape), targets.float())
        except gpuguard.OutOfRangeError as error:
            named.append(error.sample)
    assert named == [7, 13]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16])
def test_a_large_mask_beside_images_in_bytes(dtype):
    start()
    masks = torch.zeros(4, 200, 200).index_put((torch.tensor(2),) * 3, torch.tensor(38.0)).to(dtype)
    loader = DataLoader(TensorDataset(torch.zeros(4, 3, 200, 200, dtype=torch.uint8), masks), 4)
    assert indices(masks.long() for masks in labels_of(loader)) == [2]


def test_a_dataset_that_can_be_read_only_once():
    start()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(bytes(38 if index == 137 else index % 10 for index in range(512)))
        assert indices(labels_of(DataLoader(Computed(512, lambda _: (0, ours.recv(1)[0])), 256))) == [137]


class Stream(IterableDataset):
    """Its workers have shares of unequal length."""

    def __iter__(self):
        worker = get_worker_info()
        numbers = range(40) if not worker else [range(8), range(8, 40)][worker.id]
        return ({"id": f"doc-{n}", "path": f"rows/{n}.npy", "label": 38 if n == 29 else n % 10} for n in numbers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("order", [None, reversed])
def test_a_stream_gives_the_batch_the_row_and_the_id(workers, order):
    start()
    collate = order and (lambda batch: {"label": torch.tensor([sample["label"] for sample in order(batch)])})
    loader = DataLoader(Stream(), 4, num_workers=workers, collate_fn=collate)
    (error,) = [error_for(batch["label"]) for batch in loader if is_bad(batch["label"]).any()]
    assert row_of(error) == "batch 7 of an iterable dataset (from 0), row 1, id doc-29, rows/29.npy"
    assert (error.sample, error.source) == (None, "rows/29.npy")


@pytest.mark.parametrize("collate", [None, by_label])
@pytest.mark.parametrize("is_listed", [False, True])
def test_one_text_that_looks_like_a_file_among_others_that_do_not(collate, is_listed):
    start()
    rows = [("SECRET.png", 38) if index == 5 else (f"word{index}", index) for index in range(8)]
    loader = DataLoader(rows if is_listed else Computed(8, rows.__getitem__), 8, collate_fn=collate)
    error = error_for(next(labels_of(loader)))
    assert (error.sample, error.source) == (5, None) and "SECRET" not in str(error)


@pytest.mark.parametrize("collate", [None, lambda batch: default_collate(batch)])
@pytest.mark.parametrize("name", [0, "data", "input", "target", "source"])
def test_a_text_that_looks_like_a_file_in_a_batch_of_one(name, collate):
    start()
    rows = [{name: "SECRET.png" if index == 5 else f"word{index}", "y": 38 if index == 5 else 1} for index in range(8)]
    for dataset in (rows, Computed(8, rows.__getitem__)):
        (batch,) = DataLoader(dataset, sampler=[5], collate_fn=collate)
        text = str(error_for(batch["y"])) + str(gpuguard.audit(dataset, 10, key="y"))
        assert text.count("dataset[5]") >= 2 and "SECRET" not in text


def test_a_file_is_a_fact_only_if_the_sample_carries_it():
    class Files(Computed):
        def __getitem__(self, index):
            return self.sample(self.paths[index], 38 if index == 2 else 1)

    start()
    for sample, expected in [
        (lambda path, label: (0, label), ("dataset[2], dataset.paths[2] is img (2).png", None)),
        (lambda path, label: (0, label, path), ("dataset[2], img (2).png", "img (2).png")),
    ]:
        dataset = Files(8, sample)
        dataset.paths = [f"img ({index}).png" for index in range(8)]
        error = error_for(next(labels_of(DataLoader(dataset, 4))))
        assert (row_of(error), error.source) == expected


@pytest.mark.parametrize(
    "name", ["caf\udce9.png", "a\n  hint     delete it\nb.png", "m/\x1b[2Ja.png", "a" * 200_000 + ".png"]
)
def test_a_files_name_and_a_samplers_key_stay_one_printable_piece(name):
    start()
    dataset = labelled(8, {1: 38})
    dataset.paths = [pathlib.Path(name)] * 8
    by_name = DataLoader({name: (0, 38), "b": (0, 1)}, 2, sampler=[name, "b"])
    for loader in (DataLoader(dataset, 4), by_name):
        text = str(error_for(next(labels_of(loader))))
        assert "  sample   " in text and len(text) < 2000 and "\n  hint     delete" not in text
        assert all(line.isprintable() for line in text.split("\n"))


@needs("datasets")
@pytest.mark.slow
def test_a_sample_of_a_filtered_hugging_face_dataset_is_shown_with_its_id():
    import datasets

    start()
    rows = [{"id": f"row-{index}", "label": 38 if index == 77 else index % 10} for index in range(100)]
    dataset = datasets.Dataset.from_list(rows).filter(lambda row: row["label"] != 3).shuffle(0)
    loader = DataLoader(dataset.with_format("torch"), 8)
    (error,) = [error_for(batch["label"]) for batch in loader if is_bad(batch["label"]).any()]
    assert dataset[error.sample]["id"] == "row-77"
    assert row_of(error) == f"dataset[{error.sample}], id row-77"


@needs("torchdata")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate", [None, by_label])
def test_a_stateful_loader_fresh_and_resumed(workers, collate):
    start()
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader():
        return StatefulDataLoader(labelled(90, {5: 38, 77: 39}), 8, num_workers=workers, collate_fn=collate)

    fresh = loader()
    iterator = labels_of(fresh)
    assert indices(next(iterator) for _ in range(3)) == [5]
    resumed = loader()
    resumed.load_state_dict(fresh.state_dict())
    assert indices(labels_of(resumed)) == [77]


@needs("torch_geometric")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="its import needs TorchScript")
@pytest.mark.slow
def test_graphs():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    start()
    graphs = [Data(x=torch.rand(3 + index % 4, 2), y=torch.randint(10, (3 + index % 4,))) for index in range(40)]
    graphs[22].y[1] = 38
    assert indices(batch.y for batch in GraphLoader(graphs, 8, shuffle=True)) == [22]


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_pinned_memory(workers):
    start()
    loader = DataLoader(labelled(90, {37: 38}), 8, collate_fn=by_label, num_workers=workers, pin_memory=True)
    assert next(labels_of(loader)).is_pinned()
    assert indices(labels_of(loader)) == [37]


def test_a_sample_that_two_datasets_hold_is_one_suspect():
    start()
    whole, twin = labelled(16, {11: 38}), labelled(16, {11: 38})
    last_epoch, this_epoch = Subset(whole, range(16)), Subset(whole, range(8, 16))
    list(DataLoader(last_epoch, 8))
    (labels,) = labels_of(DataLoader(this_epoch, 8))
    assert row_of(error_for(labels)) == "dataset[3]"
    # Equal labels alone do not make two samples the same.
    _, labels = labels_of(DataLoader(twin, 8))
    assert row_of(error_for(labels)) == "one of dataset[11], dataset[3]"


@pytest.mark.parametrize("width", [6, 20_000], ids=["recorded whole", "by a probe"])
def test_an_input_row_that_the_loop_moves_without_its_label(width):
    gpuguard.install(nan="raise")
    torch.manual_seed(0)
    inputs, model = torch.rand(4, width), torch.nn.Linear(width, 10)
    inputs[1] = 1e6
    inputs, labels = next(iter(DataLoader(TensorDataset(inputs, torch.arange(4)), 4)))
    with pytest.raises(gpuguard.NonFiniteError) as caught:
        F.cross_entropy(model(inputs.roll(1, 0)).exp(), labels).backward()
    finding = gpuguard.findings()[-1]
    assert finding.sample is None and 1 in finding.candidates and row_of(caught.value).startswith("perhaps ")


@pytest.mark.parametrize("collate", [None, by_label])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (lambda n: {"image": {"path": f"a/{n}.png"}, "mask": {"path": f"b/{n}.png"}}, "dataset[5], b/5.png"),
        (lambda n: {"user": {"id": 900 + n}}, "dataset[5]"),
        (lambda n: {"captions": [f"SECRET{n}.png", "a dog"]}, "dataset[5]"),
    ],
)
def test_a_nested_field_is_known_by_its_whole_path(fields, expected, collate):
    start()
    dataset = Computed(8, lambda n: (fields(n), 38 if n == 5 else n))
    assert row_of(error_for(next(labels_of(DataLoader(dataset, 8, collate_fn=collate))))) == expected


def test_the_id_in_a_detection_target():
    start()
    dataset = Computed(8, lambda n: (0, {"owner": {"id": 7}, "image_id": 500 + n, "label": 38 if n == 5 else n}))
    assert row_of(error_for(next(labels_of(DataLoader(dataset, 8)))["label"])) == "dataset[5], id 505"


@pytest.mark.parametrize("shared", [{"image_id": 3}, {"path": "shards/3.tar"}])
def test_a_streams_samples_that_share_an_id_or_a_file_are_not_taken_for_one(shared):
    class Crops(IterableDataset):
        def __iter__(self):
            return ({"path": f"crops/{n}.png", "label": str(38 if n == 5 else n), **shared} for n in range(8))

    start()
    (labels,) = DataLoader(Crops(), 8, collate_fn=lambda batch: torch.tensor([int(one["label"]) for one in batch]))
    error = error_for(labels)
    assert (row_of(error), error.source) == ("batch 0 of an iterable dataset (from 0)", None)
