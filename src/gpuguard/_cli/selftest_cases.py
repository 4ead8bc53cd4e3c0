"""The cases of `gpuguard selftest`.

Each runs in a fresh process with gpuguard installed, and is given a GPU's index. It raises if it fails, and otherwise
returns a line that says what it has shown.
"""

import contextlib
import functools
import io
import itertools
import math
import os
import sys
import tempfile
import timeit
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from .. import findings, install, status, uninstall
from .._caches.paths import is_installed
from .._checks import reference
from .._checks.call import RangeCheck
from .._checks.checker import operands_of
from .._errors import OutOfRangeError
from .._findings import kinds
from .._session import session
from .._settings import ModeName
from .._wiring.guards import kernel_guard
from .selftest_nan import find_a_nan

TORCH_VERSION = str(torch.__version__)
#: The name by which the GPU of gpuguard's own tests goes.
SIMULATED_GPU = "Simulated GPU"
_CLASSES = 10
_BAD_VALUE = 77
_MORE_THAN_THE_STRICT_CALLS = 150


def _expect(condition: object, failure: str) -> None:
    """Raise unless the condition holds. An `assert` would be skipped under `python -O`."""
    if not condition:
        raise AssertionError(failure)


def _is_simulated() -> bool:
    return torch.cuda.get_device_name() == SIMULATED_GPU


def _batch(device: int, last_target: int = 0) -> tuple[Tensor, Tensor]:
    """Return the logits and the targets of 64 samples."""
    return torch.zeros(64, _CLASSES, device=device), torch.tensor([1] * 63 + [last_target], device=device)


def _expect_out_of_range(action: Callable[[], object], **facts: object) -> None:
    """Expect the action to raise for the bad value, with these facts, or else at the last position of a batch."""
    try:
        action()
    except OutOfRangeError as error:
        for name, value in {"value": _BAD_VALUE, **(facts or {"position": (63,)})}.items():
            _expect(getattr(error, name) == value, f"wrong {name}: {error}")
    else:
        raise AssertionError("a bad value raised no error")


def _fail_uncaught(device: int, action: Callable[[], object], words: str) -> str:
    """Expect the action to end in torch's own error with these words. Return what a job that died of it would print."""
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            action()
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            _expect(words in str(error) and not isinstance(error, OutOfRangeError), f"unexpected error: {error}")
            sys.excepthook(type(error), error, error.__traceback__)
        else:
            raise AssertionError(f"torch did not fail with {words!r}")
    return stderr.getvalue()


def _expect_finding_after_assert(device: int, action: Callable[[], object]) -> str:
    """Expect the action to end in torch's device-side assert, and gpuguard to know the bad value all the same."""
    earlier = len(findings())
    text = _fail_uncaught(device, action, "device-side assert")
    is_right = [finding.value for finding in findings()[earlier:] if finding.kind == "out_of_range"] == [_BAD_VALUE]
    _expect(is_right and "[63]" in text, f"the finding was lost or wrong: {text!r}")
    return "value and position were read after the context died"


