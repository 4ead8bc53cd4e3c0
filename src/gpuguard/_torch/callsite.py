"""Reads from the stack what the dispatcher has lost: the user's line, function, module and shapes."""

import ast
import functools
import linecache
import os
import socket
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from .. import _state
from .._checks import roles
from .._checks.finding import Site
from .private import MODULE_CALL, base_of
from .rules import Operand

TORCH = os.path.dirname(torch.__file__) + os.sep
_INTERNAL = (TORCH, _state.PACKAGE, "<eval_with_key>")
_OVERRIDES = ("__torch_function__", "__torch_dispatch__")
_FUNCTIONAL = torch.nn.functional.__file__
_MOST_TENSORS = 3

#: The user's frame, and the frame of the torch.nn.functional function that it called.
Frames = tuple[FrameType | None, FrameType | None]


def frames(own: int = 1) -> Frames:
    """`own` frames are known to be gpuguard's. Skipping them spares Python building an object for each."""
    frame: FrameType | None = sys._getframe(own)
    public = None
    while frame is not None:
        code = frame.f_code
        if code.co_filename == _FUNCTIONAL:
            public = frame
        elif not code.co_filename.startswith(_INTERNAL) and code.co_name not in _OVERRIDES:
            break
        frame = frame.f_back
    return frame, public


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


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


def op_name(operator: str, operand: Operand, stack: Frames) -> str:
    user, public = stack
    if public:
        return public.f_code.co_name
    if operand[0] is roles.CLASS:  # one_hot has no Python frame, and a hand-written scatter_ looks the same
        call = _call(user)
        return operator if call and getattr(call.func, "attr", None) == operator else "one_hot"
    return operator.lstrip("_").removesuffix("_only").removesuffix("_forward")


def _module_name(frame: FrameType | None) -> str | None:
    """The name of the innermost running module, within the outermost that owns it."""
    calls = (f for f in outward(frame) if f.f_code.co_name == MODULE_CALL)
    running = [f.f_locals.get("self") for f in calls if f.f_code.co_filename.startswith(TORCH)]
    for owner in reversed(running[1:]):
        if isinstance(owner, torch.nn.Module):
            for name, module in owner.named_modules():
                if name and module is running[0]:
                    return str(name)
    return None


def rank() -> str | None:
    """Asks no other rank."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        own, size = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    else:
        own, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    return f"{own} of {size}, on {socket.gethostname()}" if own and size != "1" else None


def site(op: str, user: FrameType | None, *, with_module: bool = True) -> Site:
    module = _module_name(sys._getframe()) if with_module else None
    if user is None:
        return Site(op, module=module, rank=rank())
    return Site(op, user.f_code.co_filename, user.f_lineno, user.f_code.co_name, module, rank())


def _bags_were_rows(ids: Tensor, public: FrameType) -> bool:
    """embedding_bag flattens a 2-D input and makes up offsets, keeping no trace of either."""
    caller = public.f_back
    if caller and caller.f_code.co_filename.startswith(TORCH) and "offsets" in caller.f_locals:
        return caller.f_locals["offsets"] is None
    call = _call(caller)
    if call and len(call.args) <= 2 and all(keyword.arg not in (None, "offsets") for keyword in call.keywords):
        return not any(isinstance(argument, ast.Starred) for argument in call.args)
    base = base_of(ids)
    return base is not None and base.dim() == 2 and base.shape[0] == public.f_locals["offsets"].numel()


def as_passed(operand: Operand, public: FrameType | None) -> Operand:
    """The operand in the shape that the user gave it: a [2, 4, 5, 6] target arrives as [2, 1, 120]."""
    role, tensor, *_ = operand
    passed = public and public.f_locals.get(role.argument)
    if not public or not isinstance(passed, Tensor) or passed.is_nested or passed.numel() != tensor.numel():
        return operand
    shape = tuple(passed.shape)
    if role is roles.ID and public.f_code.co_name == "embedding_bag" and _bags_were_rows(tensor, public):
        bags = public.f_locals["offsets"].numel()
        shape = (bags, tensor.numel() // bags) if bags and tensor.numel() % bags == 0 else shape
    return operand if tensor.shape == shape else (role, tensor.reshape(shape), *operand[2:])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_tensors(named: Iterable[tuple[str, Any]], public: FrameType | None = None) -> str:
    """The call's tensors, by the public function's names for them if there is one."""
    if public:
        names = public.f_code.co_varnames[: public.f_code.co_argcount]
        named = [(name, public.f_locals.get(name)) for name in names]
    tensors = [
        ("input" if name == "self" else name, tensor)
        for name, value in named
        for tensor in (value if isinstance(value, Sequence) else [value])
        if isinstance(tensor, Tensor) and not tensor.is_nested
    ][:_MOST_TENSORS]
    return ", ".join(f"{name} {dtype_name(tensor.dtype)} {list(tensor.shape)}" for name, tensor in tensors)
