"""Real trainers finish over bad samples with `skip_bad`, and fail without it."""

import os
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, free_port, needs, run, script
from torch.utils.data import DataLoader

import gpuguard

pytestmark = pytest.mark.slow
VOCABULARY = 50


def texts(bad_label):
    import datasets

    ids = torch.randint(2, VOCABULARY, (24, 6), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[13, 3] = bad_label
    columns = {"id": [f"text-{row}" for row in range(24)], "input_ids": ids.tolist(), "labels": labels.tolist()}
    return datasets.Dataset.from_dict(columns)


def language_model():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))


ARGUMENTS = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "num_train_epochs": 2}


@needs("transformers", "accelerate", "datasets")
def test_trainer(tmp_path, caplog):
    import transformers

    def fit(dataset, for_evaluation=None):
        arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=4, **ARGUMENTS)
        trainer = transformers.Trainer(language_model(), arguments, train_dataset=dataset, eval_dataset=for_evaluation)
        return trainer.train().global_step, trainer.evaluate()["eval_loss"]

    with pytest.raises(IndexError, match="60000"):
        fit(texts(60000))
    table = texts(60000)
    for dataset in (table, table.to_list()):
        caplog.clear()
        steps, loss = fit(*(gpuguard.skip_bad(dataset, VOCABULARY, training=training) for training in (True, False)))
        assert steps == 12 and 3 < loss < 5
        assert re.search(r"dataset\[13\].*: label 60000 at \[3\]", caplog.messages[0])


@needs("trl")
@pytest.mark.parametrize("streaming", [False, True])
def test_trl_prepares_the_dataset_and_it_stays_protected(streaming, tmp_path, caplog):
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    table = texts(60000).to_iterable_dataset() if streaming else texts(60000)

    def largest_label(dataset, **options):
        config = trl.SFTConfig(tmp_path, max_steps=6, bf16=False, max_length=12, **ARGUMENTS, **options)
        trainer = trl.SFTTrainer(language_model(), config, train_dataset=dataset, processing_class=tokenizer)
        return max(int(batch["labels"].max()) for batch in trainer.get_train_dataloader()), trainer

    for options in [{"packing": True, "packing_strategy": "wrapped"}, {}]:
        assert largest_label(table, **options)[0] == 60000
        largest, trainer = largest_label(gpuguard.skip_bad(table, VOCABULARY, training=True), **options)
        assert largest < VOCABULARY
    assert trainer.train().global_step == 6
    assert trainer.evaluate(gpuguard.skip_bad(table, VOCABULARY, training=False))["eval_loss"] > 0
    assert any("label 60000 at [3]" in message for message in caplog.messages)


@needs("lightning")
def test_lightning(caplog):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(2, 3)

        def training_step(self, batch):
            return F.cross_entropy(self.linear(batch[0]), batch[1])

        def validation_step(self, batch):
            self.training_step(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(dataset):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet)
        trainer.fit(Classifier(), DataLoader(dataset, 4), DataLoader(dataset, 4))
        return trainer.global_step

    rows = [(torch.ones(2), 38 if index == 13 else index % 3) for index in range(24)]
    with pytest.raises(IndexError, match="38"):
        fit(rows)
    assert fit(gpuguard.skip_bad(rows, 3, training=True)) == 18
    assert [text for text in caplog.messages if "skip_bad" in text] == [
        "gpuguard: skip_bad replaced dataset[13]: label 38"
    ]


@needs("timm")
def test_timm_with_mixup(tmp_path):
    from PIL import Image
    from timm.data import FastCollateMixup, ImageDataset, create_loader

    for index in range(16):
        (tmp_path / f"class{index % 2}").mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), (index, 0, 0)).save(tmp_path / f"class{index % 2}" / f"{index}.png")
    raw = ImageDataset(str(tmp_path))
    raw.reader.samples[5] = (raw.reader.samples[5][0], 38)

    def shapes(dataset):
        mixup = FastCollateMixup(mixup_alpha=1.0, num_classes=2)
        options = {"num_workers": 1, "persistent_workers": False, "device": torch.device("cpu")}
        loader = create_loader(dataset, (3, 8, 8), 4, is_training=True, collate_fn=mixup, **options)
        return [(len(images), *targets.shape) for images, targets in loader]

    with pytest.raises(RuntimeError, match="38"):
        shapes(raw)
    assert shapes(gpuguard.skip_bad(raw, 2, training=True)) == [(4, 4, 2)] * 4
    assert [finding.sample for finding in gpuguard.findings()] == [5]


def torchrun(program, *arguments, status=0):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else None}
    command = [sys.executable, *launcher, f"--master-port={free_port()}", program, *arguments]
    return run(*command, env=loopback, status=status, timeout=600)


