"""The lead on an assert that got through: how often it names the sample, and how often an innocent one."""

import math
import re

import pytest
import torch
from helpers import flat, notes
from recorded import Computed, ahead, recorder
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import gpuguard
from gpuguard._diagnose.lead.lead import find_lead, find_memory_lead

BATCH = 4
WEIGHT = torch.ones((), requires_grad=True)


def zipf(count, classes, power=1.0):
    return torch.multinomial(torch.arange(1.0, classes + 1) ** -power, count, True)


def lead_after(samples, *, fetched=1, collate=None, batch_size=BATCH, find=find_lead):
    """Train on the samples in order, and return the lead as if the GPU had then asserted."""
    gpuguard.install(samples=False)
    gpuguard.install()
    loader = DataLoader(samples, batch_size, collate_fn=collate)
    for _ in ahead(loader, fetched):
        (WEIGHT * 2).backward() if find is find_memory_lead else WEIGHT * 2
    return find(recorder().deliveries())


def named(lead):
    match = re.search(r"It is in dataset\[(\d+)\]", lead or "")
    return match and int(match[1])


def pad(rows):
    return {"ids": pad_sequence(rows, True)}


def in_lists(samples):
    return tuple(zip(*samples, strict=True))


def objects(count, labels):
    sizes = torch.randint(5, (count,)).tolist()
    return [(0, {"labels": row, "boxes": torch.rand(len(row), 4)}) for row in labels(sum(sizes)).split(sizes)]


def lengths(count, spread):
    return [torch.randint(1, 9, (int(size),)) for size in (torch.randn(count) * spread + 3).exp() + 2]


#: Each makes so many innocent samples, and gives their collate function.
INNOCENT = {
    "uniform labels": lambda n: (torch.randint(10, (n,)), None),
    "ids in order": lambda n: (torch.arange(n) + 1000, None),
    "shuffled ids": lambda n: (torch.randperm(10**5)[:n], None),
    "timestamps": lambda n: ((torch.rand(n) ** -1.5).long().cumsum(0), None),
    "sorted labels": lambda n: (torch.arange(n) // int(torch.randint(20, 300, ())), None),
    "a long tail": lambda n: (zipf(n, 1000, 1.5), None),
    "a long tail in any order": lambda n: (torch.randperm(300)[zipf(n, 300, 1.5)], None),
    "a few rare classes": lambda n: (zipf(n, 12, 2.5), None),
    "rare tokens": lambda n: (zipf(n * 40, 50_000, 1.2).reshape(n, 40), None),
    "a table": lambda n: (torch.stack([zipf(n, 5 + 40 * column) for column in range(4)], 1), None),
    "features": lambda n: (torch.randn(n) * 0.12 + 0.5, None),
    "texts of any length": lambda n: (lengths(n, 0.8), pad),
    "objects": lambda n: (objects(n, lambda count: torch.randperm(80)[zipf(count, 80)]), in_lists),
}


def with_value(samples, index, value):
    samples[index] = value
    return samples


def with_object(samples, index, **fields):
    samples[index][1].update({"labels": torch.tensor([3]), "boxes": torch.rand(1, 4)} | fields)
    return samples


def yolo(count, index):
    rows = torch.cat([torch.randint(20, (count, 1)), torch.rand(count, 4)], 1)
    rows[index, 1] = 1.09
    return rows


def masks(count, index):
    pixels = torch.randint(19, (count, 6, 40))
    pixels[:, 0], pixels[index, 3, 3] = 255, 38
    return pixels


#: Each makes so many samples, of which one is at fault.
FAULTY = {
    "one class too many": lambda n, i: (with_value(torch.randint(10, (n,)), i, 10), None),
    "a label of -1": lambda n, i: (with_value(torch.randint(10, (n,)), i, -1), None),
    "another tokenizer": lambda n, i: (with_value(torch.randint(5000, (n, 40)), (i, 7), 6000), None),
    "a stray pixel beside the void": lambda n, i: (masks(n, i), None),
    "class 91 of 80": lambda n, i: (
        with_object(objects(n, lambda count: torch.randint(80, (count,))), i, labels=torch.tensor([91])),
        in_lists,
    ),
    "class 91 of 80 with a long tail": lambda n, i: (
        with_object(objects(n, lambda count: torch.randperm(80)[zipf(count, 80)]), i, labels=torch.tensor([91])),
        in_lists,
    ),
    "a box outside the image": lambda n, i: (
        with_object(objects(n, lambda count: zipf(count, 3)), i, boxes=torch.tensor([[1.09, 0.5, 0.1, 0.1]])),
        in_lists,
    ),
    "a centre in a row with its class": lambda n, i: (yolo(n, i), None),
    "a NaN": lambda n, i: (with_value(torch.randn(n, 40), (i, 3), math.nan), None),
    "a long text": lambda n, i: (with_value(lengths(n, 0.2), i, torch.randint(1, 9, (600,))), pad),
}


def trial(seed):
    """Return how many samples a job has loaded, and how many batches it fetches at once."""
    torch.manual_seed(seed)
    fetched = [1, 1, 8][seed % 3]
    return BATCH * fetched * (int(torch.randint(60, 130, ())) // fetched), fetched


@pytest.mark.slow
def test_innocent_data_is_rarely_named():
    false_leads = []
    for seed, kind in enumerate(list(INNOCENT) * 30):
        count, fetched = trial(seed)
        samples, collate = INNOCENT[kind](count)
        lead = lead_after(samples, fetched=fetched, collate=collate)
        false_leads += [(kind, lead)] if lead and "It is in" in lead else []
    print(len(false_leads), "false leads in", seed + 1, false_leads)
    assert len(false_leads) <= (seed + 1) / 50, false_leads


@pytest.mark.slow
def test_the_faulty_sample_is_mostly_named():
    missed = []
    for seed, kind in enumerate(list(FAULTY) * 9):
        count, fetched = trial(seed)
        index = count - 1 - int(torch.randint(BATCH * (fetched + 1), ()))
        samples, collate = FAULTY[kind](count, index)
        sample = named(lead_after(samples, fetched=fetched, collate=collate))
        assert sample in (None, index), kind
        missed += [kind] if sample is None else []
    print(len(missed), "missed in", seed + 1, missed)
    assert len(missed) <= (seed + 1) / 10, missed


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("class 91 of 80", "a value that none of the 159 before it did: labels has 91, where they had 0..79."),
        ("a centre in a row with its class", ": batch has 1.09, where they had 0..1 and whole numbers."),
        ("a stray pixel beside the void", ": batch has 38, where they had 0..18."),
        ("a NaN", ": batch has NaN, where they had only finite numbers."),
        ("a long text", "ids has shape [4, 600]"),
    ],
)
def test_the_words(kind, words):
    torch.manual_seed(0)
    samples, collate = FAULTY[kind](640, 637)
    lead = lead_after(samples, collate=collate)
    assert lead.startswith("The last batch ") and words in lead and named(lead) == 637


