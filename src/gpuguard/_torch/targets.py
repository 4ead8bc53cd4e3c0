"""The torch half of `check_targets`."""

from typing import Any

import torch

from .._checks import message, roles
from .._errors import OutOfRangeError
from . import check, reference
from .rules import Rule

_CALLER = check.Caller("check_targets", Rule("losses", "", lambda: (), asserts=False))


def _as_tensor(array: Any) -> torch.Tensor:
    """torch takes neither negative strides, nor a foreign byte order, nor read-only memory, nor ulonglong."""
    import numpy as np

    dtype = np.dtype(array.dtype.name)
    array = np.require(array, dtype, ["A", "W"]).view(dtype)
    odd = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    return torch.from_numpy(array.copy() if odd else array)


def find_error(
    targets: Any, high: int, ignored: int | None, use_kernel: bool, device: str | None
) -> OutOfRangeError | None:
    """`device` is where the targets really are, if this is a copy."""
    tensor = targets if isinstance(targets, torch.Tensor) else _as_tensor(targets)
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError("check_targets needs a dense tensor that has values. Pass the labels themselves.")
    operands = [(roles.LABEL, tensor.resolve_neg(), 0, high, ignored)]
    if tensor.is_cuda:
        if reference.is_capturing(tensor.get_device()):
            raise RuntimeError("check_targets waits for the GPU, so call it outside the graph capture.")
        # A subclass may have no memory of its own.
        if use_kernel and type(tensor) is torch.Tensor and check.passes_kernel(operands, tensor.get_device()):
            return None
    finding = check.diagnose(operands, _CALLER, [tensor])
    if finding and device:
        finding = finding._replace(tensors=finding.tensors.removesuffix("cpu") + device)
    return finding and message.to_error(finding, None)