on_two_ranks = pytest.mark.skipif(os.name == "nt", reason="torchrun's store needs libuv")
END_OF_JOB = """
    finished = torch.distributed.barrier(async_op=True)
    finished.wait()
    torch.distributed.destroy_process_group()
"""


@needs("transformers", "accelerate", "datasets")
@on_two_ranks
def test_trainers_evaluation_is_exact_on_two_ranks(tmp_path):
    program = """
    import sys, datasets, torch, transformers, gpuguard

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels), "rows": x[:, 0]}

    rows = [{"x": [float(row)], "labels": 38 if row in (3, 4, 20) else row % 3} for row in range(26)]
    table = datasets.Dataset.from_list(rows)
    options = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_train_epochs": 1}
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(sys.argv[1], use_cpu=True, ddp_backend="gloo", **options, **quiet)
    trainer = transformers.Trainer(Model(1, 3), arguments, train_dataset=gpuguard.skip_bad(table, 3, training=True))
    assert trainer.train().global_step == 4 and arguments.world_size == 2
    good = [row for row in range(26) if row not in (3, 4, 20)]
    for raw in (rows, table):
        dataset = gpuguard.skip_bad(raw, 3, training=False, process_group=torch.distributed.group.WORLD)
        assert trainer.predict(dataset).predictions.tolist() == dataset.indices == good
    stream = gpuguard.skip_bad(table.to_iterable_dataset(), 3, training=False)
    assert trainer.predict(stream).predictions.tolist() == good
    """
    torchrun(script(tmp_path, program, END_OF_JOB), tmp_path)


@on_two_ranks
def test_two_ranks_share_an_audit_and_fail_together(tmp_path):
    program = """
    import pytest, torch, gpuguard

    torch.distributed.init_process_group("gloo")
    rank, group = torch.distributed.get_rank(), torch.distributed.group.WORLD

    class Rows:
        def __init__(self, size, failing_rank=None):
            self.size, self.failing_rank, self.reads = size, failing_rank, 0

        def __len__(self):
            return self.size

        def __getitem__(self, index):
            self.reads += 1
            if rank == self.failing_rank:
                raise MemoryError("no room")
            return torch.tensor(torch.nan if index == 600 else 0.0), 38 if index % 250 == 0 else index % 3

    for size in (1001, 1):
        report = gpuguard.audit(rows := Rows(size), 3, process_group=group, num_workers=0)
        assert report == gpuguard.audit(Rows(size), 3) and abs(rows.reads - size / 2) < 3
    assert gpuguard.audit(Rows(1001), 3, process_group=group, num_workers=rank) == gpuguard.audit(Rows(1001), 3)

    samples = [{"id": row, "label": 38 if row in (4, 7) else 0} for row in range(9)]
    for stream in (samples[rank::2], samples):
        report = gpuguard.audit(iter(stream), 3, process_group=group)
        assert [(bad.sample, bad.id) for bad in report.bad] == [(4, "4"), (7, "7")] and report.counts[0] == 7

    with pytest.raises(MemoryError if rank else RuntimeError, match="no room" if rank else "on rank 1.*no room"):
        gpuguard.audit(Rows(1001, failing_rank=1), 3, process_group=group)
    with pytest.raises(ValueError, match="same dataset"):
        gpuguard.audit(Rows(10 + rank), 3, process_group=group)
    with pytest.raises(TypeError, match="process_group must be a group"):
        gpuguard.audit(Rows(10), 3, process_group=True)
    """
    torchrun(script(tmp_path, program, END_OF_JOB))


@needs("torchmetrics")
@on_two_ranks
def test_the_example_finishes_on_two_ranks_and_names_its_four_bad_files():
    example = ROOT / "examples" / "skip_bad.py"
    assert "ends with" not in torchrun(example, "--unprotected", status=1).stdout
    done = torchrun(example)
    first, second = re.findall("sum to (.*)", done.stdout)
    scores = [float(score) for score in re.findall("mIoU (.*)", done.stdout)]
    assert first == second and len(scores) == 3 and scores[-1] > 0.9
    for named in [
        r"dataset\[11\], .*train.image_011\.npy.*: ValueError",
        r"dataset\[37\], .*train.mask_037\.png: label 38 at \[4, 4\]",
        r"dataset\[58\], .*train.image_058\.npy.*: NaN in sample\[0\] at \[0, 2, 3\]",
        r"dataset\[9\], .*val.mask_009\.png: label 38",
    ]:
        assert 1 <= len(re.findall(f"gpuguard: skip_bad .*{named}", done.stderr)) <= 2, done.stderr
