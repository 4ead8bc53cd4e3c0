"""Reads the state of the model that is running when an operator gets a NaN or an infinity."""

import contextlib
import math
import sys

import torch
from torch import Tensor
from torch.nn import Module

from ..._cuda.devices import syncs_allowed
from ..._findings.out_of_range import ModelState
from ..._torch.modules import running_modules

#: The narrowest comes first.
_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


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


def state() -> ModelState | None:
    """Return the state of the outermost model that has a method on the stack, if there is one."""
    for module in reversed(running_modules(sys._getframe(1))):
        if next(Module.parameters(module), None) is not None:
            return _inspect(type(module).__name__, module)
    return None
