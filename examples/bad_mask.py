"""One mask file of two hundred has a stray label, and training sees random crops of the masks.

The error names the file, and an audit shows that it is the only one.

Needs `pip install pillow numpy`.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import gpuguard

CLASSES = 19
VOID = 255
SIZE = 32
CROP = 20


class Masks(Dataset):
    def __init__(self, folder: Path) -> None:
        self.masks = sorted(folder.glob("*.png"))

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        mask = torch.tensor(np.array(Image.open(self.masks[index]))).long()
        top, left = torch.randint(SIZE - CROP + 1, (2,)).tolist()
        return torch.rand(3, CROP, CROP), mask[top : top + CROP, left : left + CROP]


def write_masks(folder: Path) -> None:
    for number, mask in enumerate(np.random.default_rng(0).integers(CLASSES, size=(200, SIZE, SIZE), dtype=np.uint8)):
        mask[-1] = VOID
        if number == 137:
            mask[14:17, 14:18] = 38
        Image.fromarray(mask).save(folder / f"mask_{number:04}.png")


def train(dataset: Masks) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Conv2d(3, CLASSES, 1, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for images, masks in DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2):
        optimizer.zero_grad()
        F.cross_entropy(model(images.to(device)), masks.to(device), ignore_index=VOID).backward()
        optimizer.step()


if __name__ == "__main__":
    gpuguard.install()
    with tempfile.TemporaryDirectory() as folder:
        write_masks(Path(folder))
        dataset = Masks(Path(folder))
        try:
            train(dataset)
        except gpuguard.OutOfRangeError as error:
            print(f"# Training\n{error}\n")
        print(f"# The audit\n{gpuguard.audit(dataset, CLASSES, ignore_index=VOID)}")
