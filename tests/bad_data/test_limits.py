"""`skip_bad` keeps one count across workers and epochs, and stops a job only if it must."""

import gc
import itertools
import random

import pytest
import torch
from bad_datasets import NAN, Files, ShardedStream, Stream, read_all, skipped
from helpers import flat
from torch.utils.data import DataLoader, Subset

import gpuguard

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def epoch(dataset, batch_size=50, **options):
    return sum(DataLoader(dataset, batch_size, collate_fn=len, **options))


def masks(labels):
    return [(0, torch.tensor([[index % 3, label]])) for index, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("samples", "num_classes", "words"),
    [
        ([(0, index % 10) for index in range(999)], 7, "num_classes=10"),
        ([(0, index % 10 + 1) for index in range(999)], 10, "start at 1"),
        (masks([255, 1] * 500), 3, "ignore_index=255"),
        (masks([255] * 999), 3, "ignore_index=255"),
        ([(NAN if index % 9 == 0 else 0.0, 0) for index in range(999)], 3, "allow_nan=True"),
        ([None if index % 9 == 0 else (0, 0) for index in range(999)], 3, "raise `limit`"),
        ([None] * 999, 3, "If all fail, check the dataset's paths"),
    ],
    ids=["class count", "from 1", "void", "void everywhere", "NaN", "unreadable", "nothing readable"],
)
def test_past_the_limit_it_raises_with_the_cause(samples, num_classes, words):
    for dataset, training in itertools.product((samples, Stream(samples)), (True, False)):
        with pytest.raises(RuntimeError, match=r"^skip_bad found") as raised:
            list(gpuguard.skip_bad(dataset, num_classes, training=training))
        finding = gpuguard.findings()[-1]
        assert (finding.kind, finding.outcome, finding.message) == ("bad_sample", "raised", str(raised.value))
        assert words in flat(finding.hint) and flat(finding.hint) in flat(raised.value)


def test_the_limit_counts_distinct_samples():
    ten = gpuguard.skip_bad(Files(30, dict.fromkeys(range(10), 38)), 3, limit=0, training=True)
    one_percent = gpuguard.skip_bad(Files(2000, dict.fromkeys(range(99, 2000, 100), 38)), 3, training=True)
    stream = gpuguard.skip_bad(Stream([38, 0] * 10), 3, training=True)
    for dataset, _epoch in itertools.product((ten, one_percent, stream), range(5)):
        assert len(list(dataset)) in (20, 30, 2000)
    assert len({ten[0] for _ in range(300)}) == 1

    # Many clean epochs do not hide the files that break later.
    one_percent.odd.update(dict.fromkeys(range(0, 2000, 50), 38))
    with pytest.raises(RuntimeError, match="21 bad samples among the 2,000"):
        list(one_percent)
    assert len(list(gpuguard.skip_bad(Files(2000, one_percent.odd), 3, limit=0.05, training=True))) == 2000


def test_faults_that_pass_do_not_add_up():
    raw = Files(500)
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    for epoch in range(20):
        raw.odd = {epoch * 2: TimeoutError(), epoch * 2 + 1: TimeoutError()}
        assert len(list(dataset)) == 500


@pytest.mark.parametrize("limit", [0.01, 1])
def test_a_disk_that_goes_raises_however_many_samples_were_good(limit):
    raw = Files(20_000)
    dataset = gpuguard.skip_bad(raw, 3, limit=limit, training=True)
    read_all(dataset)
    raw.odd = dict.fromkeys(range(20_000), OSError("Stale file handle"))
    with pytest.raises(RuntimeError, match=r"(?s)100 bad samples in a row.*Stale file handle.*disk"):
        dataset[0]

    endless = itertools.chain([{"id": 0, "label": 0}] * 20_000, itertools.repeat({"id": 0, "label": None}))
    with pytest.raises(RuntimeError, match=r"(?s)100 bad samples in a row.*disk"):
        list(gpuguard.skip_bad(endless, 3, limit=limit, training=True))