def _kernel(device: int) -> str:
    """Compare gpuguard's kernel with plain torch, on good and bad values of each dtype and layout."""
    # Each range is a dtype, its highest allowed value, and a bad value.
    ranges: list[tuple[torch.dtype, int, float]] = [(torch.int64, 9, -1), (torch.int64, 9, 2**32)]
    ranges += [(dtype, 9, 10) for dtype in (torch.int64, torch.int32, torch.uint8)]
    ranges += [(torch.float64, 1, -1e-9)]
    ranges += [(dtype, 1, math.nan) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    # Each layout is a size, a stride and the bad value's position. The last ones need two blocks of threads.
    layouts = ((1, 1, None), (1, 1, 0), (100, 3, None), (100, 3, 50), (1100, 1, None), (1100, 1, 550), (1100, 1, 1099))
    launcher = session.shared(kernel_guard).load(device)
    for (dtype, high, bad), (size, stride, position) in itertools.product(ranges, layouts):
        values = torch.full([size * stride], high, dtype=dtype)
        if position is not None:
            values[position * stride] = bad
        check = RangeCheck(kinds.LABEL, values.to(device)[::stride], 0, high)
        result = launcher.check(0, operands_of([check], device) or ())
        _expect((result is None) == reference.is_clean(check), f"wrong on {size} values of {dtype}")
    return f"agrees with plain torch on {len(ranges) * len(layouts)} inputs"


def _survival(device: int) -> str:
    """Show that in strict mode the CUDA context survives a bad batch."""
    logits, bad = _batch(device, _BAD_VALUE)
    _expect_out_of_range(lambda: F.cross_entropy(logits, bad))
    _expect_out_of_range(lambda: F.embedding(bad, logits))
    loss = F.cross_entropy(*_batch(device)).item()
    _expect(math.isclose(loss, math.log(_CLASSES), rel_tol=1e-4), f"the next loss was {loss}")
    return "a bad target and a bad id raised errors, and the next batch ran"


def _sample(device: int) -> str:
    """Show that a bad label is traced to its sample, after a shuffling loader has pinned it and it has been copied."""
    targets = torch.arange(256) % _CLASSES
    targets[200] = _BAD_VALUE
    loader = DataLoader(TensorDataset(torch.zeros(256, _CLASSES), targets), 32, shuffle=True, pin_memory=True)
    batches = ([tensor.to(device, non_blocking=True) for tensor in batch] for batch in loader)
    _expect_out_of_range(lambda: [F.cross_entropy(*batch) for batch in batches], sample=200)
    return "a bad label was traced to its sample"


def _watched(look_up: Callable[[Tensor, Tensor], object], device: int) -> str:
    """Show that a line of a training job raises at first, and is still explained once it has run too often to sync."""
    table = torch.zeros(_CLASSES, device=device, requires_grad=True)
    table.sum().backward()
    _, good = _batch(device)
    _, bad = _batch(device, _BAD_VALUE)
    _expect_out_of_range(lambda: look_up(table, bad))
    for _ in range(_MORE_THAN_THE_STRICT_CALLS):
        look_up(table, good)
    return "the first call raised; later, " + _expect_finding_after_assert(device, lambda: look_up(table, bad))


def _record(device: int) -> str:
    """Show that in record mode a finding can be read after the CUDA context has died."""
    install(mode="record", caches=False)
    batch = _batch(device, _BAD_VALUE)
    return _expect_finding_after_assert(device, lambda: F.cross_entropy(*batch))


def _deferred(device: int) -> str:
    """Show that in deferred mode backward runs on sanitized copies, and then raises."""
    install(mode="deferred", caches=False)
    logits, targets = _batch(device, _BAD_VALUE)
    loss = F.cross_entropy(logits.requires_grad_(), targets)
    _expect_out_of_range(loss.backward)
    _, ignored_targets = _batch(device, -100)
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, ignored_targets), logits)
    _expect(logits.grad is not None and torch.equal(logits.grad, expected), "the bad target was not ignored")
    return "backward ran on a sanitized copy, and then raised"


def _graph(device: int) -> str:
    """Show that a check which was captured in a CUDA graph runs at each replay."""
    logits, targets = _batch(device)
    expected = F.cross_entropy(logits, targets).item()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = F.cross_entropy(logits, targets)
    graph.replay()
    _expect(loss.item() == expected and not findings(), "a good replay went wrong")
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
                _expect_out_of_range(functools.partial(F.cross_entropy, logits, targets))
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
    _expect(status().guards["context"].state == "active", "the context was not bound")
    return "backward began with cuBLAS, which did not warn"


def _notes(device: int) -> str:
    """Show that a real error of CUDA's, which no check can prevent, gets a note."""
    # On Windows, the driver serves a request from the host's memory if the GPU's is too small for it.
    too_much = 1000 * torch.cuda.get_device_properties(device).total_memory
    text = _fail_uncaught(device, lambda: torch.empty(too_much, dtype=torch.uint8, device=device), "out of memory")
    _expect("gpuguard: " in text, "running out of memory got no note")
    return "running out of memory was explained"


