"""Looks around after a finding, for what the hints need: the model, its dtype and its parameters."""

import contextlib
import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._report import kinds as roles
from .._report.out_of_range import Finding, Model
from .._where import frames as places
from . import reference

_READABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _module_classes() -> set[str]:
    """The names of all classes that a module may have a method from, mixins included."""
    found, waiting = set[type](), [Module]
    while waiting:
        if (kind := waiting.pop()) not in found:
            found.add(kind)
            waiting += type.__subclasses__(kind)
    return {base.__qualname__ for kind in found for base in kind.__mro__}


def running_modules(frame: FrameType | None) -> list[Module]:
    """The innermost first. `generate` and `training_step` run outside any forward, so every method counts."""
    # Before Python 3.13, reading a frame's variables keeps their values alive, so a training loop's are not read.
    classes, found = _module_classes(), dict[int, Module]()
    for each in places.outward(frame):
        code = each.f_code
        if code.co_argcount and code.co_qualname.rpartition(".")[0] in classes:
            owner: Any = each.f_locals.get(code.co_varnames[0])
            if issubclass(type(owner), Module):
                found.setdefault(id(owner), owner)
    return list(found.values())


def _models(frame: FrameType) -> dict[str, Module]:
    """The outermost one that is running, or else those that the nearest of the user's functions can see."""
    for module in reversed(running_modules(frame)):
        if _has_parameters(module):
            return {type(module).__name__: module}
    for each in places.outward(frame):
        if places.is_users(each.f_code.co_filename):
            names: dict[str, Any] = {name: each.f_globals.get(name) for name in each.f_code.co_names}
            names |= dict(each.f_locals)
            names |= {f"self.{name}": value for name, value in getattr(names.get("self"), "__dict__", {}).items()}
            if found := {name: value for name, value in names.items() if _has_parameters(value)}:
                return found
    return {}


def _has_parameters(value: Any) -> bool:
    return issubclass(type(value), Module) and next(Module.parameters(value), None) is not None


def _extremes(tensor: Tensor) -> list[float] | None:
    """None unless the values are here: reading a sharded one could wait for other ranks, or touch freed memory."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype in _READABLE and not tensor.is_meta:
        with contextlib.suppress(RuntimeError):  # it is sparse or a transform's wrapper, or memory is short
            if 0 < tensor.nbytes <= tensor.untyped_storage().nbytes():
                with reference.waits_allowed(tensor):
                    return [each.item() for each in tensor.detach().aminmax()]
    return None


def _inspect(name: str, model: Module) -> Model:
    parameters = dict(model.named_parameters())
    extremes = {key: _extremes(tensor) for key, tensor in (*parameters.items(), *model.named_buffers())}
    # NaN first, and in a buffer nothing else: a mask may hold infinities on purpose.
    broken = [key for key, pair in extremes.items() if pair and math.isnan(pair[0])]
    broken += [key for key in parameters if any(map(math.isinf, extremes[key] or ()))]
    all_read = all(extremes[key] for key in parameters)
    return Model(name, _dtype(list(parameters.values())), next(iter(broken), None), all_read and not broken)


def _dtype(parameters: list[Tensor]) -> str:
    """The narrowest that it computes in."""
    dtypes, device = {each.dtype for each in parameters}, parameters[0].device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        dtypes = {torch.get_autocast_dtype(device)}
    return str(next((each for each in _READABLE if each in dtypes), parameters[0].dtype)).removeprefix("torch.")


def _library_frames(frame: FrameType) -> Iterator[FrameType]:
    for each in places.outward(frame):
        if places.is_users(each.f_code.co_filename):
            return
        yield each


def gathered(found: Finding) -> Finding:
    """Called where the operator was, so the stack is still the program's."""
    frame = sys._getframe(1)  # this one would refer to itself, and keep the stack alive
    if not math.isfinite(found.value) and found.role is not roles.SOFT_TARGET:
        models = [_inspect(name, model) for name, model in _models(frame).items()]
        # Of several, any may have made the value. Only one that is broken is worth naming.
        suspects = models if len(models) == 1 else [model for model in models if model.not_finite]
        return found._replace(model=next(iter(suspects), None))
    has_edges = any("edge_index" in each.f_code.co_varnames for each in _library_frames(frame))
    return found._replace(in_graph_layer=has_edges or "edge_index" in places.source(found.site.place))
