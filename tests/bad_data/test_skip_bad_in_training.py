"""Real trainers finish over bad samples with `skip_bad`, and fail without it."""

import os
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, free_port, needs, run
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

    def fit(dataset):
        arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=4, **ARGUMENTS)
        trainer = transformers.Trainer(language_model(), arguments, train_dataset=dataset, eval_dataset=dataset)
        return trainer.train().global_step, trainer.evaluate()["eval_loss"]

    with pytest.raises(IndexError, match="60000"):
        fit(texts(60000))
    table = texts(60000)
    for dataset in (table, table.to_list()):
        caplog.clear()
        steps, loss = fit(gpuguard.skip_bad(dataset, VOCABULARY, training=True))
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


@needs("torchmetrics")
@pytest.mark.skipif(os.name == "nt", reason="torchrun's store needs libuv")
def test_the_example_finishes_on_two_ranks_and_names_its_four_bad_files():
    def torchrun(*arguments, status):
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command = [sys.executable, *launcher, f"--master-port={free_port()}", ROOT / "examples" / "skip_bad.py"]
        loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else None}
        return run(*command, *arguments, env=loopback, status=status, timeout=300)

    assert "ends with" not in torchrun("--unprotected", status=1).stdout
    done = torchrun(status=0)
    first, second = re.findall("sum to (.*)", done.stdout)
    scores = [float(score) for score in re.findall("mIoU (.*)", done.stdout)]
    assert first == second and len(scores) == 3 and scores[-1] > 0.9
    for named in [
        r"dataset\[11\], .*train.image_011\.npy.*: ValueError",
        r"dataset\[37\], .*train.mask_037\.png: label 38 at \[4, 4\]",
        r"dataset\[58\], .*train.image_058\.npy.*: NaN in sample\[0\] at \[0, 2, 3\]",
        r"dataset\[9\], .*val.mask_009\.png: label 38",
    ]:
        assert 1 <= len(re.findall(named, done.stderr)) <= 2, done.stderr
