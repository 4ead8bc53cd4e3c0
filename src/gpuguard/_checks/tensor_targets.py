"""The part of `check_targets` that needs torch."""

import torch

from .._cuda.devices import is_capturing
from .._findings.out_of_range import CallInfo, OutOfRangeFinding
from .call import NOT_CUDA, Call
from .call_sites import CallSite
from .checker import Checker
from .locator import StackLocator
from .range_check import RangeCheck
from .shared_state import SharedState

_NAME = "check_targets"
_LOCATOR = StackLocator(_NAME, group=_NAME, asserts=False)


def find_in_tensor(check: RangeCheck, shared: SharedState, use_kernel: bool) -> OutOfRangeFinding | None:
    tensor = check.array
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError("check_targets needs a dense tensor that has values. Pass the labels themselves.")
    device = tensor.get_device() if tensor.is_cuda else NOT_CUDA
    if tensor.is_cuda and is_capturing(device):
        raise RuntimeError("check_targets waits for the GPU, so call it outside the graph capture.")
    check.array = tensor.resolve_neg()
    # A subclass may have no memory of its own for the kernel to read.
    checker = Checker(shared, use_kernel and type(tensor) is torch.Tensor)
    # The call always syncs, so no result needs a registered site to be traced back to it.
    site = CallSite(0, CallInfo(_NAME))
    return checker.find(Call(_LOCATOR, site, [check], [tensor], device))
