"""`check_targets`, which works without `install()`, and imports torch only if it is given a tensor."""

import sys
from typing import Any

from .._findings import kinds
from .._findings.out_of_range import CallInfo, OutOfRangeFinding
from .._guard import PACKAGE
from .._settings import integer
from .._text import printable
from .._torch import frames
from . import stats
from .call import RangeCheck
from .shared import SharedState


def _require_integers(is_integer: bool, dtype: object) -> None:
    if not is_integer:
        raise TypeError(
            f"check_targets needs integer class labels, but got {printable(str(dtype))}. Convert them to int64 if they "
            "are labels; probabilities have no range to check."
        )


def _find_in_tensor(check: RangeCheck, shared: SharedState, use_kernel: bool) -> OutOfRangeFinding | None:
    import torch

    from .._cuda.devices import is_capturing
    from .checker import Checker

    tensor = check.array
    _require_integers(
        not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool), tensor.dtype
    )
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError("check_targets needs a dense tensor that has values. Pass the labels themselves.")
    if tensor.is_cuda and is_capturing(tensor.get_device()):
        raise RuntimeError("check_targets waits for the GPU, so call it outside the graph capture.")
    check.array = tensor.resolve_neg()
    # A subclass may have no memory of its own for the kernel to read.
    return Checker(shared, use_kernel and type(tensor) is torch.Tensor).find_in_targets("check_targets", check, tensor)


def _find_in_array(check: RangeCheck, shared: SharedState, use_kernel: bool) -> OutOfRangeFinding | None:
    import numpy as np

    from .device_array import DeviceArray, are_surely_clean

    targets = check.array
    array: Any
    if isinstance(targets, np.ndarray | np.generic):
        array = check.array = np.asarray(np.ma.filled(targets, 0) if hasattr(targets, "mask") else targets)
    else:
        array = check.array = DeviceArray(targets, targets.__cuda_array_interface__)
    _require_integers(array.dtype.kind in "iu", array.dtype)
    if are_surely_clean([check], shared.kernel if use_kernel else None):
        return None
    device = "cpu"
    if isinstance(array, DeviceArray):
        check.array = array.to_numpy()
        device = f"cuda:{array.device}"
    stack = frames.outward(sys._getframe())
    caller = next((frame for frame in stack if not frame.f_code.co_filename.startswith(PACKAGE)), None)
    finding = stats.examine(check, CallInfo("check_targets", frames.line_of(caller), frames.caller_of(caller)))
    tensors = f"targets {array.dtype.name} {list(array.shape)}, {device}"
    return finding and shared.reporter.diagnose(finding._replace(tensors=tensors))


def find_bad_target(
    targets: Any, num_classes: int, ignore_index: int | None, shared: SharedState, use_kernel: bool
) -> OutOfRangeFinding | None:
    """Return the first bad value of a torch, NumPy or CuPy array with its diagnosis, if it has one."""
    high = integer("num_classes", num_classes) - 1
    if high < 0:
        raise ValueError(f"num_classes must be at least 1, not {num_classes}.")
    ignored = None if ignore_index is None else integer("ignore_index", ignore_index)
    if str(getattr(targets, "dtype", "")).endswith("uint64") and (ignored or 0) < 0:
        ignored = None  # Otherwise a huge label with the same bits would pass.
    check = RangeCheck(kinds.LABEL, targets, 0, high, ignored)

    torch = sys.modules.get("torch")
    if torch and isinstance(targets, torch.Tensor):
        return _find_in_tensor(check, shared, use_kernel)
    numpy = sys.modules.get("numpy")
    if (numpy and isinstance(targets, numpy.ndarray | numpy.generic)) or hasattr(targets, "__cuda_array_interface__"):
        return _find_in_array(check, shared, use_kernel)
    raise TypeError(
        f"check_targets takes a torch, CuPy or NumPy array, not {printable(type(targets).__name__)}. "
        "Convert it with torch.as_tensor or numpy.asarray."
    )
