"""Small training jobs with one fault each, and what a right finding says about them.

A job returns its model, its dataset's tensors, and a function from a batch to the loss. The fault is in sample 21,
which the loader delivers at step 3. A comment `# origin: NAME` marks the line that is to blame.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

SAMPLES = 40
BATCH_SIZE = 8
BAD_SAMPLE = 21
# The loader's order is fixed, and differs from the dataset's so that a row is never its sample's index.
ORDER = [(7 * i + 15) % SAMPLES for i in range(SAMPLES)]
BAD_STEP = 3


@dataclasses.dataclass
class Fault:
    build: Callable
    op: str | None
    #: Words that the finding must have.
    says: str = ""
    module: str | None = None
    #: The end of the path of the innermost file outside torch, if the line has no marker.
    file: str | None = None
    sample: int | None = BAD_SAMPLE
    #: False where the graph has not saved the input as it was loaded, so that the sample is only likely.
    sample_is_fact: bool = True
    #: The fault leaves the loss finite, and is in its gradient.
    in_gradient: bool = False
    #: The loss is finite even once the weights are NaN, so only a look at the gradients can find the fault.
    stays_hidden: bool = False
    scale: float | None = None
    clip: bool = False
    epochs: int = 1
    optimizer: type = torch.optim.SGD

    @property
    def name(self):
        return self.build.__name__

    @property
    def line(self):
        """Return the marked line's file and number, or None."""
        path = inspect.getsourcefile(self.build)
        with open(path, encoding="utf-8") as source:
            lines = [text.partition("# origin:")[2].split() for text in source]
        return next(((path, number) for number, names in enumerate(lines, 1) if self.name in names), None)


def collect_into(faults):
    def fault(*args, **options):
        def register(build):
            faults[build.__name__] = Fault(build, *args, **options)
            return build

        return register

    return fault


def train(fault, device="cpu"):
    """Run the job, and return its weights, its gradients and the state of the random generator."""
    torch.manual_seed(0)
    model, tensors, loss_of = fault.build()
    model.to(device)
    optimizer = fault.optimizer(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(device, fault.scale or 1, enabled=fault.scale is not None)
    loader = DataLoader(TensorDataset(*tensors), BATCH_SIZE, sampler=ORDER)
    for _ in range(fault.epochs):
        for batch in loader:
            optimizer.zero_grad()
            scaler.scale(loss_of(*(tensor.to(device) for tensor in batch))).backward()
            if fault.clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return [tensor.cpu() for tensor in (*model.state_dict().values(), *gradients, torch.get_rng_state())]


def assert_same_bits(first, second):
    assert len(first) == len(second)
    for one, other in zip(first, second, strict=True):
        assert one.dtype == other.dtype
        assert one.reshape(-1).view(torch.uint8).equal(other.reshape(-1).view(torch.uint8))


def mlp(outputs=4):
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, outputs))


def features(*shape):
    return torch.randn(SAMPLES, *(shape or [6]))


def labels(classes=4, *shape):
    return torch.randint(classes, (SAMPLES, *shape))


def spoiled(tensor, value, *position):
    tensor[(BAD_SAMPLE, *position)] = value
    return tensor


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.out = nn.Linear(16, 16)

    def forward(self, x, padding):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.transpose(1, 2) / 4
        scores = scores.masked_fill(padding[:, None], float("-inf"))  # origin: masked_row masked_row_as_long_as_batch
        return x + self.out(scores.softmax(-1) @ v)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Attention() for _ in range(3))

    def forward(self, x, padding):
        for block in self.blocks:
            x = block(x, padding)
        return x


def padding_mask(length=6):
    return (torch.arange(length) >= 4).repeat(SAMPLES, 1)


FAULTS = {}
fault = collect_into(FAULTS)


