"""Looks around the stack after a finding, for what the hints need: the model's state, and whether it is a graph's."""

import contextlib
import math
import sys
from types import FrameType

import torch
from torch import Tensor
from torch.nn import Module

from ..._cuda.devices import syncs_allowed
from ..._findings import kinds
from ..._findings.out_of_range import ModelState, OutOfRangeFinding
from ..._torch.frames import is_users, outward
from ..._torch.modules import running_modules
from ..._torch.torch_frames import find_callers

#: The narrowest comes first.
_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _has_parameters(value: object) -> bool:
    # isinstance would run a proxy's __class__.
    return issubclass(type(value), Module) and next(Module.parameters(value), None) is not None  # type: ignore[arg-type]


def _models(frame: FrameType) -> dict[str, Module]:
    """Return, by name, the outermost model that is running, or else those that the user's nearest function can see."""
    for module in reversed(running_modules(frame)):
        if _has_parameters(module):
            return {type(module).__name__: module}
    for outer in outward(frame):
        if not is_users(outer.f_code.co_filename):
            continue
        variables = {name: outer.f_globals[name] for name in outer.f_code.co_names if name in outer.f_globals}
        variables.update(outer.f_locals)
        attributes = getattr(variables.get("self"), "__dict__", {})
        variables.update({f"self.{name}": value for name, value in attributes.items()})
        models = {name: value for name, value in variables.items() if _has_parameters(value)}
        if models:
            return models
    return {}


def _extremes(tensor: Tensor) -> list[float] | None:
    """Return the smallest and the largest value, or None if they cannot be read safely.

    Reading a sharded parameter could wait for other ranks, or touch memory that FSDP has freed.
    """
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.dtype not in _FLOAT_TYPES or tensor.is_meta:
        return None
    with contextlib.suppress(RuntimeError):  # It is sparse or a wrapper of torch.func's, or memory is short.
        if 0 < tensor.nbytes <= tensor.untyped_storage().nbytes():
            with syncs_allowed(tensor.device):
                return [extreme.item() for extreme in tensor.detach().aminmax()]
    return None


def _compute_dtype(parameters: list[Tensor]) -> str:
    """Return the name of the narrowest dtype in which a model computes."""
    dtypes = {parameter.dtype for parameter in parameters}
    device_type = parameters[0].device.type
    if device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type):
        dtypes = {torch.get_autocast_dtype(device_type)}
    narrowest = next((dtype for dtype in _FLOAT_TYPES if dtype in dtypes), parameters[0].dtype)
    return str(narrowest).removeprefix("torch.")


def _inspect(name: str, model: Module) -> ModelState:
    parameters = dict(model.named_parameters())
    extremes = {key: _extremes(tensor) for key, tensor in (*parameters.items(), *model.named_buffers())}
    # An infinity counts only in a parameter, since a buffer such as an attention mask may hold one on purpose.
    not_finite = [key for key, pair in extremes.items() if pair and math.isnan(pair[0])]
    not_finite += [key for key in parameters if any(map(math.isinf, extremes[key] or ()))]
    is_finite = not not_finite and all(extremes[key] for key in parameters)
    return ModelState(name, _compute_dtype(list(parameters.values())), next(iter(not_finite), None), is_finite)


def _is_in_graph_layer(frame: FrameType) -> bool:
    """Return whether the code that made the call, or a library's code around it, has a variable `edge_index`."""
    caller, _ = find_callers(frame)
    for outer in outward(caller):
        code = outer.f_code
        is_users_code = is_users(code.co_filename)
        if (outer is caller or not is_users_code) and "edge_index" in code.co_varnames + code.co_freevars:
            return True
        if is_users_code:
            break
    return False


def add_to(finding: OutOfRangeFinding) -> OutOfRangeFinding:
    """Return the finding with what its surroundings say. The operator's call must still be on the stack."""
    frame = sys._getframe(1)  # A variable that held this function's own frame would keep the stack alive.
    if math.isfinite(finding.value) or finding.kind is kinds.SOFT_TARGET:
        return finding._replace(in_graph_layer=_is_in_graph_layer(frame))
    models = [_inspect(name, model) for name, model in _models(frame).items()]
    # Any one of several models may have made the value, so only a broken one is worth naming.
    suspects = models if len(models) == 1 else [model for model in models if model.not_finite]
    return finding._replace(model=next(iter(suspects), None))
