"""The check in plain torch operators. It is the fused kernel's reference and fallback, and it finds the details."""

import contextlib
import dataclasses
import functools

import torch
from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._findings import kinds
from .._findings.out_of_range import CallInfo, OutOfRangeFinding
from .._kernel.layout import Test
from . import stats
from .call import RangeCheck

# This is larger than on the host, since on a GPU each piece costs several launches.
_PIECE_SIZE = 2**20


def _widen(piece: Tensor) -> Tensor:
    if piece.is_floating_point():
        return piece if piece.dtype == torch.float64 else piece.float()
    return piece.long()


def _as_plain_ranges(check: RangeCheck) -> list[RangeCheck]:
    """Express any of the kernel's tests as simple ranges, of the tensor or of tensors derived from it."""
    tensor = check.array.detach()
    if check.kind.test is Test.ROWS:
        return [RangeCheck(check.kind, tensor.any(-1), 1, 1)]
    in_range = dataclasses.replace(check, array=tensor)
    if check.kind.test is Test.RANGE:
        return [in_range]
    # This holds each offset that is smaller than the one before it, and -1 everywhere else.
    falling = torch.where(tensor < torch.cat([tensor[:1], tensor[:-1]]), tensor.long(), -1)
    return [
        in_range,
        RangeCheck(kinds.FIRST_OFFSET, tensor[:1], 0, 0),
        RangeCheck(kinds.FALLING_OFFSET, falling, -1, -1),
    ]


def on_host(check: RangeCheck) -> RangeCheck:
    """Return the same check with its tensor on the CPU."""
    tensor = check.array.detach()
    with syncs_allowed(tensor.device):
        try:
            copy = tensor.cpu()
        except torch.cuda.OutOfMemoryError:
            # torch makes a strided tensor dense on the GPU first. Copying all the memory that it spans needs no room.
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            copy = tensor.as_strided([span], [1]).cpu().as_strided(tensor.shape, tensor.stride())
    return dataclasses.replace(check, array=copy)


def is_clean(check: RangeCheck) -> bool:
    """Return whether every value is valid. It syncs once."""
    array = check.array
    if array.is_cpu and array.dtype is torch.int64 and check.kind.test is Test.RANGE and array.numel():
        smallest, largest = array.aminmax()  # This settles the usual case with one operator.
        if check.low <= smallest.item() and largest.item() <= check.high:
            return True
    with syncs_allowed(check.array.device), contextlib.suppress(torch.cuda.OutOfMemoryError):
        has_bad_value = (
            stats.good_and_bad(_widen(piece), plain)[1].any()
            for plain in _as_plain_ranges(check)
            for piece in stats.pieces(plain.array, _PIECE_SIZE)
        )
        return not functools.reduce(torch.logical_or, has_bad_value).item()
    return is_clean(on_host(check))  # The job needs all of its GPU's memory.


def sanitized(check: RangeCheck) -> Tensor:
    """Return what the kernel's sanitized copy holds: the ignored value, or else 0, in place of each bad one."""
    values: Tensor = check.array.long()
    _, is_bad = stats.good_and_bad(values, check)
    return values.masked_fill(is_bad, check.ignored or 0)


def examine(check: RangeCheck, call: CallInfo) -> OutOfRangeFinding | None:
    """Return the finding for a tensor on the CPU, or None if it has no bad value."""
    findings = (stats.examine(plain, call, _widen) for plain in _as_plain_ranges(check))
    return next(filter(None, findings), None)
