"""A segmentation job on two ranks survives four bad files, and names each of them.

    torchrun --standalone --nproc-per-node 2 examples/skip_bad.py [--unprotected]

One image is truncated, one mask has a stray label, one image holds a NaN, and one validation mask is bad. The job
uses gloo on the CPU. It needs `pip install pillow numpy torchmetrics`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchmetrics.classification import MulticlassJaccardIndex

import gpuguard

CLASSES = 4
VOID = 255
EPOCHS = 3


class Scans(Dataset):
    def __init__(self, folder: Path) -> None:
        self.images = sorted(folder.glob("image_*.npy"))
        self.masks = sorted(folder.glob("mask_*.png"))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = np.load(self.images[index])
        mask = np.array(Image.open(self.masks[index]))
        return torch.from_numpy(image), torch.from_numpy(mask).long()


def write_scans(folder: Path, count: int, stray_label_in: int, nan_in: int | None = None) -> None:
    folder.mkdir()
    random = np.random.default_rng(count)
    for number in range(count):
        image = random.normal(size=(CLASSES, 16, 16)).astype(np.float32)
        mask = image.argmax(0).astype(np.uint8)
        mask[-1] = VOID
        if number == stray_label_in:
            mask[4:7, 4:8] = 38
        if number == nan_in:
            image[0, 2, 3] = np.nan
        np.save(folder / f"image_{number:03}.npy", image)
        Image.fromarray(mask).save(folder / f"mask_{number:03}.png")


def write_data(root: Path) -> None:
    write_scans(root / "train", 96, stray_label_in=37, nan_in=58)
    write_scans(root / "val", 32, stray_label_in=9)
    truncated = root / "train" / "image_011.npy"
    truncated.write_bytes(truncated.read_bytes()[:500])


def say(line: str) -> None:
    sys.stdout.write(f"{line}\n")  # One write keeps the ranks' lines from mixing.


def train(train_set: Dataset, val_set: Dataset) -> None:
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(CLASSES, CLASSES, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    metric = MulticlassJaccardIndex(CLASSES, ignore_index=VOID)
    sampler = DistributedSampler(train_set)
    train_loader = DataLoader(train_set, batch_size=4, sampler=sampler)
    # A DistributedSampler would repeat a sample to make the ranks' shares equal, and the metric would count it twice.
    own_share = range(dist.get_rank(), len(val_set), dist.get_world_size())
    val_loader = DataLoader(val_set, batch_size=4, sampler=own_share)

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for images, masks in train_loader:
            loss = F.cross_entropy(model(images), masks, ignore_index=VOID)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        metric.reset()
        with torch.no_grad():
            for images, masks in val_loader:
                metric.update(model.module(images), masks)
        mean_iou = metric.compute()
        if dist.get_rank() == 0:
            say(f"epoch {epoch}: validation mIoU {mean_iou:.3f}")

    total = sum(weight.double().abs().sum().item() for weight in model.parameters())
    say(f"rank {dist.get_rank()} ends with weights that sum to {total}")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--unprotected", action="store_true", help="leave out skip_bad, and see the job fail")
    options = parser.parse_args()

    gpuguard.install()
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_data(root)  # Each rank writes its own copy of the same files.
        train_set = Scans(root / "train")
        val_set = Scans(root / "val")
        if not options.unprotected:
            train_set = gpuguard.skip_bad(train_set, CLASSES, training=True, ignore_index=VOID)
            val_set = gpuguard.skip_bad(val_set, CLASSES, training=False, ignore_index=VOID)
        train(train_set, val_set)

    # Keep the handle. Otherwise a thread of gloo's frees the last collectives, and aborts if Python is exiting by then.
    finished = dist.barrier(async_op=True)
    finished.wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
