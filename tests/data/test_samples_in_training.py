"""From `install()` to the sample's name, under each kind of training loop."""

import re
import runpy
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import CAN_MEND, ROOT, caught_warnings, flat, mends, needs, notes, run, script
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import gpuguard

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tracing needs Linux")


class Labelled(Dataset):
    def __init__(self, *bad, size=200):
        self.files = [f"rows/{index}.npy" for index in range(size)]
        self.labels = torch.randint(5, (size,), generator=torch.Generator().manual_seed(0))
        self.labels[list(bad)] = 38

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return torch.ones(3), self.labels[index]


def train(loader, device):
    model = torch.nn.Linear(3, 5, device=device)
    for inputs, labels in loader:
        F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()


def failure(function, *arguments):
    torch.manual_seed(0)
    with pytest.raises(gpuguard.OutOfRangeError) as caught:
        function(*arguments)
    return caught.value


def named(function, *arguments):
    error = failure(function, *arguments)
    assert f"  sample   dataset[{error.sample}]" in str(error)
    return error.sample, error.source


def samples_in(texts):
    return re.findall(r"^  sample   (.*)", "\n".join(texts), re.MULTILINE)


def assert_named_in_every_mode(expected, device, function, *arguments):
    """On a GPU, this ends with the loss of the context."""
    for mode in ("strict", "deferred")[: 1 + (device == "cuda")]:
        gpuguard.install(mode=mode)
        assert samples_in([str(failure(function, *arguments))]) == [expected], mode
        if CAN_MEND:
            gpuguard.install(mode=mode, tolerate=2)
            with caught_warnings() as texts:
                function(*arguments)
            assert samples_in(texts) == [expected], mode
    if device == "cuda":
        with pytest.raises(RuntimeError, match="device-side assert") as caught, gpuguard.guard(mode="record"):
            function(*arguments)
            torch.cuda.synchronize()
        assert samples_in(notes(caught.value)) == [expected]


def test_a_plain_loop(device):
    gpuguard.install()
    error = failure(train, ((inputs, labels + 1) for inputs, labels in DataLoader(Labelled(), 8)), device)
    assert (error.sample, error.source) == (None, None) and "dataset[" not in str(error)

    class Stream(IterableDataset):
        def __iter__(self):
            return (Labelled(13)[index] for index in range(40))

    assert "sample   batch 3 of an iterable dataset" in str(failure(train, DataLoader(Stream(), 4), device))

    dataset = Subset(Labelled(137), range(100, 200))
    assert named(train, DataLoader(dataset, 8, shuffle=True), device) == (37, "rows/137.npy")
    loader = DataLoader(dataset, 8, shuffle=True, num_workers=2)
    assert_named_in_every_mode("dataset[37], rows/137.npy", device, train, loader, device)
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
    monkeypatch.setattr("gpuguard._data.search.search", None)
    with caught_warnings() as texts:
        assert failure(train, DataLoader(Labelled(3), 8), "cpu").value == 38
    assert len(texts) == 1 and gpuguard.status().guards["samples"].state == "failed"


@pytest.mark.parametrize("mode", ["strict", "deferred"])
@mends
def test_each_tolerated_sample_is_named(device, mode):
    gpuguard.install(mode=mode, tolerate=2)
    with caught_warnings() as texts:
        assert named(train, DataLoader(Labelled(5, 14, 30), 4), device)[0] == 30
    assert samples_in(texts) == ["dataset[5], rows/5.npy", "dataset[14], rows/14.npy"]


def test_spawned_persistent_workers(tmp_path):
    program = """
    import gpuguard.auto, torch

    if __name__ == "__main__":
        rows = [(0, 38 if index == 21 else index % 5) for index in range(40)]
        options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
        loader = torch.utils.data.DataLoader(rows, 4, shuffle=True, **options)
        for epoch in range(2):
            try:
                for _, labels in loader:
                    torch.nn.functional.cross_entropy(torch.zeros(4, 5), labels)
            except gpuguard.OutOfRangeError as error:
                print(error.sample)
    """
    assert run(sys.executable, script(tmp_path, program)).stdout.split() == ["21", "21"]


