"""Cheap questions about a loss, which are asked before any search."""

import itertools
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from .._cuda.devices import syncs_allowed
from .._torch.private.state import count_dispatch_modes, functorch, is_jit_tracing, local_shard
from .finiteness import FLOATS, is_plain, level_of
from .graph_nodes import latest_first, own_parameter
from .op_kinds import is_mean_of_no_targets
from .saved_tensors import read_saved

#: A loss function is followed by little more than a division, a sum of losses and a scale.
_NODES_AFTER_LOSS_FUNCTION = 6
_NODES_TO_FIND_A_PARAMETER = 1000

_is_transform_wrapper = functorch.is_functorch_wrapped_tensor


def is_being_watched(outputs: Sequence[object]) -> bool:
    """Return True if a mode or a subclass would see our calls. Hiding them costs as much as reading the loss."""
    return has_torch_function(outputs) or count_dispatch_modes() > 0


def losses_among(outputs: Sequence[object]) -> list[Tensor]:
    """Return the scalars that backward starts from, if their values can be read.

    A larger tensor is no loss. It is the activation of a pipeline stage, or part of a Jacobian, and may hold -inf.
    """
    if is_compiling() or is_jit_tracing():
        return []
    return list(filter(_is_loss, outputs))


def _is_loss(tensor: object) -> TypeGuard[Tensor]:
    if type(tensor) is Tensor and (tensor.is_cpu or tensor.is_cuda):  # Every step comes here, so it asks the least.
        values = tensor
        is_readable = not _is_transform_wrapper(tensor)
    elif isinstance(tensor, Tensor):
        values = local_shard(tensor)
        is_readable = is_plain(values)
    else:
        return False
    if not is_readable or tensor.grad_fn is None or values.numel() != 1 or values.dtype not in FLOATS:
        return False
    return not (values.is_cuda and torch.cuda.is_current_stream_capturing())


def read_number(number: Tensor) -> float | None:
    """Return a tensor's one value, or None if CUDA has failed, which backward is about to say."""
    if type(number) is Tensor and number.is_cpu:
        return number.item()
    try:
        with syncs_allowed(number.device):
            return float(local_shard(number).item())
    except RuntimeError:
        return None


def has_no_targets(loss: Tensor) -> bool:
    """Return True if the loss is NaN because every target was ignored, which leaves the gradients at 0."""
    last_nodes = itertools.islice(latest_first(loss.grad_fn), _NODES_AFTER_LOSS_FUNCTION)
    return any(is_mean_of_no_targets(node, read_saved(node)) for node in last_nodes)


def adds_to_bad_gradients(loss: Tensor) -> bool:
    """Return True if an earlier loss's NaN is still in the gradients, as it is for the rest of an accumulation."""
    gradient = getattr(last_parameter(loss), "grad", None)
    return gradient is not None and bool(level_of(gradient))


def last_parameter(loss: Tensor) -> Tensor | None:
    """Return the parameter that the forward pass used last, which stands for its model."""
    nodes = itertools.islice(latest_first(loss.grad_fn), _NODES_TO_FIND_A_PARAMETER)
    return next((parameter for parameter in map(own_parameter, nodes) if parameter is not None), None)
