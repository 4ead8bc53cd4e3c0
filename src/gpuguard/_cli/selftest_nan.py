"""The case of `gpuguard selftest` for a NaN loss: the search on a real GPU, and the copy that needs no sync."""

import contextlib
import io

import torch
import torch.nn.functional as F

from .. import install, uninstall
from .._errors import NonFiniteError


def find_a_nan(device: int) -> str:
    """Raise AssertionError unless each setting reports a log of 0, and return what was verified."""
    layer = torch.nn.Linear(4, 4, bias=False, device=device)
    inputs = torch.ones(8, 4, device=device)
    inputs[5] = 0
    targets = torch.zeros(8, dtype=torch.int64, device=device)

    def step() -> None:
        F.cross_entropy(layer(inputs).abs().log(), targets).backward()

    install(nan="raise", caches=False)
    try:
        step()
    except NonFiniteError as error:
        if error.op != "log" or "row 5" not in str(error):
            raise AssertionError(f"wrong finding: {error}") from None
    else:
        raise AssertionError("backward did not raise")

    uninstall()  # Or the next bad loss would be part of the same finding.
    install(mode="record", caches=False)
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        step()
        torch.cuda.synchronize(device)
        step()
    if "the loss is NaN at step 1" not in stderr.getvalue():
        raise AssertionError("a NaN loss did not reach the host in record mode")
    return "a NaN was traced to its operation, and seen without a sync in record mode"
