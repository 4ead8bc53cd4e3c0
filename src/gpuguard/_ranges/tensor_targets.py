"""The torch half of `check_targets`."""

import torch

from .._cuda.devices import is_capturing
from .._kernel.loader import Kernel
from .._report.out_of_range import Finding
from .async_findings import Inbox
from .checker import Checker
from .locator import Caller
from .range_check import Bound

_ORIGIN = Caller("check_targets", "losses", asserts=False)


def in_tensor(bound: Bound, kernel: Kernel | None, inbox: Inbox) -> Finding | None:
    tensor = bound.array
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError("check_targets needs a dense tensor that has values. Pass the labels themselves.")
    bound.array, device = tensor.resolve_neg(), tensor.get_device() if tensor.is_cuda else -1
    if tensor.is_cuda and is_capturing(device):
        raise RuntimeError("check_targets waits for the GPU, so call it outside the graph capture.")
    # A subclass may have no memory of its own.
    checker = Checker(kernel if type(tensor) is torch.Tensor else None, inbox)
    return checker.wait(_ORIGIN, None, [bound], [tensor], device)
