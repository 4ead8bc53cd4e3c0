"""The cases of `gpuguard selftest`. Each runs in a fresh, guarded process, and raises if it fails."""

import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import install, uninstall
from .._errors import OutOfRangeError
from .._ranges import reference
from .._ranges.checker import regions_of
from .._ranges.range_check import Bound
from .._report import kinds as roles
from .._session import session
from .._settings import ModeName

TORCH_VERSION = str(torch.__version__)
_CLASSES = 10


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def _batch(device: int, last_target: int = 0) -> tuple[Tensor, Tensor]:
    return torch.zeros(64, _CLASSES, device=device), torch.tensor([1] * 63 + [last_target], device=device)


def _expect_refusal(logits: Tensor, targets: Tensor) -> None:
    try:
        F.cross_entropy(logits, targets)
    except OutOfRangeError as error:
        _expect((error.value, error.position) == (77, (63,)), f"wrong finding: {error}")
    else:
        raise AssertionError("a bad target was not refused")


def _expect_late_finding(device: int, action: Callable[[], object]) -> str:
    try:
        action()
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        _expect("device-side assert" in str(error), f"unexpected error: {error}")
    else:
        raise AssertionError("torch's assert did not fire")
    text = "".join(text for text, _ in session.late_reports(context_lost=True))
    _expect("target 77" in text and "target[63]" in text, f"the finding was lost or wrong: {text!r}")
    return "value and position were read after the context died"


def _kernel(device: int) -> str:
    integers = [(dtype, _CLASSES - 1, _CLASSES) for dtype in (torch.int64, torch.int32, torch.uint8)]
    floats = [(dtype, 1, math.nan) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    extremes = [
        (torch.int64, _CLASSES - 1, -1),
        (torch.int64, _CLASSES - 1, 2**32),
        (torch.float64, 1, -1e-9),
    ]
    shapes = ((1, 1), (100, 3), (1100, 1))  # size and stride; the last needs two blocks
    inputs = 0
    for (dtype, high, bad), (size, stride) in itertools.product(integers + floats + extremes, shapes):
        for place in (None, size - 1 if inputs % 4 else size // 2):
            values = torch.full([size * stride], high, dtype=dtype)
            if place is not None:
                values[place * stride] = bad
            bound = Bound(roles.LABEL, values.to(device)[::stride], 0, high)
            report = session.kernel.load(device).check(0, regions_of([bound], device) or ())
            _expect((report is None) == reference.is_clean(bound), f"wrong on {size} values of {dtype}")
            inputs += 1
    return f"agrees with plain torch on {inputs} inputs"


def _survival(device: int) -> str:
    _expect_refusal(*_batch(device, 77))
    loss = F.cross_entropy(*_batch(device)).item()
    _expect(math.isclose(loss, math.log(_CLASSES), rel_tol=1e-4), f"the next loss was {loss}")
    return "a bad batch was refused, and the next one ran"


def _record(device: int) -> str:
    batch = _batch(device, 77)
    return _expect_late_finding(device, lambda: F.cross_entropy(*batch))


def _deferred(device: int) -> str:
    # Enough bags for several blocks, which must agree on whether to mend the offsets.
    table, ids = torch.ones(4, 2, device=device, requires_grad=True), torch.zeros(1100, dtype=torch.int64)
    offsets = torch.arange(1100).index_fill(0, torch.tensor([1050]), 77)
    logits, targets = _batch(device, 77)
    losses = {
        (63,): lambda: F.cross_entropy(logits.requires_grad_(), targets),
        (1050,): lambda: F.embedding_bag(ids.to(device), table, offsets.to(device), mode="sum").sum(),
    }
    for position, forward in losses.items():
        loss = forward()
        try:
            loss.backward()
        except OutOfRangeError as error:
            _expect((error.value, error.position) == (77, position), f"wrong finding: {error}")
        else:
            raise AssertionError("backward did not raise")
    ignoring = torch.autograd.grad(F.cross_entropy(logits, _batch(device, -100)[1]), logits)
    _expect(logits.grad is not None and torch.equal(logits.grad, ignoring[0]), "the bad target was not ignored")
    _expect(table.grad is not None and table.grad.sum().item() == 2200, "the mended bags lost ids")
    return "backward raised for a target and an offset, and ran on mended copies"


def _graph(device: int) -> str:
    (logits, targets), graph = _batch(device), torch.cuda.CUDAGraph()
    expected = F.cross_entropy(logits, targets).item()
    with torch.cuda.graph(graph):
        loss = F.cross_entropy(logits, targets)
    graph.replay()
    _expect(loss.item() == expected and not session.late_reports(context_lost=False), "a good replay went wrong")
    targets.copy_(_batch(device, 77)[1])
    return _expect_late_finding(device, graph.replay)


def _streams(device: int) -> str:
    (logits, good), (_, bad) = _batch(device), _batch(device, 77)
    streams, work = [torch.cuda.Stream(device) for _ in range(2)], torch.ones(2**22, device=device)
    torch.cuda.synchronize(device)
    for stream, source in zip(streams * 2, (good, bad, bad, good), strict=True):
        with torch.cuda.stream(stream):
            targets = (bad if source is good else good).clone()
            for _ in range(100):  # so that a check on another stream would see the old values
                work.neg_()
            targets.copy_(source)
            (F.cross_entropy if source is good else _expect_refusal)(logits, targets)
    torch.cuda.synchronize(device)
    return "each check ran after its own stream's work"


def _warm_up(device: int) -> str:
    layer, x = torch.nn.Linear(16, 16, device=device), torch.ones(16, 16, device=device, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(x).backward(x.detach())
    _expect(not any("CUDA context" in str(warning.message) for warning in caught), "cuBLAS warned")
    return "backward began with cuBLAS, which did not warn"


def _overhead(device: int) -> str:
    batch = _batch(device)
    modes: list[ModeName | None] = [None, *get_args(ModeName)]

    def microseconds(mode: ModeName | None) -> float:
        install(mode=mode, caches=False) if mode else uninstall()
        started = time.perf_counter()
        for _ in range(50):
            F.cross_entropy(*batch)
        torch.cuda.synchronize(device)
        return (time.perf_counter() - started) / 50 * 1e6

    rounds = zip(*([microseconds(mode) for mode in modes] for _ in range(5)), strict=True)
    times = [f"{mode or 'stock'} {statistics.median(own):.0f} us" for mode, own in zip(modes, rounds, strict=True)]
    return f"cross_entropy on 64 x 10: {', '.join(times)}"


class Case(NamedTuple):
    run: Callable[[int], str]
    mode: ModeName = "strict"
    every_device: bool = False


CASES = {
    "kernel": Case(_kernel, every_device=True),
    "survival": Case(_survival),
    "record": Case(_record, "record"),
    "deferred": Case(_deferred, "deferred"),
    "graph": Case(_graph),
    "streams": Case(_streams),
    "warm-up": Case(_warm_up),
    "overhead": Case(_overhead),
}
