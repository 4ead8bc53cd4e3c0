"""One bad label under each library that the manual lists: the sample is named, and the job can survive it."""

import os
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import QUICK, caught_warnings, free_port, needs, needs_version, run, sanitizes, script
from loops import Labelled, assert_named_in_every_mode, failure, named, train
from torch.utils.data import DataLoader

import gpuguard

pytestmark = pytest.mark.slow


@needs("transformers", "accelerate", "datasets")
@pytest.mark.gpu
def test_trainer(tmp_path, device="cuda"):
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

    def classify(classes, smoothing):
        small = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        config = transformers.BertConfig(num_labels=classes, num_attention_heads=1, **small)
        options = {"max_steps": 1, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, label_smoothing_factor=smoothing, **options)
        arguments._n_gpu = 1
        rows = [{"input_ids": [1, 2], "labels": label} for label in (0, 1, 4)]
        model = transformers.BertForSequenceClassification(config)
        return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss

    for smoothing, where in [(0.1, "through transformers/trainer_pt_utils.py"), (0, "BertForSequenceClassification")]:
        error = failure(classify, 2, smoothing)
        assert (error.sample, error.caller[0]) == (2, __file__) and where in str(error)
        assert "label 4 needs 5" in error.hint
    assert 0 < classify(5, 0.1) < 10
    assert_named_in_every_mode("dataset[7]", device, fit, "labels", datasets.Dataset.from_list, 4)


@needs("accelerate")
@pytest.mark.gpu
def test_accelerate(device="cuda"):
    import accelerate

    gpuguard.install()
    prepare = accelerate.Accelerator(cpu=device == "cpu").prepare
    assert named(train, prepare(DataLoader(Labelled(130, 137), 4)), device) == (130, None)
    loader = prepare(DataLoader(Labelled(137), 16, shuffle=True))
    assert_named_in_every_mode("dataset[137], dataset.files[137] is rows/137.npy", device, train, loader, device)


@needs("lightning")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.gpu
def test_lightning(tmp_path, device="cuda"):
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
    assert named(fit, clean, DataLoader(bad, 16)) == (137, None)
    error = failure(fit, DataLoader(bad, 8))
    assert error.caller[0] == __file__ and re.search(r"gpuguard.skip_bad\(dataset, 5, .*key=1", error.hint)
    assert named(fit, {"one": clean, "other": DataLoader(bad, 16, shuffle=True)}) == (137, None)
    assert_named_in_every_mode(
        "dataset[137], dataset.files[137] is rows/137.npy", device, fit, DataLoader(bad, 16, shuffle=True), clean
    )


@needs("timm", "PIL")
@pytest.mark.gpu
def test_timm(tmp_path):
    from PIL import Image
    from timm.data import ImageDataset, create_transform
    from timm.loss import LabelSmoothingCrossEntropy

    for index in range(24):
        folder = tmp_path / ("stray" if index == 23 else f"class{index % 3}")
        folder.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), (index, 0, 0)).save(folder / f"{index}.png")
    dataset = ImageDataset(str(tmp_path), transform=create_transform(8))

    def fit(dataset):
        model = torch.nn.Linear(192, 3).cuda()
        for images, labels in DataLoader(dataset, 4, shuffle=True):
            LabelSmoothingCrossEntropy()(model(images.cuda().flatten(1)), labels.cuda()).backward()
        return model.weight.grad.isfinite().all().item()

    gpuguard.install()
    error = failure(fit, dataset)
    assert f"sample   dataset[23], {tmp_path / 'stray' / '23.png'}\n" in str(error)
    assert fit(gpuguard.skip_bad(dataset, 3, training=True))


@needs("torchmetrics")
@sanitizes
def test_torchmetrics():
    from torchmetrics.classification import MulticlassAccuracy

    def fit(dataset):
        model, accuracy = torch.nn.Linear(3, 5), MulticlassAccuracy(5)
        for inputs, labels in DataLoader(dataset, 8):
            F.cross_entropy(logits := model(inputs), labels).backward()
            accuracy.update(logits, labels)
        return accuracy.compute().item()

    gpuguard.install()
    assert named(fit, Labelled(137)) == (137, None)
    assert 0 < fit(gpuguard.skip_bad(Labelled(137), 5, training=True)) < 1
    gpuguard.install(tolerate=10)
    with caught_warnings(), pytest.raises(RuntimeError) as caught:
        fit(Labelled(137))
    assert not isinstance(caught.value, gpuguard.OutOfRangeError)


@needs("torchvision")
@pytest.mark.gpu
def test_detection():
    from torchvision.models.detection.retinanet import RetinaNetClassificationHead

    labels = torch.randint(80, (40, 6), generator=torch.Generator().manual_seed(0))
    labels[33, 2] = 91
    dataset = [(torch.zeros(1), {"labels": row, "boxes": torch.rand(6, 4)}) for row in labels]
    head = RetinaNetClassificationHead(4, 1, 80)

    def fit(dataset):
        outputs, matched = {"cls_logits": torch.zeros(2, 6, 80).cuda()}, [torch.arange(6).cuda()] * 2
        batches = DataLoader(dataset, 2, collate_fn=lambda samples: [target for _, target in samples])
        on_gpu = ([{name: value.cuda() for name, value in target.items()} for target in batch] for batch in batches)
        return len([head.compute_loss(targets, outputs, matched).item() for targets in on_gpu])

    gpuguard.install(watch="all")
    assert named(fit, dataset) == (33, None)
    assert fit(gpuguard.skip_bad(dataset, 80, training=True)) == 20


@needs("torch_geometric")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="its import needs TorchScript")
@pytest.mark.gpu
def test_pytorch_geometric():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.nn import GCNConv

    def graphs(label=1, node=2):
        rows = [Data(torch.rand(3, 2), torch.tensor([[0, 1], [1, 2]]), y=torch.randint(5, (3,))) for _ in range(24)]
        rows[13].y[1], rows[13].edge_index[1, 1] = label, node
        return rows

    def fit(dataset):
        layer = GCNConv(2, 5).cuda()
        batches = (batch.cuda() for batch in GraphLoader(dataset, 4))
        return len([F.cross_entropy(layer(batch.x, batch.edge_index), batch.y).item() for batch in batches])

    gpuguard.install()
    assert named(fit, graphs(label=38)) == (13, None)
    assert fit(gpuguard.skip_bad(graphs(label=38), 5, key="y", training=True)) == 6
    assert failure(fit, graphs(node=99)).sample in (None, 13)


@needs_version("torch", "2.6")
def test_torch_compile():
    exec(QUICK)
    gpuguard.install(compiled=True)
    loss = torch.compile(lambda labels: F.cross_entropy(torch.zeros(8, 5), labels))

    def fit(dataset):
        return len([loss(labels) for _, labels in DataLoader(dataset, 8, shuffle=True)])

    assert named(fit, Labelled(137)) == (137, None)
    assert fit(gpuguard.skip_bad(Labelled(137), 5, training=True)) == 25


@pytest.mark.skipif(os.name == "nt", reason="torchrun's store needs libuv")
def test_several_ranks(tmp_path):
    program = """
    import gpuguard; gpuguard.install(mode="deferred")
    import torch

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 5))
    rows = [(torch.ones(3), 38 if index == 37 else index % 5) for index in range(64)]
    sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
    for inputs, labels in torch.utils.data.DataLoader(rows, 8, sampler=sampler):
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    """
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", script(tmp_path, program)]
    log = run(*command, env={"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else None}, status=1).stderr
    assert "  sample   dataset[37]\n" in log and "  rank     1 of 2" in log