def _caches(device: int) -> str:
    """Show that torch stores a kernel that it compiles, although its cache's folder cannot be created."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "file").touch()
        os.environ.update(USE_PYTORCH_KERNEL_CACHE="1", PYTORCH_KERNEL_CACHE_PATH=os.path.join(folder, "file", "cache"))
        install(caches=["torch_kernels"], cache_dir=folder)
        cache = status().caches["torch_kernels"]
        _expect(cache.state == "redirected", f"the cache is {cache.state}")
        if _is_simulated():
            return "a broken cache was moved; a simulated GPU compiles no kernel to put there"
        torch.ones(4, device=device).digamma().cpu()
        _expect(os.listdir(cache.path), "torch stored no kernel")
    return "a broken cache was moved, and torch stored a kernel there"


def _cupy(device: int) -> str:
    """Show that a class index which CuPy would wrap is refused, and that CuPy's own kernel runs behind the check."""
    install(checks=["cupy"], caches=["cupy"])  # CuPy may need its cache repaired before it can be imported at all.
    import cupy

    def share(tensor: Tensor) -> Any:
        """CuPy's allocator cannot run on a simulated GPU, so its arrays use torch's memory."""
        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, device)
        return cupy.ndarray(tensor.shape, "int64", cupy.cuda.MemoryPointer(memory, 0))

    table = share(torch.arange(64 * _CLASSES, device=device).view(64, _CLASSES))
    rows = share(torch.arange(64, device=device))
    good, bad = (share(_batch(device, last_label)[1]) for last_label in (-1, _BAD_VALUE))
    torch.cuda.synchronize(device)
    _expect_out_of_range(lambda: table[rows, bad])
    if _is_simulated():
        return f"CuPy {cupy.__version__} was kept from wrapping an index; its own kernels cannot run on a simulated GPU"
    with cupy.cuda.Stream(non_blocking=True):
        _expect_out_of_range(lambda: table[rows, bad.copy()])  # The copy is made on this stream.
        _expect(int(table[rows, good][63]) == 64 * _CLASSES - 1, "a valid index gave the wrong element")
    return f"CuPy {cupy.__version__} was kept from wrapping an index, and ran a valid one"


def _overhead(device: int) -> str:
    """Measure the host's best time for three calls, in each mode. The modes take turns, so that drift hits all."""
    logits, targets = _batch(device)
    weights = torch.ones(64, device=device, requires_grad=True)
    actions: dict[str, Callable[[], object]] = {
        "cross_entropy": lambda: F.cross_entropy(logits, targets),
        "backward": lambda: weights.sum().backward(),
        "x[index]": lambda: logits[targets],
    }
    calls = 10 if _is_simulated() else 200
    microseconds = {name: defaultdict[str, list[float]](list) for name in actions}
    for mode in (None, *get_args(ModeName)) * 5:
        uninstall()
        if mode:
            install(mode=mode, caches=False)
        for name, action in actions.items():
            seconds = timeit.timeit(action, setup=torch.cuda.synchronize, number=calls)
            microseconds[name][mode or "stock"].append(seconds / calls * 1e6)
    return "\n".join(
        f"{name}: " + ", ".join(f"{mode} {min(times):.0f} us" for mode, times in by_mode.items())
        for name, by_mode in microseconds.items()
    )


#: Most cases run under a bare `install()`, so that they test what is on by default.
CASES: dict[str, Callable[[int], str]] = {
    "kernel": _kernel,
    "survival": _survival,
    "sample": _sample,
    "gather": functools.partial(_watched, lambda table, index: table.gather(0, index)),
    "sampling": functools.partial(_watched, lambda table, index: torch.bernoulli(index.float())),
    "indexing": functools.partial(_watched, lambda table, index: table[index]),
    "record": _record,
    "deferred": _deferred,
    "graph": _graph,
    "streams": _streams,
    "warm-up": _warm_up,
    "nan": find_a_nan,
    "notes": _notes,
    "caches": _caches,
    **({"cupy": _cupy} if is_installed("cupy") else {}),
    "overhead": _overhead,
}