@fault("nll_loss", "targets are all ignore_index", sample=None)
def all_labels_ignored():
    model = mlp()
    targets = labels()
    targets[ORDER[16:24]] = -100
    allowed = torch.tensor([0.0, 0, 0, 0, -torch.inf])

    def loss(x, y):
        logits = F.pad(model(x), (0, 1)) + allowed.to(x.device)
        return F.cross_entropy(logits, y)  # origin: all_labels_ignored

    return model, (features(), targets), loss


@fault("log", "which got 0")
def log_of_zero():
    model = mlp()

    def loss(x, y):
        logs = torch.log(model(x).softmax(-1))  # origin: log_of_zero
        return -(F.one_hot(y, 4) * logs).sum(-1).mean()

    return model, (spoiled(features(), 1e4), labels()), loss


@fault("masked_fill", "masked a whole row", "blocks.0")
def masked_row():
    model = Encoder()
    return model, (features(6, 16), spoiled(padding_mask(), True)), lambda *batch: model(*batch).square().mean()


@fault("masked_fill", "masked a whole row", "blocks.0")
def masked_row_as_long_as_batch():
    model = Encoder()
    return model, (features(8, 16), spoiled(padding_mask(8), True)), lambda *batch: model(*batch).square().mean()


@fault("baddbmm", "masked a whole row", "MultiheadAttention")
def masked_row_in_torchs_attention():
    model = nn.MultiheadAttention(16, 2, batch_first=True)

    def loss(x, padding, y):
        output, _ = model(x, x, x, padding)  # origin: masked_row_in_torchs_attention
        return F.cross_entropy(output.mean(1), y)

    return model, (features(6, 16), spoiled(padding_mask(), True), labels(16)), loss


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.up = nn.Linear(16, 32)
        self.dropout = nn.Dropout(0.01)
        self.down = nn.Linear(32, 16, bias=False)

    def forward(self, x):
        hidden = self.dropout(self.up(self.norm(x)).relu().square())
        return x + self.down(hidden)  # origin: float16_overflow in_checkpoint in_reentrant in_selective in_nested


class LanguageModel(nn.Module):
    """Token 49 drives one channel of its second block, as an outlier feature would."""

    def __init__(self, run_block):
        super().__init__()
        self.run_block = run_block
        self.embedding = nn.Embedding(50, 16)
        self.blocks = nn.ModuleList(FeedForward() for _ in range(3))
        self.head = nn.Linear(16, 50)
        with torch.no_grad():
            self.embedding.weight[:, 0] = -3
            self.embedding.weight[49, 0] = 50
            self.blocks[1].up.weight[0, 0] = 20
            self.blocks[1].down.weight[3, 0] = 40

    def forward(self, ids):
        with torch.autocast(ids.device.type, torch.float16):
            x = self.embedding(ids)
            for block in self.blocks:
                x = self.run_block(block, x)
            return F.cross_entropy(self.head(x).flatten(0, 1).float(), ids.flatten())


def overflowing(run_block=lambda block, x: block(x)):
    model = LanguageModel(run_block)
    return model, (spoiled(labels(49, 12), 49, 7),), model


OVERFLOW = ("mm", "overflowed float16", "blocks.1.down")


@fault(*OVERFLOW, scale=2.0**10)
def float16_overflow():
    return overflowing()


@fault(*OVERFLOW, scale=2.0**10)
def in_checkpoint():
    return overflowing(lambda block, x: checkpoint(block, x, use_reentrant=False))


@fault(*OVERFLOW, scale=2.0**10)
def in_reentrant():
    return overflowing(lambda block, x: checkpoint(block, x, use_reentrant=True))


@fault(*OVERFLOW, scale=2.0**10)
def in_selective():
    def contexts():
        kept = [torch.ops.aten.addmm.default, torch.ops.aten.mm.default]
        return torch.utils.checkpoint.create_selective_checkpoint_contexts(kept)

    return overflowing(lambda block, x: checkpoint(block, x, use_reentrant=False, context_fn=contexts))


@fault(*OVERFLOW, scale=2.0**10)
def in_nested():
    inner = functools.partial(checkpoint, use_reentrant=False)
    return overflowing(lambda block, x: checkpoint(inner, block, x, use_reentrant=True))


