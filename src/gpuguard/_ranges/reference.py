"""The check in plain torch operators: the kernel's reference and fallback, and the diagnosis."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from .._cuda import driver
from .._report import kinds as roles
from .._report.kinds import Test
from .._report.out_of_range import Finding, Site
from . import stats as survey
from .range_check import Bound

_PIECE = 2**20  # larger than the host's, since on a GPU each piece costs launches


def _widened(piece: Tensor) -> Tensor:
    if piece.is_floating_point():
        return piece if piece.dtype == torch.float64 else piece.float()
    return piece.long()


def _ranges(bound: Bound) -> list[Bound]:
    """The same test, as plain ranges of derived tensors."""
    tensor = bound.array.detach()
    if bound.role.test is Test.ROWS:
        return [Bound(bound.role, tensor.any(-1), 1, 1)]
    own = Bound(bound.role, tensor, bound.low, bound.high, bound.ignored)
    if bound.role.test is Test.RANGE:
        return [own]
    falling = torch.where(tensor < torch.cat([tensor[:1], tensor[:-1]]), tensor.long(), -1)
    return [own, Bound(roles.FIRST_OFFSET, tensor[:1], 0, 0), Bound(roles.FALLING_OFFSET, falling, -1, -1)]


@contextlib.contextmanager
def waits_allowed(tensor: Tensor) -> Iterator[None]:
    """Our waits must neither trip the user's set_sync_debug_mode, nor break a graph that another thread captures."""
    with contextlib.ExitStack() as undo:
        if tensor.is_cuda and not torch.version.hip:
            undo.enter_context(driver.relaxed())
        if mode := tensor.is_cuda and torch.cuda.get_sync_debug_mode():
            torch.cuda.set_sync_debug_mode(0)
            undo.callback(torch.cuda.set_sync_debug_mode, mode)
        yield


def on_host(bound: Bound) -> Bound:
    tensor = bound.array.detach()
    with waits_allowed(tensor):
        try:
            copy = tensor.cpu()
        except torch.cuda.OutOfMemoryError:  # torch gathers a strided tensor on the GPU first
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            copy = tensor.as_strided([span], [1]).cpu().as_strided(tensor.shape, tensor.stride())
    return dataclasses.replace(bound, array=copy)


def is_clean(bound: Bound) -> bool:
    with waits_allowed(bound.array), contextlib.suppress(torch.cuda.OutOfMemoryError):
        pieces = ((each, piece) for each in _ranges(bound) for piece in survey.pieces(each.array, _PIECE))
        flags = (survey.good_and_bad(_widened(piece), each)[1].any() for each, piece in pieces)
        return not functools.reduce(torch.logical_or, flags).item()
    return is_clean(on_host(bound))  # the job may need all of its GPU's memory


def mended(bound: Bound) -> Tensor:
    """What the kernel's copy holds."""
    values: Tensor = bound.array.long()
    return values.masked_fill(survey.good_and_bad(values, bound)[1], bound.ignored or 0)


def examine(bound: Bound, site: Site) -> Finding | None:
    """The tensor must be on the host."""
    return next(filter(None, (survey.examine(each, site, _widened) for each in _ranges(bound))), None)
