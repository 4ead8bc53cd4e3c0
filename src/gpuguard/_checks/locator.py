"""Recovers from the stack what the dispatcher has lost: the user's line, the function they called, and their shapes."""

import dataclasses
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .._findings import kinds
from .._findings.out_of_range import CallInfo
from .._torch import frames
from .._torch.modules import name_innermost, running_modules
from .._torch.private.dispatcher import argument_names
from .._torch.private.state import base_of
from .._torch.ranks import rank
from .._torch.torch_frames import TORCH, find_callers
from .call_sites import CallSite, CallSiteRegistry
from .range_check import Arguments, RangeCheck, Ranges, Shapes

_MAX_TENSORS_SHOWN = 3


def public_name(operator: str, caller: FrameType | None, functional: FrameType | None) -> str:
    """Return the name by which the user knows an operator, such as `cross_entropy` for `nll_loss_forward`."""
    if functional:
        return functional.f_code.co_name
    # On a GPU, one_hot arrives as scatter_. It has no Python frame, so only the names in the caller's code can tell.
    names = caller.f_code.co_names if caller else ()
    if operator == "scatter_" and "one_hot" in names and operator not in names:
        return "one_hot"
    return operator.lstrip("_").removesuffix("_only").removesuffix("_forward").replace("entropy_loss", "entropy")


def _bags_were_rows(ids: Tensor, bags: int, functional: FrameType) -> bool:
    """Return whether embedding_bag was given 2-D ids. It flattens those and makes up offsets, and keeps no trace."""
    caller = functional.f_back
    if caller and caller.f_code.co_filename.startswith(TORCH) and "offsets" in caller.f_code.co_varnames:
        return caller.f_locals.get("offsets") is None  # The caller is nn.EmbeddingBag.
    base = base_of(ids)
    return base is not None and base.dim() == 2 and base.shape[0] == bags and base.numel() == ids.numel()


def _shape_as_passed(check: RangeCheck, functional: FrameType | None) -> tuple[int, ...] | None:
    """Return the shape that the user passed, if it is known. A [2, 4, 5, 6] target, for one, arrives as [2, 1, 120]."""
    if check.kind is kinds.CLASS:
        return tuple(check.array.shape[:-1])  # one_hot has added a dimension.
    if functional is None or check.kind is kinds.OFFSET:
        return None
    variables = functional.f_locals
    passed = variables.get(check.kind.argument)
    if not isinstance(passed, Tensor) or passed.is_nested or passed.numel() != check.array.numel():
        return None
    offsets = variables.get("offsets")
    bags = offsets.numel() if isinstance(offsets, Tensor) else 0
    if bags and not passed.numel() % bags:
        return (bags, passed.numel() // bags) if _bags_were_rows(passed, bags, functional) else None
    return passed.shape


def as_passed(check: RangeCheck, functional: FrameType | None) -> RangeCheck:
    """Return the check with its array in the shape that the user passed."""
    shape = _shape_as_passed(check, functional)
    return check if shape is None else dataclasses.replace(check, array=check.array.reshape(shape))


def describe_tensor(name: str, dtype: torch.dtype, shape: Sequence[int]) -> str:
    """Return text such as `target int64 [8]`."""
    return f"{'input' if name == 'self' else name} {str(dtype).removeprefix('torch.')} {list(shape)}"


def describe_tensors(arguments: Iterable[tuple[str, Any]]) -> str:
    """Describe the first few tensors among named arguments."""
    descriptions = [
        describe_tensor(name, tensor.dtype, tensor.shape)
        for name, value in arguments
        for tensor in (value if isinstance(value, Sequence) else [value])
        if isinstance(tensor, Tensor) and not tensor.is_nested
    ]
    return ", ".join(descriptions[:_MAX_TENSORS_SHOWN])


class StackLocator:
    """The locator for an eager call."""

    def __init__(self, name: str, group: str, asserts: bool, reshaped: bool = False, overload: Any = None) -> None:
        self.name = name
        self.group = group
        self.asserts = asserts
        self._reshaped = reshaped
        self._overload = overload

    def find_site(self, sites: CallSiteRegistry, frame: FrameType | None) -> CallSite:
        """Return the site of the call that this frame makes, registering it if it is new."""
        caller, functional = find_callers(frame)
        code = caller and caller.f_code
        # Hashing a code object would hash all of its contents, so the key holds its id.
        key = (self.name, id(code), caller and caller.f_lasti, functional and id(functional.f_code))
        site = sites.by_key.get(key)
        if site:
            return site

        def describe() -> CallInfo:
            # A site keeps only what holds for all of its calls. One line may run many modules, and a library's line may
            # serve many of the user's.
            line = frames.line_of(caller)
            users_line = line if line and frames.is_users(line.filename) else None
            op = public_name(self.name, caller, functional)
            return CallInfo(op, line, users_line, rank=rank(), first_caller=frames.caller_of(caller))

        return sites.add(key, describe, self.asserts, code)

    def count_call(self, sites: CallSiteRegistry, frame: FrameType | None) -> CallSite:
        """Count a call at its site, and return that."""
        site = self.find_site(sites, frame)
        site.calls += 1
        return site

    def shapes(self, ranges: Ranges) -> Shapes | None:
        if not self._reshaped:
            return None
        _, functional = find_callers(sys._getframe())
        return [_shape_as_passed(check, functional) for check in ranges]

    def describe(self, check: RangeCheck, args: Arguments) -> tuple[CallInfo, RangeCheck, str]:
        frame = sys._getframe(1)  # A variable that held this function's own frame would keep the stack alive.
        caller, functional = find_callers(frame)
        op = public_name(self.name, caller, functional)
        module = name_innermost(running_modules(frame))
        call = CallInfo(op, frames.line_of(caller), frames.caller_of(caller), module, rank())

        if self._reshaped:
            check = as_passed(check, functional)

        if functional:
            names = list(functional.f_code.co_varnames[: functional.f_code.co_argcount])
            args = [functional.f_locals.get(name) for name in names]
        else:
            names = argument_names(self._overload) if self._overload else [check.kind.argument]
        return call, check, describe_tensors(zip(names, args, strict=False))
