"""`check_targets`, which works without `install()`, and without torch unless it is given a tensor."""

import sys
from typing import Any

from .._guard import PACKAGE
from .._kernel.loader import Kernel
from .._report import kinds as roles
from .._report.out_of_range import Finding, Site
from .._settings import integer
from .._where import frames as places
from . import stats as survey
from .async_findings import Inbox
from .range_check import Bound


def _require_integers(is_integer: bool, dtype: object) -> None:
    if not is_integer:
        raise TypeError(
            f"check_targets needs integer class labels, but got {dtype}. Convert them to int64 if "
            "they are labels; probabilities have no range to check."
        )


def _in_numpy(bound: Bound, site: Site, device: str) -> Finding | None:
    array = bound.array
    if not array.size or (array.min() >= 0 and int(array.max()) <= bound.high):
        return None
    found = survey.examine(bound, site, lambda piece: piece if piece.itemsize == 8 else piece.astype("int64"))
    return found and found._replace(tensors=f"targets {array.dtype.name} {list(array.shape)}, {device}")


def find(
    targets: Any, num_classes: int, ignore_index: int | None, kernel: Kernel | None, inbox: Inbox
) -> Finding | None:
    high = integer("num_classes", num_classes) - 1
    if high < 0:
        raise ValueError(f"num_classes must be at least 1, not {num_classes}.")
    bound = Bound(
        roles.LABEL, targets, 0, high, None if ignore_index is None else integer("ignore_index", ignore_index)
    )
    if str(getattr(targets, "dtype", "")).endswith("uint64") and (bound.ignored or 0) < 0:
        bound.ignored = None  # or a huge label with the same bits would pass

    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(targets, torch.Tensor):
        from .tensor_targets import in_tensor

        other = targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool
        _require_integers(not other, targets.dtype)
        return in_tensor(bound, kernel, inbox)

    frames = places.outward(sys._getframe())
    frame = next((each for each in frames if not each.f_code.co_filename.startswith(PACKAGE)), None)
    site = Site("check_targets", places.place_of(frame), places.caller_of(frame))
    if numpy and isinstance(targets, numpy.ndarray | numpy.generic):
        _require_integers(targets.dtype.kind in "iu", targets.dtype)
        bound.array = numpy.asarray(numpy.ma.filled(targets, 0) if hasattr(targets, "mask") else targets)
        return _in_numpy(bound, site, "cpu")
    if (interface := getattr(targets, "__cuda_array_interface__", None)) is not None:
        from .device_array import DeviceArray

        array = DeviceArray(targets, interface)
        _require_integers(array.dtype.kind in "iu", array.dtype)
        if not array.size or (kernel and array.passes(bound, kernel)):
            return None
        bound.array = array.to_numpy()
        return _in_numpy(bound, site, f"cuda:{array.device}")
    raise TypeError(
        f"check_targets takes a torch, CuPy or NumPy array, not {type(targets).__name__}. "
        "Convert it with torch.as_tensor or numpy.asarray."
    )
