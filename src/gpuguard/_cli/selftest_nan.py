"""The case of `gpuguard selftest` for a NaN loss: the search on a real GPU, and the copy that needs no sync."""

import contextlib
import io

import torch
import torch.nn.functional as F

from .. import findings, install, uninstall
from .._errors import NonFiniteError
from .._findings.finding import Finding
from .._nan import idle_gpu


def find_a_nan(device: int) -> str:
    """Raise AssertionError unless each setting reports its fault, and return what was verified."""
    layer = torch.nn.Linear(4, 4, bias=False, device=device)
    inputs = torch.ones(8, 4, device=device)
    inputs[5] = 0

    def step() -> None:
        F.mse_loss(layer(inputs).abs().log(), inputs).backward()  # No range check looks at this loss.

    def reported_with(mode: str) -> list[Finding]:
        uninstall()
        install(mode=mode, caches=False)  # type: ignore[arg-type]
        earlier = len(findings())
        with contextlib.redirect_stderr(io.StringIO()):
            step()
            torch.cuda.synchronize(device)
            return findings()[earlier:]

    reported = reported_with("strict")
    if [finding.op for finding in reported] != ["log"] or "row 5" not in reported[0].message:
        raise AssertionError(f"wrong findings under mse_loss: {[finding.message for finding in reported]}")
    if [finding.step for finding in reported_with("record")] != [1]:
        raise AssertionError("a bad loss did not reach the host in record mode")

    install(nan="raise", caches=False)
    layer.zero_grad()
    try:
        layer(inputs).abs().sqrt().sum().backward()  # The loss is finite, so this tests the hooks in backward.
    except NonFiniteError as error:
        if error.op != "sqrt":
            raise AssertionError(f"wrong finding: {error}") from None
    else:
        raise AssertionError("backward did not raise")

    if idle_gpu.can_poll_all_streams() and not idle_gpu.poll_all_streams(device):
        raise AssertionError("the driver calls an idle GPU busy, so a job with several ranks would get no search")
    return "a bad mse_loss was traced to its operation, and seen without a sync in record mode"
