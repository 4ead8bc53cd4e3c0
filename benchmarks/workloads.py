"""What is timed. Each builds a step, which calls `check(indices, size)` wherever a careful user would."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Check = Callable[[Tensor, int], None]
Step = Callable[[Check], object]


def cross_entropy() -> Step:
    logits, target = torch.randn(64, 10, device="cuda"), torch.randint(10, (64,), device="cuda")

    def step(check: Check) -> None:
        check(target, 10)
        F.cross_entropy(logits, target)

    return step


def embedding() -> Step:
    table, ids = torch.randn(1000, 64, device="cuda"), torch.randint(1000, (8, 128), device="cuda")

    def step(check: Check) -> None:
        check(ids, 1000)
        F.embedding(ids, table)

    return step


def _training(model: nn.Module, loss: Callable[[Check], Tensor]) -> Step:
    optimizer = torch.optim.SGD(model.cuda().parameters(), lr=1e-3)

    def step(check: Check) -> None:
        optimizer.zero_grad()
        loss(check).backward()
        optimizer.step()

    return step


def transformer() -> Step:
    words, places, head = nn.Embedding(1000, 128), nn.Embedding(64, 128), nn.Linear(128, 1000)
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)))
    ids, positions = torch.randint(1000, (8, 64), device="cuda"), torch.arange(64, device="cuda")

    def loss(check: Check) -> Tensor:
        check(ids, 1000)
        check(positions, 64)
        logits = head(layers(words(ids) + places(positions)))
        check(ids, 1000)
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())

    return _training(nn.ModuleList([words, places, layers, head]), loss)


def segmentation() -> Step:
    blocks = [(nn.Conv2d(inputs, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU()) for inputs in (3, 32, 32, 32)]
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv2d(32, 19, 1))
    image, mask = torch.randn(4, 3, 128, 128, device="cuda"), torch.randint(19, (4, 128, 128), device="cuda")

    def loss(check: Check) -> Tensor:
        logits = model(image)
        check(mask, 19)
        return F.cross_entropy(logits, mask)

    return _training(model, loss)


def message_passing() -> Step:
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))
    features, labels = torch.randn(2000, 64, device="cuda"), torch.randint(64, (2000,), device="cuda")
    sources, destinations = torch.randint(2000, (2, 10_000), device="cuda")

    def loss(check: Check) -> Tensor:
        x = features
        for layer in layers:
            check(sources, 2000)
            messages = x.index_select(0, sources)
            check(destinations, 2000)
            x = layer(x.index_add(0, destinations, messages, alpha=0.1)).tanh()
        check(labels, 64)
        return F.cross_entropy(x, labels)

    return _training(layers, loss)


class Workload(NamedTuple):
    build: Callable[[], Step]
    steps_a_round: int
    checks: str = "losses,embeddings"


WORKLOADS = {
    "cross_entropy": Workload(cross_entropy, 200),
    "embedding": Workload(embedding, 200),
    "transformer": Workload(transformer, 3),
    "segmentation": Workload(segmentation, 8),
    "index-heavy": Workload(message_passing, 5, "all"),
}