@needs("transformers", "accelerate", "datasets")
def test_trainer(device, tmp_path):
    import datasets
    import transformers

    gpuguard.install()
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    torch.set_num_threads(1)  # idle threads spin, on a model this small
    texts = [torch.randint(1, 50, (6 + index % 5,)).tolist() for index in range(150)]

    def collate(rows):
        def padded(name, filler):
            return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)

        return {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100)}

    def fit(field, wrap, accumulation, workers=0):
        rows = [{"input_ids": list(ids), "labels": list(ids)} for ids in texts]
        rows[-13][field][3] = 77
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, report_to=[], disable_tqdm=True, save_strategy="no",
            use_cpu=device == "cpu", dataloader_pin_memory=False, num_train_epochs=1,
            gradient_accumulation_steps=accumulation, dataloader_num_workers=workers,
        )  # fmt: skip
        arguments._n_gpu = min(arguments.n_gpu, 1)  # DataParallel needs NCCL, which the simulator lacks
        model = transformers.GPT2LMHeadModel(config)
        transformers.Trainer(model, arguments, data_collator=collate, train_dataset=wrap(rows)).train()

    assert named(fit, "input_ids", list, 80, 2)[0] == 137
    assert named(fit, "labels", datasets.Dataset.from_list, 64)[0] == 137
    texts[:] = texts[:20]
    assert_named_in_every_mode("dataset[7]", device, fit, "labels", datasets.Dataset.from_list, 4)


@needs("accelerate")
def test_accelerate(device):
    import accelerate

    gpuguard.install()
    prepare = accelerate.Accelerator(cpu=device == "cpu").prepare
    assert named(train, prepare(DataLoader(Labelled(130, 137), 4)), device) == (130, "rows/130.npy")
    loader = prepare(DataLoader(Labelled(137), 16, shuffle=True))
    assert_named_in_every_mode("dataset[137], rows/137.npy", device, train, loader, device)


@needs("lightning")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning(device, tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 5)

        def training_step(self, batch):
            pairs = batch.values() if isinstance(batch, dict) else [batch]
            return sum(F.cross_entropy(self.layer(inputs), labels) for inputs, labels in pairs)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(*loaders):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=1, default_root_dir=tmp_path, **quiet)
        trainer.fit(Model(), *loaders)

    gpuguard.install()
    clean, bad = DataLoader(Labelled(), 16, shuffle=True), Labelled(137)
    assert named(fit, clean, DataLoader(bad, 16)) == (137, "rows/137.npy")
    assert named(fit, {"one": clean, "other": DataLoader(bad, 16, shuffle=True)}) == (137, "rows/137.npy")
    assert_named_in_every_mode("dataset[137], rows/137.npy", device, fit, DataLoader(bad, 16, shuffle=True), clean)


@needs("PIL")
def test_the_example(device, capsys):
    runpy.run_path(str(ROOT / "examples" / "bad_mask.py"), run_name="__main__")
    training, audit = map(flat, capsys.readouterr().out.split("# ")[1:])
    assert re.search(rf"got target 38.* sample dataset\[137\], \S+mask_0137.png .*{device}", training)
    assert re.search(r"1 of 200 samples is bad.*mask_0137.png: label 38 at \[4, 4\], the first of 12.*corrupt", audit)


@needs("PIL")
def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["data.py", "--sizes=200", "--rounds=1", "--loader-rounds=1"])
    runpy.run_path(str(ROOT / "benchmarks" / "data.py"), run_name="__main__")
    text = capsys.readouterr().out
    assert "\n| 32 | 2 | " in text and "\n| 64x64 PNG masks | 200 | " in text


@pytest.mark.gpu
def test_labels_that_are_clamped_for_a_gather():
    rows = torch.randint(1, 50, (48, 10), generator=torch.Generator().manual_seed(0))
    rows[:, :3], rows[29, 5] = -100, 77
    gpuguard.install()
    with pytest.raises(gpuguard.OutOfRangeError) as caught:
        for labels in DataLoader(rows, 4):
            torch.zeros(4, 10, 50).cuda().gather(-1, labels.cuda().clamp(min=0)[..., None])
    assert caught.value.sample == 29
