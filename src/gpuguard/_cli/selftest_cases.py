"""The cases of `gpuguard selftest`.

Each runs in a fresh process with gpuguard installed, and is given a GPU's index. It raises if it fails, and otherwise
returns a line that says what it has shown.
"""

import functools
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
from .._checks import reference
from .._checks.operands import operands_of
from .._checks.range_check import RangeCheck
from .._errors import OutOfRangeError
from .._findings import kinds
from .._session import session
from .._settings import ModeName
from .._wiring import checks
from .selftest_nan import find_a_nan

TORCH_VERSION = str(torch.__version__)
_CLASSES = 10
_BAD_VALUE = 77


def _expect(condition: object, failure: str) -> None:
    """Raise unless the condition holds. An `assert` would be skipped under `python -O`."""
    if not condition:
        raise AssertionError(failure)


def _batch(device: int, last_target: int = 0) -> tuple[Tensor, Tensor]:
    """Return the logits and the targets of 64 samples."""
    return torch.zeros(64, _CLASSES, device=device), torch.tensor([1] * 63 + [last_target], device=device)


def _expect_out_of_range(action: Callable[[], object], position: int) -> None:
    """Expect the action to raise for the bad value at this position."""
    try:
        action()
    except OutOfRangeError as error:
        _expect(error.value == _BAD_VALUE and error.position == (position,), f"wrong finding: {error}")
    else:
        raise AssertionError("a bad value raised no error")


def _expect_finding_after_assert(device: int, action: Callable[[], object]) -> str:
    """Expect the action to end in torch's device-side assert, and gpuguard to know the bad target all the same."""
    try:
        action()
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        _expect("device-side assert" in str(error), f"unexpected error: {error}")
    else:
        raise AssertionError("torch's assert did not fire")
    text = "".join(text for text, _ in checks.late_reports(session, context_lost=True))
    _expect(f"target {_BAD_VALUE}" in text and "target[63]" in text, f"the finding was lost or wrong: {text!r}")
    return "value and position were read after the context died"


def _kernel(device: int) -> str:
    """Compare gpuguard's kernel with plain torch, on good and bad values of each dtype and layout."""
    # Each range is a dtype, its highest allowed value, and a bad value.
    integers = [(dtype, _CLASSES - 1, _CLASSES) for dtype in (torch.int64, torch.int32, torch.uint8)]
    floats = [(dtype, 1, math.nan) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    extremes = [
        (torch.int64, _CLASSES - 1, -1),
        (torch.int64, _CLASSES - 1, 2**32),
        (torch.float64, 1, -1e-9),
    ]
    # Each layout is a size and a stride. The last one needs two blocks of threads.
    layouts = ((1, 1), (100, 3), (1100, 1))
    inputs = 0
    for (dtype, high, bad), (size, stride) in itertools.product(integers + floats + extremes, layouts):
        bad_position = size - 1 if inputs % 4 else size // 2  # It alternates between the middle and the end.
        for position in (None, bad_position):
            values = torch.full([size * stride], high, dtype=dtype)
            if position is not None:
                values[position * stride] = bad
            check = RangeCheck(kinds.LABEL, values.to(device)[::stride], 0, high)
            result = session.shared(checks.kernel_guard).load(device).check(0, operands_of([check], device) or ())
            _expect((result is None) == reference.is_clean(check), f"wrong on {size} values of {dtype}")
            inputs += 1
    return f"agrees with plain torch on {inputs} inputs"


def _survival(device: int) -> str:
    """Show that in strict mode the CUDA context survives a bad batch."""
    _expect_out_of_range(lambda: F.cross_entropy(*_batch(device, _BAD_VALUE)), position=63)
    loss = F.cross_entropy(*_batch(device)).item()
    _expect(math.isclose(loss, math.log(_CLASSES), rel_tol=1e-4), f"the next loss was {loss}")
    return "a bad batch raised an error, and the next one ran"


def _record(device: int) -> str:
    """Show that in record mode a finding can be read after the CUDA context has died."""
    batch = _batch(device, _BAD_VALUE)
    return _expect_finding_after_assert(device, lambda: F.cross_entropy(*batch))


def _deferred(device: int) -> str:
    """Show that in deferred mode backward runs on sanitized copies, and then raises."""
    logits, targets = _batch(device, _BAD_VALUE)
    loss = F.cross_entropy(logits.requires_grad_(), targets)
    _expect_out_of_range(loss.backward, position=63)
    _, ignored_targets = _batch(device, -100)
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, ignored_targets), logits)
    _expect(logits.grad is not None and torch.equal(logits.grad, expected), "the bad target was not ignored")

    # This many bags need several blocks of threads, which must agree on whether to replace the offsets.
    bags = 1100
    table = torch.ones(4, 2, device=device, requires_grad=True)
    ids = torch.zeros(bags, dtype=torch.int64, device=device)
    offsets = torch.arange(bags)
    offsets[1050] = _BAD_VALUE
    loss = F.embedding_bag(ids, table, offsets.to(device), mode="sum").sum()
    _expect_out_of_range(loss.backward, position=1050)
    _expect(table.grad is not None and table.grad.sum().item() == 2 * bags, "the sanitized bags lost ids")
    return "backward ran on sanitized copies, and raised for a target and an offset"


