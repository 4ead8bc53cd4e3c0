"""The case of `gpuguard selftest` for a NaN loss: the search on a real GPU, and the copy that needs no sync."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import findings, install, uninstall
from .._errors import NonFiniteError
from .._findings.finding import Finding
from .._nan import idle_gpu


def find_a_nan(device: int) -> str:
    """Raise AssertionError unless each setting reports its fault, and return what was verified."""
    layer = torch.nn.Linear(4, 4, bias=False, device=device)
    inputs = torch.ones(8, 4, device=device)
    inputs[5] = 0

    def found_with(function: Callable[[Tensor], Tensor], **settings: Any) -> list[Finding]:
        uninstall()
        install(**settings, caches=False)
        earlier = len(findings())
        layer.zero_grad()
        with contextlib.redirect_stderr(io.StringIO()):
            with contextlib.suppress(NonFiniteError):
                F.mse_loss(function(layer(inputs).abs()), inputs).backward()  # No range check looks at this loss.
            torch.cuda.synchronize(device)
            return findings()[earlier:]

    reported = found_with(torch.log, mode="strict")
    if [finding.op for finding in reported] != ["log"] or "row 5" not in reported[0].message:
        raise AssertionError(f"wrong findings under mse_loss: {[finding.message for finding in reported]}")
    if [finding.step for finding in found_with(torch.log, mode="record")] != [1]:
        raise AssertionError("a bad loss did not reach the host in record mode")
    if [(finding.outcome, finding.op) for finding in found_with(torch.sqrt, nan="raise")] != [("raised", "sqrt")]:
        raise AssertionError('nan="raise" did not trace a bad gradient to sqrt')

    if idle_gpu.can_poll_all_streams() and not idle_gpu.poll_all_streams(device):
        raise AssertionError("the driver calls an idle GPU busy, so a job with several ranks would get no search")
    return "a bad mse_loss was traced to its operation, and seen without a sync in record mode"
