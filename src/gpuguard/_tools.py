"""The two functions that work without `install()`. Each imports what it needs when called."""

import operator
import sys
from typing import Any, SupportsIndex

from . import _settings, _state

_INT64 = range(-(2**63), 2**63)


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")
    if (number := operator.index(value)) not in _INT64:
        raise ValueError(f"{name} must fit in 64 bits, and {number} does not.")
    return number


def _require_integers(is_integer: bool, dtype: object) -> None:
    if not is_integer:
        raise TypeError(
            f"check_targets needs integer class labels, but got {dtype}. Convert them to int64 if "
            "they are labels; probabilities have no range to check."
        )


def _kernel_wanted() -> bool:
    if _state.settings:
        return _state.settings.kernel == "fused"
    return not _settings.disabled() and _settings.from_variables(["kernel"]).get("kernel") != "torch"


def check_targets(targets: Any, num_classes: int, *, ignore_index: int | None = -100) -> None:
    """Raise OutOfRangeError unless each target is in 0..num_classes-1 or equals ignore_index.

    Takes a torch, CuPy or NumPy array of integers, and waits for the GPU if the array is on one.
    """
    __tracebackhide__ = True
    high = _integer("num_classes", num_classes) - 1
    if high < 0:
        raise ValueError(f"num_classes must be at least 1, not {num_classes}.")
    ignored = None if ignore_index is None else _integer("ignore_index", ignore_index)
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    device = None
    if str(getattr(targets, "dtype", "")).endswith("uint64") and ignored is not None and ignored < 0:
        ignored = None  # or a huge label with the same bits would pass

    if torch and isinstance(targets, torch.Tensor):
        other = targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool
        _require_integers(not other, targets.dtype)
    elif numpy and isinstance(targets, numpy.ndarray | numpy.generic):
        _require_integers(targets.dtype.kind in "iu", targets.dtype)
        targets = numpy.ma.filled(targets, 0) if hasattr(targets, "mask") else targets
        if not targets.size or (targets.min() >= 0 and int(targets.max()) <= high):
            return  # without importing torch
    elif (interface := getattr(targets, "__cuda_array_interface__", None)) is not None:
        from ._cupy.arrays import DeviceArray

        array = DeviceArray(targets, interface)
        _require_integers(array.dtype.kind in "iu", array.dtype)
        if not array.size or (_kernel_wanted() and array.passes(high, ignored)):
            return
        targets, device = array.to_numpy(), f"cuda:{array.device}"
    else:
        raise TypeError(
            f"check_targets takes a torch, CuPy or NumPy array, not {type(targets).__name__}. "
            "Convert it with torch.as_tensor or numpy.asarray."
        )

    from ._torch.targets import find_error

    if error := find_error(targets, high, ignored, _kernel_wanted(), device):
        raise error


def bind_context(device: Any) -> None:
    """Make a device's primary CUDA context current on this thread, creating it if need be.

    `device` is an index, a string such as "cuda:1", or a torch.device.
    """
    from ._torch import devices

    devices.bind_context(device)
