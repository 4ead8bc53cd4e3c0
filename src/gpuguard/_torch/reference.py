"""The check in plain torch operators: the kernel's reference and fallback, and the diagnosis."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._checks.finding import Survey
from .rules import Operand

# Elements at a time, so that a huge tensor needs little extra memory. On a GPU each piece costs launches.
_CPU_PIECE, _GPU_PIECE = 2**17, 2**20
_RUN = 64  # how far back to look for ids that count upward


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor in order."""
    size = _CPU_PIECE if tensor.is_cpu else _GPU_PIECE
    if tensor.numel() <= size:
        yield tensor
    elif tensor.shape[0] == 1:
        yield from _pieces(tensor[0])
    else:
        for part in tensor.split(max(1, size // tensor[0].numel())):
            yield from _pieces(part)


def _widened(piece: Tensor) -> Tensor:
    """As uint8, 156 equals -100."""
    if piece.is_floating_point():
        return piece if piece.dtype == torch.float64 else piece.float()
    return piece.long()


def _in_range(values: Tensor, operand: Operand) -> Tensor:
    _, _, low, high, _ = operand
    return values.ge(low) & values.le(high)


def _is_bad(values: Tensor, operand: Operand) -> Tensor:
    *_, ignored = operand
    bad = ~_in_range(values, operand)
    return bad if ignored is None else bad & (values != ignored)


def is_capturing(device: int) -> bool:
    """If so, nothing may wait for the device."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _waits_allowed(tensor: Tensor) -> Iterator[None]:
    """set_sync_debug_mode is about the user's waits, and must not fail a program for ours."""
    mode = tensor.is_cuda and torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def _extremes(known: tuple[float, float] | None, values: Tensor) -> tuple[float, float] | None:
    if not values.numel():
        return known
    low, high = values.min().item(), values.max().item()
    return (min(known[0], low), max(known[1], high)) if known else (low, high)


def _counts_up_from(tensor: Tensor, position: tuple[int, ...]) -> int | None:
    if not position or position[-1] < 2 or tensor.is_floating_point():
        return None
    *row, column = position
    run = tensor[tuple(row)][max(0, column - _RUN) : column + 1].tolist()
    return int(run[-1] - column) if run == list(range(run[0], run[0] + len(run))) else None


def is_clean(operand: Operand) -> bool:
    tensor = operand[1].detach()
    flags = (_is_bad(_widened(piece), operand).any() for piece in _pieces(tensor))
    with _waits_allowed(tensor):
        return not functools.reduce(torch.logical_or, flags).item()


def examine(operand: Operand) -> tuple[Any, tuple[int, ...], Survey] | None:
    """The first bad value, its position and a survey of the tensor, or None if all is well."""
    tensor = operand[1].detach()
    with _waits_allowed(tensor):
        first, seen, count, bad, good, below = 0, 0, 0, None, None, None
        for piece in _pieces(tensor):
            values = _widened(piece).reshape(-1)
            is_bad = _is_bad(values, operand)
            found = values[is_bad]
            if found.numel() and not count:
                first = seen + int(is_bad.byte().argmax())
            seen, count = seen + values.numel(), count + found.numel()
            bad, good = _extremes(bad, found), _extremes(good, values[_in_range(values, operand)])
            below = _extremes(below, found[found < 255])
        if bad is None:
            return None

        position: tuple[int, ...] = ()
        for size in reversed(tensor.shape):
            first, index = divmod(first, size)
            position = (index, *position)
        value = tensor[position].item()
        survey = Survey(count, bad, good, below and below[1], _counts_up_from(tensor, position))
    return int(value) if isinstance(value, bool) else value, position, survey