def test_a_value_that_the_job_has_outlived_is_no_lead_unless_it_was_only_fetched():
    torch.manual_seed(0)
    labels = with_value(torch.randint(10, (640,)), 590, 91)
    assert lead_after(labels) is None
    assert lead_after(labels, fetched=16).startswith("One of the last 13 batches held a value that none of the 147")


def test_a_whole_number_among_floats_is_a_lead_only_beyond_their_range():
    torch.manual_seed(0)
    assert lead_after(with_value((torch.randn(640, 9) * 3).relu(), (637, 0), 2.0)) is None
    targets = torch.randn(640, 9).clamp(0, 0.9)
    assert lead_after(with_value(targets, (637, 0), 1.0)) is None
    assert "has 255, where they had 0..1. It is in dataset[637]" in lead_after(with_value(targets, (637, 0), 255.0))


def test_the_first_steps_show_the_ranges():
    samples = [{"pixels": torch.rand(3), "label": 1 + index % 10, "ids": torch.tensor([5, 900])} for index in range(16)]
    expected = "In the last 2 batches, label has 1..10, ids has 5..900."
    assert lead_after(samples, batch_size=8).endswith(expected)
    assert lead_after(torch.rand(8, 3)) is None


def test_a_loop_that_builds_no_graph_has_got_through_all_but_its_latest_batches():
    gpuguard.install()
    for index, expected in [(200, None), (397, 397)]:
        list(loader := DataLoader(with_value(torch.arange(400) % 10, index, 91), BATCH))
        assert named(find_lead(recorder().deliveries())) == expected and loader


def test_a_long_sequence_is_not_put_down_to_a_sample_that_is_long_in_another_field():
    torch.manual_seed(0)
    transcripts = with_value(lengths(640, 0.2), 637, torch.randint(1, 9, (600,)))
    samples = [{"audio": torch.zeros(900 + index % 4), "ids": ids} for index, ids in enumerate(transcripts)]
    assert named(lead_after(samples, collate=lambda batch: pad([sample["ids"] for sample in batch]))) == 637


