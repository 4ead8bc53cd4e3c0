"""Picks the losses among the roots of a backward pass, and reads them."""

from typing import TypeGuard

import torch
from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._signals import pass_on_signal
from .._torch.private.autograd import AccumulateGrad, edges_of
from .._torch.private.state import functorch, local_shard
from .finiteness import FLOATS, is_plain

_NODES_TO_FIND_A_PARAMETER = 200

_is_transform_wrapper = functorch.is_functorch_wrapped_tensor


def is_loss(tensor: object) -> TypeGuard[Tensor]:
    """Return True for a scalar with a graph, if its value can be read.

    A larger tensor is no loss. It is the activation of a pipeline stage, or part of a Jacobian, and may hold -inf.
    """
    if type(tensor) is Tensor and (tensor.is_cpu or tensor.is_cuda):  # Every step comes here, so it asks the least.
        values = tensor
        is_readable = not _is_transform_wrapper(tensor)
    elif isinstance(tensor, Tensor):
        values = local_shard(tensor)
        is_readable = is_plain(values)
    else:
        return False
    if not is_readable or tensor.is_leaf or values.numel() != 1 or values.dtype not in FLOATS:
        return False
    return not (values.is_cuda and torch.cuda.is_current_stream_capturing())


def read_number(number: Tensor) -> float | None:
    """Return a tensor's one value, or None if CUDA has failed, which backward is about to say."""
    if type(number) is Tensor and number.is_cpu:
        return number.item()
    try:
        with syncs_allowed(number.device):
            return float(local_shard(number).item())
    except RuntimeError as error:
        pass_on_signal(error)
        return None


def last_parameter(loss: Tensor) -> Tensor | None:
    """Return a parameter that the forward pass used shortly before the loss. It stands for the loss's model."""
    waiting = [loss.grad_fn]
    for _ in range(_NODES_TO_FIND_A_PARAMETER):
        sources = [source for source, _ in edges_of(waiting.pop()) if source is not None]
        for source in reversed(sources):  # The first operand leads to the model most directly, so it is taken next.
            if type(source) is not AccumulateGrad:
                waiting.append(source)
            elif isinstance(source.variable, torch.nn.Parameter):
                return source.variable
        if not waiting:
            break
    return None


def model_of(loss: Tensor) -> int | None:
    """Return a number that tells the loss's model from others.

    It is an id, because `module.to()` may refuse a parameter that has a weak reference.
    """
    parameter = last_parameter(loss)
    return None if parameter is None else id(parameter)
