"""Reads from the stack what the dispatcher has lost: the user's line, function, module and shapes."""

import ast
import dataclasses
import functools
import linecache
import os
import socket
import sys
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from .._guard import PACKAGE
from .._report import kinds as roles
from .._report.out_of_range import Site
from .._torch_compat import argument_names, base_of
from .._where import frames as places
from .async_findings import CallSite, Inbox
from .range_check import Bound, Bounds, Shapes
from .surroundings import running_modules

TORCH = os.path.dirname(torch.__file__) + os.sep
_INTERNAL, _GENERATED = (TORCH, PACKAGE), "<eval_with_key>"
_OVERRIDES = ("__torch_function__", "__torch_dispatch__")
_FUNCTIONAL = torch.nn.functional.__file__
_MOST_TENSORS = 3
#: Those that have been seen on a stack.
INTERNAL_FILES = {_FUNCTIONAL}
# What torchrun, Slurm and the MPI launchers call the number of processes.
_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def frames(frame: FrameType | None) -> tuple[FrameType | None, FrameType | None]:
    """The innermost frame outside torch, and the frame of the torch.nn.functional function that it called."""
    public = None
    while frame is not None:
        code = frame.f_code
        if code.co_filename == _FUNCTIONAL:
            public = frame
        elif code.co_filename.startswith(_INTERNAL):
            INTERNAL_FILES.add(code.co_filename)
        elif not code.co_filename.startswith(_GENERATED) and code.co_name not in _OVERRIDES:
            break
        frame = frame.f_back
    return frame, public


def is_running(frame: FrameType, public_function: str) -> bool:
    return frame.f_code.co_name == public_function and frame.f_code.co_filename == _FUNCTIONAL


