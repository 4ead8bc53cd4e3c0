"""From `install()` to the sample's name, in a plain training loop."""

import re
import runpy
import sys

import pytest
import torch
from helpers import ROOT, caught_warnings, flat, needs, run, sanitizes, script
from loops import Labelled, assert_named_in_every_mode, failure, named, train
from torch.utils.data import DataLoader, IterableDataset, Subset

import gpuguard


def test_a_plain_loop(device):
    gpuguard.install()
    error = failure(train, ((inputs, labels + 1) for inputs, labels in DataLoader(Labelled(), 8)), device)
    assert (error.sample, error.source) == (None, None) and "dataset[" not in str(error)

    class Stream(IterableDataset):
        def __iter__(self):
            return (Labelled(13)[index] for index in range(40))

    assert "sample   batch 3 of an iterable dataset (from 0), row 1" in str(
        failure(train, DataLoader(Stream(), 4), device)
    )

    dataset = Subset(Labelled(137), range(100, 200))
    assert named(train, DataLoader(dataset, 8, shuffle=True), device) == (37, None)
    loader = DataLoader(dataset, 8, shuffle=True, num_workers=2)
    assert_named_in_every_mode("dataset[37], dataset.dataset.files[137] is rows/137.npy", device, train, loader, device)
    assert gpuguard.status().guards["samples"].state == "active"


def test_it_can_be_turned_off():
    stock = DataLoader._get_iterator
    gpuguard.install()
    gpuguard.install(samples=False)
    assert failure(train, DataLoader(Labelled(3), 8), "cpu").sample is None
    assert DataLoader._get_iterator is stock and gpuguard.status().guards["samples"].state == "off"


@pytest.mark.faults
def test_a_fault_in_tracing_does_not_hide_the_finding(monkeypatch):
    gpuguard.install()
    monkeypatch.setattr("gpuguard._diagnose.samples.lookup.Search", None)
    with caught_warnings() as texts:
        assert failure(train, DataLoader(Labelled(3), 8), "cpu").value == 38
    assert len(texts) == 1 and gpuguard.status().guards["checks"].state == "failed"


@pytest.mark.parametrize("mode", ["strict", "deferred"])
@sanitizes
def test_each_tolerated_sample_is_named(device, mode):
    gpuguard.install(mode=mode, tolerate=2)
    assert named(train, DataLoader(Labelled(5, 14, 30), 4), device)[0] == 30
    findings = [(finding.outcome, finding.sample, finding.dataset) for finding in gpuguard.findings()]
    outcomes = {5: "tolerated", 14: "tolerated", 30: "raised"}
    assert findings == [(outcome, index, "Labelled (length 200)") for index, outcome in outcomes.items()]


@pytest.mark.slow
def test_spawned_persistent_workers(tmp_path):
    """The workers never call install(), and have only what is pickled for them."""
    program = """
    import torch

    class Rows:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            if index == 39:
                raise OSError("truncated")
            return 38 if index == 21 else index % 5

    def collate(labels):
        return torch.tensor(sorted(labels))

    if __name__ == "__main__":
        import gpuguard.auto

        options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
        loader = torch.utils.data.DataLoader(Rows(), 4, collate_fn=collate, **options)
        for epoch in range(2):
            try:
                for labels in loader:
                    try:
                        torch.nn.functional.cross_entropy(torch.zeros(4, 5), labels)
                    except gpuguard.OutOfRangeError as error:
                        print(error.sample)
            except OSError as error:
                print(str(error).split()[-1])
    """
    assert run(sys.executable, script(tmp_path, program)).stdout.split() == ["21", "dataset[39]"] * 2


@needs("PIL")
def test_the_example(device, capsys):
    runpy.run_path(str(ROOT / "examples" / "bad_mask.py"), run_name="__main__")
    training, audit = map(flat, capsys.readouterr().out.split("# ")[1:])
    assert re.search(
        rf"got target 38.* sample dataset\[137\], dataset.masks\[137\] is \S+mask_0137.png .*{device}", training
    )
    assert re.search(r"1 of 200 samples is bad.*mask_0137.png: label 38 at .*corrupt", audit)


@needs("PIL")
@needs("transformers", "datasets")
@pytest.mark.slow
def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["data.py", "--sizes=200", "--rounds=1", "--loader-rounds=1", "--batches=300"])
    runpy.run_path(str(ROOT / "benchmarks" / "data.py"), run_name="__main__")
    text = capsys.readouterr().out
    assert "\n| tiny samples, batches of 32 | " in text and "\n| 64x64 PNG masks | 200 | " in text


@pytest.mark.gpu
def test_labels_that_are_clamped_for_a_gather():
    rows = torch.randint(1, 50, (48, 10), generator=torch.Generator().manual_seed(0))
    rows[:, :3], rows[29, 5] = -100, 77
    gpuguard.install()
    with pytest.raises(gpuguard.OutOfRangeError) as caught:
        for labels in DataLoader(rows, 4):
            torch.zeros(4, 10, 50).cuda().gather(-1, labels.cuda().clamp(min=0)[..., None])
    assert caught.value.sample == 29
