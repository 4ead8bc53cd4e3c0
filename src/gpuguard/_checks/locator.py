"""Recovers from the stack what the dispatcher has lost: the user's line, the function they called, and their shapes."""

import dis
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

from torch import Tensor

from .._findings import kinds
from .._findings.out_of_range import CallInfo
from .._torch import frames
from .._torch.modules import name_innermost, running_modules
from .._torch.private.dispatcher import Operator, argument_names
from .._torch.private.state import base_of
from .._torch.ranks import rank
from .._torch.torch_frames import TORCH, find_callers
from .call import Arguments, Call, CallSite, CallSiteRegistry, RangeCheck, Ranges
from .rules import Rule

_MAX_TENSORS_SHOWN = 3
# On a GPU these functions arrive as a scatter. They have no Python frame, so only the caller's code can tell.
_CALLED_BY = {"scatter_": ("one_hot",), "scatter_add_": ("index_add", "index_add_")}


def _called_name(frame: FrameType) -> object:
    """Return the name before the parenthesis of the call that a frame is making, or None. It needs no source file."""
    line, _, column, _ = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    earlier = (each for each in dis.get_instructions(frame.f_code) if each.offset < frame.f_lasti)
    loads = (each for each in earlier if each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST")
    # The callee is the last thing to be loaded that starts where the call does. Its arguments start further on.
    names = [each.argval for each in loads if each.positions and each.positions[::2] == (line, column)]
    return names[-1] if names and column is not None else None


def public_name(operator: str, caller: FrameType | None, functional: FrameType | None) -> str:
    """Return the name by which the user knows an operator, such as `cross_entropy` for `nll_loss_forward`."""
    if functional:
        return functional.f_code.co_name
    if caller and operator in _CALLED_BY and (name := _called_name(caller)) in _CALLED_BY[operator]:
        return str(name)
    return operator.lstrip("_").removesuffix("_only").removesuffix("_forward").replace("entropy_loss", "entropy")


def _bags_were_rows(ids: Tensor, bags: int, functional: FrameType) -> bool:
    """Return whether embedding_bag was given 2-D ids. It flattens those and makes up offsets, and keeps no trace."""
    caller = functional.f_back
    if caller and caller.f_code.co_filename.startswith(TORCH) and "offsets" in caller.f_code.co_varnames:
        return caller.f_locals.get("offsets") is None  # The caller is nn.EmbeddingBag.
    base = base_of(ids)
    return base is not None and base.dim() == 2 and base.shape[0] == bags and base.numel() == ids.numel()


def shape_as_passed(check: RangeCheck, functional: FrameType | None) -> Sequence[int] | None:
    """Return the shape that the user passed, if it is known. A [2, 4, 5, 6] target, for one, arrives as [2, 1, 120]."""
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


def describe_tensors(arguments: Iterable[tuple[str, Any]]) -> str:
    """Describe the first few tensors among named arguments, as in `target int64 [8]`."""
    descriptions = [
        f"{'input' if name == 'self' else name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        for name, value in arguments
        for tensor in (value if isinstance(value, Sequence) else [value])
        if isinstance(tensor, Tensor) and not tensor.is_nested
    ]
    return ", ".join(descriptions[:_MAX_TENSORS_SHOWN])


def describe_running(call: Call, check: RangeCheck) -> tuple[CallInfo, str]:
    """Add to what a call's site knows, while that call is on the stack. Return it with a list of the call's tensors."""
    caller, functional = find_callers(sys._getframe())
    known = call.site.call
    module = name_innermost(running_modules(sys._getframe())) if call.args else known.module
    arguments = zip(call.site.argument_names or [check.kind.argument], call.args or [check.array], strict=False)
    if functional:
        names = functional.f_code.co_varnames[: functional.f_code.co_argcount]
        arguments = zip(names, map(functional.f_locals.get, names), strict=True)
    info = CallInfo(known.op, known.line, known.caller or frames.caller_of(caller), module, rank())
    return info, describe_tensors(arguments)


@dataclass(slots=True)
class Locator:
    """Finds the lines that call one operator. Its other fields are those of a `Rule` and a `CallSite`."""

    sites: CallSiteRegistry
    name: str
    asserts: bool = False
    reshaped: bool = False
    argument_names: Sequence[str] = ()

    @classmethod
    def of(cls, sites: CallSiteRegistry, op: Operator, rule: Rule) -> Self:
        return cls(sites, op.overloadpacket.__name__, rule.asserts, rule.reshaped, argument_names(op))

    def find_site(self, frame: FrameType | None) -> CallSite:
        """Return the site of the call that this frame makes, registering it if it is new."""
        caller, functional = find_callers(frame)
        code = caller and caller.f_code
        # Hashing a code object would hash all of its contents, so the key holds its id.
        key = (self.name, id(code), caller and caller.f_lasti, functional and id(functional.f_code))
        if site := self.sites.by_key.get(key):
            return site
        # A site keeps only what holds for all of its calls. One line may run many modules, and a library's line may
        # serve many of the user's.
        line = frames.line_of(caller)
        users_line = line if line and frames.is_users(line.filename) else None
        op = public_name(self.name, caller, functional)
        call = CallInfo(op, line, users_line, rank=rank(), first_caller=frames.caller_of(caller))
        return self.sites.add(key, CallSite(call, self.asserts, self.argument_names, code))

    def locate(self, frame: FrameType | None, ranges: Ranges, args: Arguments, device: int) -> Call:
        """Return the call that this frame makes, with the user's shapes. It is not counted yet."""
        site = self.find_site(frame)
        for check in ranges:
            if self.reshaped:
                check.shape = shape_as_passed(check, find_callers(frame)[1])
            elif site.call.op.startswith("index_add") and check.array.dim() > 1:
                rows = check.array.flatten(1)  # torch has repeated the user's index for each column.
                check.array = rows[:, 0] if rows.shape[1] == 1 or rows.stride(1) == 0 else check.array
        return Call(site, ranges, args, device)