@functools.lru_cache(maxsize=256)
def _call_at(code: CodeType, instruction: int, filename: str) -> ast.Call | None:
    """The call that this instruction makes, if its source is at hand."""
    first, last, start, end = list(code.co_positions())[instruction // 2]
    lines = [line.encode() for line in linecache.getlines(filename)[(first or 1) - 1 : last]]
    if not lines or start is None:
        return None
    lines[-1] = lines[-1][:end]
    try:
        node = ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
    except (SyntaxError, ValueError):
        return None
    return node if isinstance(node, ast.Call) else None


def _call(frame: FrameType | None) -> ast.Call | None:
    return frame and _call_at(frame.f_code, frame.f_lasti, frame.f_code.co_filename)


def op_name(operator: str, bounds: Bounds, user: FrameType | None, public: FrameType | None) -> str:
    if public:
        return public.f_code.co_name
    if operator.startswith("scatter"):  # one_hot and index_add have no Python frame, and on a GPU they scatter
        written: str = getattr(getattr(_call(user), "func", None), "attr", "")
        if bounds and bounds[0].role is roles.CLASS:
            return operator if written == operator else "one_hot"
        if written.startswith("index_add"):
            return written
    return operator.lstrip("_").removesuffix("_only").removesuffix("_forward").replace("entropy_loss", "entropy")


def module_name(running: Sequence[torch.nn.Module]) -> str | None:
    """The name of the innermost running module, within the outermost that owns it, or else its class."""
    for owner in reversed(running[1:]):
        for name, module in owner.named_modules():
            if name and module is running[0]:
                return str(name)
    if running and type(running[0]).__module__.startswith("torch."):  # such as a loss that was made on the spot
        return module_name(running[1:])
    return type(running[0]).__name__ if running else None


def _in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_one_of_several() -> bool:
    """Whether this process has peers, which may be waiting for it."""
    if _in_group() and torch.distributed.get_world_size() > 1:
        return True
    return any(os.environ.get(name, "1") not in ("", "1") for name in _SIZES)


def rank() -> str | None:
    """Asks no other rank."""
    if _in_group():
        own, size = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    else:
        own, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    return f"{own} of {size}, on {socket.gethostname()}" if own and size != "1" else None


def _bags_were_rows(ids: Tensor, bags: int, public: FrameType) -> bool:
    """embedding_bag flattens a 2-D input and makes up offsets, keeping no trace of either."""
    caller = public.f_back
    if caller and caller.f_code.co_filename.startswith(TORCH) and "offsets" in caller.f_code.co_varnames:
        return caller.f_locals.get("offsets") is None
    if (call := _call(caller)) and not any(isinstance(argument, ast.Starred) for argument in call.args):
        named = {keyword.arg for keyword in call.keywords}
        if len(call.args) <= 2 and not named & {None, "offsets"}:
            return True
    base = base_of(ids)
    return base is not None and base.dim() == 2 and base.shape[0] == bags and base.numel() == ids.numel()


def shape_as_passed(bound: Bound, public: FrameType | None) -> tuple[int, ...] | None:
    """A [2, 4, 5, 6] target arrives as [2, 1, 120]. None if nothing is known to have changed it."""
    tensor, role = bound.array, bound.role
    if role is roles.CLASS:
        return tuple(tensor.shape[:-1])
    if public is None or role is roles.OFFSET:
        return None
    given = public.f_locals
    passed, offsets = given.get(role.argument), given.get("offsets")
    if not isinstance(passed, Tensor) or passed.is_nested or (count := passed.numel()) != tensor.numel():
        return None
    if isinstance(offsets, Tensor) and (bags := offsets.numel()) and not count % bags:
        return (bags, count // bags) if _bags_were_rows(passed, bags, public) else None
    return passed.shape


def as_passed(bound: Bound, public: FrameType | None) -> Bound:
    shape = shape_as_passed(bound, public)
    return bound if shape is None else dataclasses.replace(bound, array=bound.array.reshape(shape))


def describe_tensor(name: str, dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{'input' if name == 'self' else name} {str(dtype).removeprefix('torch.')} {list(shape)}"


def describe_tensors(named: Iterable[tuple[str, Any]], public: FrameType | None = None) -> str:
    """The call's tensors, by the public function's names for them if there is one."""
    if public:
        names = public.f_code.co_varnames[: public.f_code.co_argcount]
        named = [(name, public.f_locals.get(name)) for name in names]
    described = [
        describe_tensor(name, tensor.dtype, tensor.shape)
        for name, value in named
        for tensor in (value if isinstance(value, Sequence) else [value])
        if isinstance(tensor, Tensor) and not tensor.is_nested
    ]
    return ", ".join(described[:_MOST_TENSORS])


class Caller:
    """The origin of an eager call: the stack."""

    def __init__(self, name: str, group: str, asserts: bool, reshaped: bool = False, overload: Any = None) -> None:
        self.name, self.group, self.asserts, self._reshaped, self._overload = name, group, asserts, reshaped, overload

    def locate(self, inbox: Inbox, frame: FrameType | None, bounds: Bounds = (), calls: int = 1) -> CallSite:
        """The call's site, at which it is counted."""
        user, public = frames(frame)
        code = user and user.f_code
        # By id, because hashing a code object hashes all of its contents.
        key = self.name, id(code), user and user.f_lasti, public and id(public.f_code)
        if (site := inbox.sites.get(key)) is None:

            def describe() -> Site:
                # One line may run many modules, and a library's line may serve many of the user's.
                place = places.place_of(user)
                caller = place if place and places.is_users(place.filename) else None
                return Site(op_name(self.name, bounds, user, public), place, caller, rank=rank())

            site = inbox.add_site(key, describe, self.asserts, code)
        site.calls += calls
        return site

    def shapes(self, bounds: Bounds) -> Shapes | None:
        if not self._reshaped:
            return None
        _, public = frames(sys._getframe())
        return [shape_as_passed(bound, public) for bound in bounds]

    def describe(self, bound: Bound, args: Sequence[Any]) -> tuple[Site, Bound, str]:
        user, public = frames(here := sys._getframe().f_back)
        op = op_name(self.name, [bound], user, public)
        site = Site(op, places.place_of(user), places.caller_of(user), module_name(running_modules(here)), rank())
        if self._reshaped:
            bound = as_passed(bound, public)
        elif op.startswith("index_add") and bound.array.dim() > 1:  # torch has repeated the index for each column
            bound = dataclasses.replace(bound, array=bound.array.flatten(1)[:, 0])
        names = argument_names(self._overload) if self._overload else [bound.role.argument]
        return site, bound, describe_tensors(zip(names, args, strict=False), public)
