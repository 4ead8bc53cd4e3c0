"""One clip of two hundred is silent, and its loss is NaN. gpuguard names the operation, the line and the file."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gpuguard


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Conv1d(1, 8, 16, stride=8, bias=False)
        self.head = nn.Linear(8, 2)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        energy = self.filters(audio[:, None]).square().mean(-1)
        return self.head(energy.log())


def make_clips() -> list[dict[str, object]]:
    def clip(number: int) -> dict[str, object]:
        loudness = 0 if number == 137 else 1 + 9 * (number % 2)
        return {"audio": loudness * torch.randn(256), "label": number % 2, "path": f"clips/{number:04}.wav"}

    return [clip(number) for number in range(200)]


def train(device: str) -> None:
    torch.manual_seed(0)
    model = Classifier().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(make_clips(), batch_size=8):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch["audio"].to(device)), batch["label"].to(device))
        try:
            loss.backward()
        except gpuguard.NonFiniteError as error:
            print(f"Skipped the batch with {error.source}, whose {error.op} was not finite.")
            continue
        optimizer.step()
    print(f"The last loss is {loss.item():.2f}.\n", flush=True)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print("# By default gpuguard only prints", flush=True)
    gpuguard.install()
    train(device)
    print('# With nan="raise" the loop can skip the batch', flush=True)
    gpuguard.install(nan="raise")
    train(device)
