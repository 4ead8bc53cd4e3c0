"""A skipped sample is one finding of the training process, whichever workers and epochs meet it."""

import copy
import logging
import multiprocessing
import os
import pickle
import random
import sys
import threading

import pytest
from bad_datasets import Files, ShardedStream, skipped
from helpers import python
from torch.utils.data import DataLoader

import gpuguard
from gpuguard._datasets import channel as channel_module
from gpuguard._datasets.channel import channel

BAD = [7, 150, 333]


def rows(name="path"):
    return [{name: f"data/{row}.png", "label": 38 if row in BAD else row % 3} for row in range(400)]


def epoch(dataset, **options):
    return sum(DataLoader(dataset, 20, collate_fn=len, **options))


@pytest.mark.parametrize("persistent", [False, True])
def test_each_sample_is_one_finding_and_one_line(persistent, capfd):
    dataset = gpuguard.skip_bad(rows(), 3, training=True)
    loader = DataLoader(dataset, 20, shuffle=True, num_workers=2, persistent_workers=persistent, collate_fn=len)
    assert [sum(loader) for _ in range(3)] + [epoch(dataset)] == [400] * 4
    assert sorted((each.kind, each.sample, each.source, each.dataset, each.value) for each in skipped()) == [
        ("bad_sample", row, f"data/{row}.png", "list (length 400)", 38) for row in BAD
    ]
    assert sorted(capfd.readouterr().err.splitlines()) == sorted(
        f"gpuguard: skip_bad replaced dataset[{row}], data/{row}.png: label 38" for row in BAD
    )


@pytest.mark.parametrize("name", ["id", "path", "other"])
def test_a_shuffled_streams_sample_is_one_finding(name):
    raw = ShardedStream([{key: 0 if key == "other" else part for key, part in row.items()} for row in rows(name)])
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    for workers in (2, 2, 0, 2, 1):
        random.Random(workers).shuffle(raw.samples)
        assert epoch(dataset, num_workers=workers) == 400
    assert [(each.sample, each.value, each.dataset) for each in skipped()] == [(None, 38, "ShardedStream")] * 3


def test_the_logger_hears_of_it_while_the_loop_runs():
    heard = threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: record.finding.sample == 7 and heard.set()
    logging.getLogger("gpuguard").addHandler(handler)
    batches = iter(DataLoader(gpuguard.skip_bad(rows(), 3, training=True), 20, num_workers=1))
    next(batches)
    assert heard.wait(60)


def test_a_copy_counts_for_itself():
    dataset = gpuguard.skip_bad(rows(), 3, training=True)
    epoch(dataset, num_workers=1)
    for other in (copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        assert epoch(other, num_workers=1) == 400
    assert len(skipped()) == 9


def test_a_forked_rank_gets_its_own_workers_findings():
    def rank():
        epoch(dataset, num_workers=1)
        sys.exit(len(skipped()))

    dataset = gpuguard.skip_bad(rows(), 3, training=True)
    process = multiprocessing.get_context("fork").Process(target=rank)
    process.start()
    process.join()
    assert (process.exitcode, skipped()) == (3, [])


def test_a_worker_never_waits_for_the_training_process(monkeypatch, capfd):
    monkeypatch.setattr(channel_module, "_CAPACITY", 2000)
    dataset = gpuguard.skip_bad(Files(400, dict.fromkeys(range(0, 400, 10), 38)), 3, training=True, limit=1)
    with channel._lock:  # Nothing is read from the ring meanwhile, so it fills up.
        assert epoch(dataset, num_workers=2) == 400
    assert len(skipped()) < 40
    lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("gpuguard: skip_bad replaced")]
    assert len(lines) == len(set(lines)) == 40


def test_the_ring_keeps_every_message_over_many_laps(monkeypatch):
    monkeypatch.setattr(channel_module, "_CAPACITY", 100)
    monkeypatch.setattr(channel_module, "_SIZE", 200 + channel_module._HEADER.size)
    owner = channel_module.Ring()
    worker, idle = copy.copy(owner), copy.copy(owner)
    worker._owner = idle._owner = None
    generator = random.Random(0)
    for _ in range(500):
        messages = [generator.randbytes(generator.randrange(1, 60)) for _ in range(generator.randrange(4))]
        sent = [message for message in messages if worker.exchange(message)[1]]
        assert sent[:1] == messages[:1] and owner.exchange()[0] == sent
    worker.exchange(b"latest")
    assert idle.exchange()[0] == [b"latest"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is no file")
def test_it_needs_no_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    monkeypatch.setattr(channel, "_ring", None)
    assert epoch(gpuguard.skip_bad(rows(), 3, training=True), num_workers=2) == 400
    assert len(skipped()) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
def test_workers_that_can_share_no_memory_print_for_themselves():
    done = python("""
        import resource, torch, gpuguard
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # The loader's own semaphores need a few bytes.
        dataset = gpuguard.skip_bad([38, 0, 1, 2], 3, training=True)
        print(sum(torch.utils.data.DataLoader(dataset, 2, num_workers=2, collate_fn=len)))
    """)
    assert done.stdout == "4\n" and "gpuguard: skip_bad replaced dataset[0]: label 38" in done.stderr


@pytest.mark.parametrize("workers", [0, 1])
def test_a_closed_stderr_changes_nothing(workers, monkeypatch):
    with open(os.devnull, "w") as closed:
        monkeypatch.setattr(sys, "stderr", closed)
    logging.getLogger("gpuguard").propagate = False
    assert epoch(gpuguard.skip_bad(rows(), 3, training=True), num_workers=workers) == 400
    assert epoch(gpuguard.skip_bad(rows(), 3, training=False)) == 397
    assert len(skipped()) == 6
    monkeypatch.undo()