def test_an_outer_skip_bad_does_not_swallow_an_inner_ones_error():
    inner = gpuguard.skip_bad([(0, index % 10) for index in range(999)], 7, training=True)
    with pytest.raises(RuntimeError, match="num_classes=10"):
        list(gpuguard.skip_bad(inner, limit=1, training=True))


@pytest.mark.parametrize(("workers", "epochs"), [(0, 10), (8, 3), pytest.param(8, 100, marks=pytest.mark.slow)])
def test_half_the_limit_never_stops_a_job(workers, epochs):
    torch.manual_seed(0)
    dataset = gpuguard.skip_bad(Files(4000, dict.fromkeys(range(0, 4000, 200), OSError())), 3, training=True)
    assert [epoch(dataset, shuffle=True, num_workers=workers) for _ in range(epochs)] == [4000] * epochs
    assert sorted(finding.sample for finding in skipped()) == list(range(0, 4000, 200))


@pytest.mark.parametrize(
    "bad", [range(300, 900, 50), range(0, 900, 15), range(1000, 1099)], ids=["near the start", "often", "side by side"]
)
def test_bad_files_that_lie_together_do_not_stop_a_job(bad):
    dataset = gpuguard.skip_bad(Files(50_000, dict.fromkeys(bad, OSError())), 3, training=True)
    assert epoch(dataset, sampler=range(2000)) == 2000


@pytest.mark.parametrize("kind", [list, ShardedStream])
def test_two_blocks_of_bad_files_do_not_stop_a_job(kind):
    bad = {*range(80), *range(200, 280)}
    rows = [{"id": index, "label": 38 if index in bad else 0} for index in range(20_000)]
    assert epoch(gpuguard.skip_bad(kind(rows), 3, training=True)) == 20_000


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("limit", "step"), [(0.01, 20), (0.001, 40)])
def test_a_subset_that_is_far_above_the_limit_stops_though_its_bad_files_are_sparse(limit, step, shuffle):
    raw = Files(200_000, dict.fromkeys(range(0, 2500, step), OSError()))
    part = Subset(gpuguard.skip_bad(raw, 3, training=True, limit=limit), range(2500))
    with pytest.raises(RuntimeError, match="far more than limit"):
        epoch(part, shuffle=shuffle)


def test_a_cluster_does_not_stop_a_sampler_that_shuffles_within_chunks():
    dataset = gpuguard.skip_bad(Files(50_000, dict.fromkeys(range(90), OSError())), 3, training=True)
    assert epoch(dataset, sampler=random.Random(0).sample(range(2000), 2000)) == 2000


@pytest.mark.parametrize(("classes", "size", "workers"), [(10, 110, 8), (1000, 11_000, 2), (1000, 11_000, 0)])
@pytest.mark.parametrize("kind", [list, ShardedStream])
def test_labels_from_one_stop_the_first_epoch_whatever_the_limit(classes, size, workers, kind):
    dataset = gpuguard.skip_bad(kind([(0, 1 + row % classes) for row in range(size)]), classes, training=True, limit=1)
    with pytest.raises(RuntimeError, match=f"label {classes} in 11 samples") as raised:
        epoch(dataset, 10, num_workers=workers)
    assert "start at 1" in flat(raised.value)
    assert [finding.outcome for finding in gpuguard.findings()].count("raised") == 1


@pytest.mark.parametrize("workers", [0, 4])
def test_a_small_subset_that_is_mostly_bad_stops(workers):
    raw = Files(50_000, {index: 38 for index in range(30) if index % 5 < 2})
    with pytest.raises(RuntimeError, match="read so far, which is far more than limit"):
        epoch(Subset(gpuguard.skip_bad(raw, 3, training=True), range(30)), 5, num_workers=workers)