def test_a_long_text_that_the_collate_function_tokenizes():
    texts = with_value(["word " * (20 + index % 5) for index in range(640)], 637, "word " * 600)
    lead = lead_after(texts, collate=lambda batch: pad([torch.ones(text.count(" ")) for text in batch]))
    assert named(lead) == 637


def test_a_whole_float_that_no_integer_holds():
    lead = lead_after(with_value(torch.arange(640.0) % 10, 637, 1e30))
    assert "has 1e+30, where they had 0..9. It is in dataset[637]" in lead


def test_integers_that_a_float_cannot_tell_apart():
    assert named(lead_after(with_value(torch.full((640,), 2**60), 637, 2**60 + 5))) == 637


def memory_lead(samples, **options):
    return lead_after(samples, find=find_memory_lead, **options)


@pytest.mark.parametrize("fetched", [1, 4])
def test_a_long_sample_is_the_lead_on_running_out_of_memory(fetched):
    torch.manual_seed(0)
    lead = memory_lead(with_value(lengths(64, 0.2), 62, torch.ones(600)), collate=pad, fetched=fetched)
    assert "ids has shape [4, 600]" in lead and lead.endswith("dataset[62], which has shape [600].")


@pytest.mark.parametrize(
    "options", [{"collate": list}, {"collate": in_lists}, {"batch_size": 1}], ids=["list", "lists", "alone"]
)
def test_a_large_image_is_the_lead_on_running_out_of_memory(options):
    samples = [(torch.zeros(3, 30 + index % 9, 40), f"{index}.jpg") for index in range(40)]
    lead = memory_lead(with_value(samples, 39, (torch.zeros(3, 400, 300), "39.jpg")), **options)
    assert "dataset[39], 39.jpg" in lead and "3, 400, 300]" in lead


def test_memory_gets_no_lead_from_a_batch_like_the_others_or_from_one_that_the_job_got_through():
    torch.manual_seed(0)
    assert memory_lead(lengths(64, 0.1), collate=pad) is None
    assert memory_lead(with_value(lengths(64, 0.1), 57, torch.ones(600)), collate=pad) is None
    assert memory_lead(lengths(4, 0.1), collate=pad) is None
    assert memory_lead([]) is None


def test_a_batch_with_more_samples_names_none_of_them():
    gpuguard.install()
    for _ in (loader := DataLoader(torch.zeros(64, 9), batch_sampler=[[0, 1], [2, 3], list(range(4, 64))])):
        (WEIGHT * 2).backward()
    lead = find_memory_lead(recorder().deliveries())
    assert "shape [60, 9]" in lead and "dataset[" not in lead and loader


def note_on(step, loader):
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        for batch in loader:
            step(batch).backward()
            torch.cuda.synchronize()
    gpuguard._session.session.annotate(caught.value)
    return flat(" ".join(notes(caught.value)))


@pytest.mark.simulator
@pytest.mark.parametrize("samples", [True, False])
def test_the_note_on_a_real_assert_makes_no_cuda_call(samples, monkeypatch):
    from simulator import controls

    def counted(batches):
        with controls.count() as added:
            lead = find_lead(batches)
        assert not any(vars(added).values())
        return lead

    gpuguard.install(samples=samples, watch=())
    monkeypatch.setattr("gpuguard._diagnose.lead.lead.find_lead", counted)
    torch.manual_seed(0)
    centres = with_value(torch.rand(400, 2), (337, 0), 1.09)
    grid = torch.ones(13, 13, device="cuda", requires_grad=True)
    dataset = Computed(400, lambda index: {"centre": centres[index], "path": f"images/{index:04}.jpg"})
    loader = DataLoader(dataset, 8, collate_fn=lambda batch: default_collate(batch[::-1]))
    note = note_on(lambda batch: grid[(batch["centre"].cuda() * 13).long().unbind(1)].sum(), loader)
    assert ("centre has 1.09, where they had 0" in note) == samples
    assert ("It is in dataset[337], images/0337.jpg." in note) == samples
    assert 'watch="all"' in note


@pytest.mark.slow
@pytest.mark.gpu
def test_an_assert_in_compiled_code():
    gpuguard.install(watch=())
    ids = with_value(torch.arange(400) % 20, 337, 91)
    table = torch.ones(20, 3, device="cuda", requires_grad=True)
    look_up = torch.compile(lambda table, ids: table[ids].sum(), backend="aot_eager")
    loader = DataLoader(Computed(400, lambda index: {"item": ids[index]}), 8)
    note = note_on(lambda batch: look_up(table, batch["item"].cuda()), loader)
    assert "item has 91, where they had 0..19. It is in dataset[337]." in note
