"""Three ways in which a segmentation mask goes wrong, and what gpuguard says of each."""

import torch
import torch.nn.functional as F

import gpuguard

gpuguard.install()
device = "cuda" if torch.cuda.is_available() else "cpu"


def train_step(classes: int, mask: torch.Tensor) -> None:
    model = torch.nn.Conv2d(3, classes, 3, padding=1, device=device)
    image = torch.rand(1, 3, *mask.shape, device=device)
    F.cross_entropy(model(image), mask[None].to(device)).backward()


street = torch.randint(19, (16, 16))
street[12:] = 255
binary = torch.zeros(16, 16, dtype=torch.int64)
binary[4:12, 4:12] = 255
resized = F.interpolate(binary[None, None].float(), size=24, mode="bilinear")[0, 0].round().long()

for title, classes, mask in [
    ("Unlabelled pixels", 19, street),
    ("A black and white image as the mask", 2, binary),
    ("The same, resized", 2, resized),
]:
    try:
        train_step(classes, mask)
    except gpuguard.OutOfRangeError as error:
        print(f"# {title}\n{error}\n")

# Better still, find it when the mask is loaded, where you know the file's name.
gpuguard.check_targets(street.numpy(), 19, ignore_index=255, name="street.png")
print("With ignore_index=255, the first mask is fine.")