def _graph(device: int) -> str:
    """Show that a check which was captured in a CUDA graph runs at each replay."""
    logits, targets = _batch(device)
    expected = F.cross_entropy(logits, targets).item()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = F.cross_entropy(logits, targets)
    graph.replay()
    _expect(
        loss.item() == expected and not checks.late_reports(session, context_lost=False), "a good replay went wrong"
    )
    _, bad_targets = _batch(device, _BAD_VALUE)
    targets.copy_(bad_targets)
    return _expect_finding_after_assert(device, graph.replay)


def _streams(device: int) -> str:
    """Show that a check sees what the earlier work on its own stream has written."""
    logits, good = _batch(device)
    _, bad = _batch(device, _BAD_VALUE)
    streams = [torch.cuda.Stream(device) for _ in range(2)]
    busy_work = torch.ones(2**22, device=device)
    torch.cuda.synchronize(device)
    for stream, final in zip(streams * 2, (good, bad, bad, good), strict=True):
        with torch.cuda.stream(stream):
            # The targets start as the opposite, and change only after a delay. A check that ran on another stream
            # would see the old values, and give the wrong answer.
            targets = (bad if final is good else good).clone()
            for _ in range(100):
                busy_work.neg_()
            targets.copy_(final)
            if final is good:
                F.cross_entropy(logits, targets)
            else:
                _expect_out_of_range(functools.partial(F.cross_entropy, logits, targets), position=63)
    torch.cuda.synchronize(device)
    return "each check ran after its own stream's work"


def _warm_up(device: int) -> str:
    """Show that cuBLAS finds a CUDA context when it is the first to run on autograd's thread."""
    layer = torch.nn.Linear(16, 16, device=device)
    inputs = torch.ones(16, 16, device=device, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(inputs).backward(inputs.detach())
    _expect(not any("CUDA context" in str(warning.message) for warning in caught), "cuBLAS warned")
    return "backward began with cuBLAS, which did not warn"


def _overhead(device: int) -> str:
    """Measure one `cross_entropy` without gpuguard, and in each mode. The modes take turns, so that drift hits all."""
    batch = _batch(device)
    calls = 50
    microseconds: dict[ModeName | None, list[float]] = {mode: [] for mode in (None, *get_args(ModeName))}
    for _ in range(5):
        for mode, times in microseconds.items():
            if mode is None:
                uninstall()
            else:
                install(mode=mode, caches=False)
            started = time.perf_counter()
            for _ in range(calls):
                F.cross_entropy(*batch)
            torch.cuda.synchronize(device)
            times.append((time.perf_counter() - started) / calls * 1e6)
    medians = [f"{mode or 'stock'} {statistics.median(times):.0f} us" for mode, times in microseconds.items()]
    return f"cross_entropy on 64 x 10: {', '.join(medians)}"


class Case(NamedTuple):
    run: Callable[[int], str]
    #: The mode that gpuguard is installed in.
    mode: ModeName = "strict"
    #: Whether it runs on every GPU, or only on the first.
    every_device: bool = False


CASES = {
    "kernel": Case(_kernel, every_device=True),
    "survival": Case(_survival),
    "record": Case(_record, "record"),
    "deferred": Case(_deferred, "deferred"),
    "graph": Case(_graph),
    "streams": Case(_streams),
    "warm-up": Case(_warm_up),
    "nan": Case(find_a_nan),
    "overhead": Case(_overhead),
}