def test_workers_add_up_to_the_limit_and_forgive_each_other():
    gc.disable()  # torch waits 5 seconds for each worker if the collector frees an iterator that has raised.
    raw = Files(1000, dict.fromkeys(range(5, 1000, 100), OSError()))
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    assert epoch(dataset, num_workers=4) == 1000
    raw.odd = dict.fromkeys(range(905, 915), OSError())
    assert epoch(dataset, 100, sampler=range(900), num_workers=4) == 900
    assert epoch(dataset, 100, sampler=range(900, 1000), num_workers=1) == 100
    raw.odd[0] = OSError()
    with pytest.raises(RuntimeError, match="more than limit") as raised:
        epoch(dataset, num_workers=4)
    assert "11 bad samples among the 1,000 of the dataset" in str(raised.value)


def test_a_stream_counts_the_reads_of_workers_that_meet_no_bad_sample():
    rows = [38 if row % 120 == 0 else 0 for row in range(24_000)]  # All fall to one worker, as 3% of its share.
    assert epoch(gpuguard.skip_bad(ShardedStream(rows), 3, training=True), num_workers=4) == 24_000
    with pytest.raises(RuntimeError, match="far more than limit"):
        epoch(gpuguard.skip_bad(Stream(rows[::4]), 3, training=True))


@pytest.mark.parametrize(
    "bad", [range(20), range(99), [*range(5, 95), *range(150, 1200, 130)]], ids=["20", "99", "with strays"]
)
@pytest.mark.parametrize(("batch_size", "workers"), [(32, 0), (1, 0), (4, 4)])
def test_a_block_of_bad_files_at_the_very_start_does_not_stop_a_job(bad, batch_size, workers):
    dataset = gpuguard.skip_bad(Files(50_000, dict.fromkeys(bad, OSError())), 3, training=True)
    part = Subset(dataset, range(40_000))
    assert epoch(part, batch_size, sampler=range(1200), num_workers=workers) == 1200
    assert sorted(finding.sample for finding in skipped()) == list(bad)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_small_part_stops_even_if_its_bad_files_are_one_block(workers):
    gc.disable()

    def dataset():
        return gpuguard.skip_bad(Files(50_000, dict.fromkeys(range(40), 38)), 3, training=True)

    with pytest.raises(RuntimeError, match="far more than limit"):
        epoch(Subset(dataset(), range(100)), num_workers=workers)
    with pytest.raises(RuntimeError, match="far more than limit"):
        epoch(dataset(), sampler=random.Random(0).sample(range(100), 100), num_workers=workers)
    # An ordered sampler looks like the start of a whole epoch, until the same files keep coming round.
    same = dataset()
    with pytest.raises(RuntimeError, match="far more than limit"):
        for _ in range(3):
            epoch(same, sampler=range(100), num_workers=workers)


def test_scattered_bad_files_stop_an_ordered_sampler_in_its_first_epoch():
    raw = Files(50_000, {index: 38 for index in range(100) if index % 5 < 2})
    with pytest.raises(RuntimeError, match="read so far, which is far more than limit"):
        epoch(gpuguard.skip_bad(raw, 3, training=True), 10, sampler=range(100))


def test_chunks_that_share_an_id_do_not_clear_each_others_faults():
    chunks = [{"id": f"video{row // 20}", "label": 1 + row % 10} for row in range(4000)]
    with pytest.raises(RuntimeError, match="start at 1"):
        list(gpuguard.skip_bad(Stream(chunks), 10, training=True))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_block_at_the_start_of_a_stream_is_judged_by_what_follows(workers):
    gc.disable()

    def stream(labels):
        return gpuguard.skip_bad(ShardedStream(labels), 3, training=False)

    assert epoch(stream([38] * 40 + [0] * 5000), num_workers=workers) == 5000
    with pytest.raises(RuntimeError, match="far more than limit"):
        epoch(stream([38] * 40 + [0] * 60), num_workers=workers)


def test_block_after_block_stops_a_job_early():
    raw = Files(200_000, {index: 38 for index in range(5000) if index % 400 < 80})
    for dataset in (raw, Stream(map(raw.__getitem__, itertools.cycle(range(400))))):
        with pytest.raises(RuntimeError, match="far more than limit"):
            list(itertools.islice(gpuguard.skip_bad(dataset, 3, training=True), 5000))
