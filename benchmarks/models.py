"""Whole training steps: each rival's time over stock torch's. Weights are random.

Batches come from pinned memory without blocking and no loop reads the loss, so the host may run ahead.
That is the worst case for a wait.
"""

import argparse
import functools
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timing import SIMULATED, Rival, installed, machine, print_table, race, ratio, use_a_gpu
from torch import Tensor, nn

#: Called wherever a careful user would check indices by hand.
Check = Callable[[Tensor, int], None]
Step = Callable[[Check], object]
#: Picks the full size, or the small one.
Size = Callable[[Any, Any], Any]

WATCHED_WAITS = 100  # a watched line waits at its first calls, which a long job does not notice
LOADING_SHARE = 0.8


def unchecked(indices: Tensor, size: int) -> None:
    pass


def by_hand(indices: Tensor, size: int) -> None:
    is_bad = ((indices < 0) | (indices >= size)).any().item()
    assert SIMULATED or not is_bad  # a nulled kernel leaves whatever was in that memory


def training(model: nn.Module, loss: Callable[..., Tensor], *makers: Callable[[], Tensor], sgd: bool = False) -> Step:
    batches = itertools.cycle([[make().pin_memory() for make in makers] for _ in range(3)])
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, 1e-4) if sgd else torch.optim.AdamW(parameters, 1e-5, fused=True)

    def step(check: Check) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(check, *(tensor.to("cuda", non_blocking=True) for tensor in next(batches)))
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def classifying(classes: int, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def loss(check: Check, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = forward(check, inputs)
        check(labels, classes)
        return F.cross_entropy(logits, labels.long())

    return loss


def transformer(kind: str, name: str, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    with torch.device("cuda"):
        return getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(name, **options)).train()


def language_model(name: str, shape: Sequence[int], **options: Any) -> Step:
    model = transformer("AutoModelForCausalLM", name, **options)

    def loss(check: Check, ids: Tensor) -> Tensor:
        check(ids, model.config.vocab_size)
        return model(ids, labels=ids, use_cache=False).loss

    return training(model, loss, lambda: torch.randint(model.config.vocab_size, shape))


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt2(size: Size) -> Step:
    return language_model("gpt2", size((16, 1024), (2, 8)), **size({}, SMALL))


def llama_1b(size: Size) -> Step:
    full = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    return language_model("llama", size((2, 1024), (2, 8)), **size(full, SMALL))


def bert(size: Size) -> Step:
    model, batch = (
        transformer("AutoModelForSequenceClassification", "bert", num_labels=4, **size({}, SMALL)),
        size(64, 2),
    )

    def forward(check: Check, ids: Tensor) -> Tensor:
        check(ids, 30_000)
        return model(ids).logits

    makers = lambda: torch.randint(30_000, (batch, 128)), lambda: torch.randint(4, (batch,))
    return training(model, classifying(4, forward), *makers)


def vision(model: nn.Module, classes: int, images: Sequence[int], labels: Sequence[int]) -> Step:
    model.to("cuda", memory_format=torch.channels_last)

    def forward(check: Check, pixels: Tensor) -> Tensor:
        output = model(pixels.permute(0, 3, 1, 2) / 255)
        return output["out"] if isinstance(output, dict) else output

    makers = (
        lambda: torch.randint(256, (*images, 3), dtype=torch.uint8),
        lambda: torch.randint(classes, labels, dtype=torch.uint8 if classes < 256 else torch.int64),
    )
    return training(model, classifying(classes, forward), *makers, sgd=True)


def resnet50(size: Size) -> Step:
    from torchvision.models import resnet50

    images = size((128, 224, 224), (2, 32, 32))
    return vision(resnet50(), 1000, images, images[:1])


def deeplab(size: Size) -> Step:
    from torchvision.models.segmentation import deeplabv3_resnet50

    images = size((8, 512, 512), (2, 32, 32))
    return vision(deeplabv3_resnet50(weights_backbone=None, num_classes=19), 19, images, images)


def recommender(size: Size, table: type[nn.Module] = nn.Embedding, bag: Sequence[int] = ()) -> Step:
    rows, batch = size((100_000, 8192), (100, 8))
    with torch.device("cuda"):
        tables = nn.ModuleList(table(rows, 64) for _ in range(26))
        top = nn.Sequential(nn.Linear(26 * 64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 2))

    def forward(check: Check, ids: Tensor) -> Tensor:
        for column in ids:
            check(column, rows)
        return top(torch.cat([table(column) for table, column in zip(tables, ids, strict=True)], 1))

    model = nn.ModuleList([tables, top])
    makers = lambda: torch.randint(rows, (26, batch, *bag)), lambda: torch.randint(2, (batch,))
    return training(model, classifying(2, forward), *makers, sgd=True)


def recommender_bags(size: Size) -> Step:
    return recommender(size, nn.EmbeddingBag, (4,))


def graph_attention(size: Size) -> Step:
    from torch_geometric.nn import GAT

    model, nodes = GAT(128, 128, 4, 40, heads=4, add_self_loops=False).cuda(), size(50_000, 50)
    features, edges = torch.randn(nodes, 128, device="cuda"), torch.randint(nodes, (2, 6 * nodes), device="cuda")
    labels = torch.randint(40, (nodes,), device="cuda")

    def loss(check: Check) -> Tensor:
        check(edges, nodes)
        check(labels, 40)
        return F.cross_entropy(model(features, edges), labels)

    return training(model, loss)


def small_mlp(size: Size) -> Step:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)).cuda()
    loss = classifying(10, lambda _, x: model(x))
    return training(model, loss, lambda: torch.randn(256, 784), lambda: torch.randint(10, (256,)))