@fault("convolution", "came in with the data", "0")
def nan_pixel():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 4))

    def loss(images, y):
        logits = model(images)  # origin: nan_pixel
        return F.cross_entropy(logits, y)

    return model, (spoiled(features(3, 8, 8), torch.nan, 1, 4, 4), labels()), loss


@fault("mse_loss", "came in with the data, through an operand of mse_loss")
def nan_target():
    model = mlp()

    def loss(x, target):
        return F.mse_loss(model(x), target)  # origin: nan_target

    return model, (features(), spoiled(features(4), torch.nan, 2)), loss


@fault("ctc_loss", "too long for its input")
def ctc_target_too_long():
    model = mlp(7)

    def loss(x, y, lengths):
        logs = model(x.transpose(0, 1)).log_softmax(-1)
        return F.ctc_loss(logs, y, lengths, torch.full((len(x),), 5))  # origin: ctc_target_too_long

    return model, (features(20, 6), labels(6, 5) + 1, spoiled(torch.full((SAMPLES,), 20), 3)), loss


def distances(equal_pairs=(BAD_SAMPLE,)):
    model = mlp()
    first = features()
    second = features()
    second[equal_pairs,] = first[equal_pairs,]

    def loss(a, b):
        squares = (model(a) - model(b)).square().sum(-1)
        return squares.sqrt().mean()  # origin: root_at_zero root_at_zero_clipped root_at_zero_scaled

    return model, (first, second), loss


@fault("sqrt", "infinite gradient at 0", in_gradient=True)
def root_at_zero():
    return distances()


@fault("sqrt", "infinite gradient at 0", in_gradient=True, clip=True)
def root_at_zero_clipped():
    return distances()


@fault("sqrt", "has cut its scale to", sample=ORDER[5], in_gradient=True, scale=2.0**16, epochs=8)
def root_at_zero_scaled():
    """Every batch has an equal pair, so the scaler skips every step."""
    return distances(tuple(ORDER[5::8]))


@fault("sqrt", "does not clear its gradient", in_gradient=True, stays_hidden=True)
def where_hides_a_nan():
    model = mlp()

    def loss(x, offset):
        y = model(x).square() + offset
        return torch.where(y > 0, y.sqrt(), 0).mean()  # origin: where_hides_a_nan

    return model, (features(), spoiled(torch.ones(SAMPLES, 1), -99)), loss


@fault(None, "Adam's eps", "0", sample=None, optimizer=torch.optim.Adam)
def adam_in_float16():
    model = nn.Sequential(nn.Embedding(99, 6), mlp()).half()
    return model, (labels(99), labels()), lambda ids, y: F.cross_entropy(model(ids).float(), y)


@fault(None, "already in the parameter 2.bias", "2", sample=None)
def damaged_checkpoint():
    model = mlp()
    model[2].bias.data[1] = torch.nan
    return model, (features(), labels()), lambda x, y: F.cross_entropy(model(x), y)


HEALTHY = {}
healthy = collect_into(HEALTHY)


@healthy(None, scale=2.0**30, epochs=4)
def scaler_overflows():
    model = LanguageModel(lambda block, x: block(x))
    return model, (labels(49, 12),), model


@healthy(None, scale=2.0**16)
def scaled_loss_overflows():
    model = mlp()
    return model, (features(),), lambda x: (model(x).square().mean() + 2).half().reshape(1)


@healthy(None, scale=2.0**127)
def scaled_float32_loss_overflows():
    model = mlp()
    return model, (features(), labels()), lambda x, y: F.cross_entropy(model(x), y) * 4


@healthy(None)
def masks_and_dropped_nans():
    model = Encoder()

    def loss(x, padding, target):
        return (model(x, padding) - target)[target.isfinite()].square().mean()

    return model, (features(6, 16), padding_mask(), spoiled(features(6, 16), torch.nan)), loss