def denoising(size: Size) -> Step:
    """A regression. No check syncs for its loss, so reading that loss is the only wait in a step."""
    width, shape = size((256, (32, 4, 64, 64)), (4, (2, 4, 8, 8)))
    blocks = [layer for _ in range(size(12, 1)) for layer in (nn.Conv2d(width, width, 3, padding=1), nn.SiLU())]
    model = nn.Sequential(nn.Conv2d(4, width, 1), *blocks, nn.Conv2d(width, 4, 1)).cuda()

    def loss(check: Check, images: Tensor, noise: Tensor) -> Tensor:
        return F.mse_loss(model(images + noise), noise)

    return training(model, loss, lambda: torch.randn(shape), lambda: torch.randn(shape))


def slow_loading(size: Size) -> Step:
    """The same regression, with loading on the main thread that takes most of the time for which the GPU works.

    Without a wait the host loads the next batch meanwhile, so this is where reading the loss costs the most.
    """
    train = denoising(size)
    seconds = race({"train": Rival(functools.partial(train, unchecked))}, 3, 1, torch.cuda.synchronize)["train"][0]

    def step(check: Check) -> None:
        time.sleep(LOADING_SHARE * seconds)
        train(check)

    return step


def gpt2_sampling(size: Size) -> Step:
    model = transformer("AutoModelForCausalLM", "gpt2", **size({}, SMALL)).eval().bfloat16()
    ids, tokens = torch.randint(50_000, (8, 32), device="cuda"), size(16, 2)
    options = {"do_sample": True, "min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}

    def step(check: Check) -> None:
        check(ids, 50_257)
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    return step


MODELS = {
    build.__name__: build
    for build in (
        *(gpt2, llama_1b, bert, resnet50, deeplab),
        *(recommender, recommender_bags, graph_attention, small_mlp, gpt2_sampling),
        *(denoising, slow_loading),
    )
}
SETTINGS = {
    "default": {},
    '`nan="off"`': {"nan": "off"},
    "record": {"mode": "record"},
    "deferred": {"mode": "deferred"},
    '`watch="all"`': {"watch": "all"},
}


def measure(name: str, small: bool, rounds: int, alone: bool = False) -> dict[str, list[float]]:
    step = MODELS[name](lambda full, tiny: tiny if small else full)
    plain = functools.partial(step, unchecked)
    rivals = {"stock": Rival(plain)}
    if not alone:
        rivals |= {"stock again": Rival(plain), "hand-written": Rival(functools.partial(step, by_hand))}
        rivals |= {label: Rival(plain, functools.partial(installed, **each)) for label, each in SETTINGS.items()}
        for settings in ({}, {"watch": "all"}):  # They watch x[index] at different keys, and see different calls.
            with installed(**settings):
                for _ in range(1 if small else WATCHED_WAITS + 1):
                    plain()
    # At least three steps a round, so that what a wait costs the next step is counted.
    seconds = race({"stock": rivals["stock"]}, 1, 1, torch.cuda.synchronize)["stock"][0]
    return race(rivals, 1 if small else max(3, round(0.05 / seconds)), rounds, torch.cuda.synchronize)


def each_model(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, list[float]]]]:
    for name in options.models:
        if SIMULATED and name == "gpt2_sampling":  # generate() reads from the GPU whether it has finished
            print(f"{name} is skipped: it needs a real GPU", file=sys.stderr)
            continue
        try:
            yield name, measure(name, options.small, options.rounds, options.stock_alone)
        except ModuleNotFoundError as missing:
            print(f"{name} is skipped: it needs {missing.name}", file=sys.stderr)
        gc.collect()
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--small", action="store_true", default=SIMULATED, help="the default on the simulator")
    parser.add_argument("--stock-alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    use_a_gpu()
    if options.stock_alone:
        print(json.dumps({name: statistics.median(times["stock"]) for name, times in each_model(options)}))
        return

    # The driver reads the variable once, so this rival needs a process of its own.
    child = [sys.executable, *sys.argv, "--stock-alone"]
    blocking = json.loads(subprocess.check_output(child, env={**os.environ, "CUDA_LAUNCH_BLOCKING": "1"}))
    columns = ["stock again", *SETTINGS, "hand-written"]
    rows = (
        [name, f"{1000 * stock:.1f}", *(f"{ratio(times, c):.3f}" for c in columns), f"{blocking[name] / stock:.3f}"]
        for name, times in each_model(options)
        for stock in [statistics.median(times["stock"])]
    )
    print_table(machine(), ["model", "stock, ms", *columns, "`CUDA_LAUNCH_BLOCKING=1`"], rows)


if __name__ == "__main__":
    main()
