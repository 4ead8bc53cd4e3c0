"""The backward pass with which the context guard reaches autograd's thread for device 0."""

from typing import Any

import torch

from . import driver


def _empty_tensor(device: str, requires_grad: bool = False) -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32, device=device, requires_grad=requires_grad)


class _BindContext(torch.autograd.Function):
    """Its output is on cuda:0, so autograd runs its backward on that device's thread."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return _empty_tensor("cuda:0")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        if not driver.pointer("cuCtxGetCurrent"):
            driver.call("cuCtxSetCurrent", driver.primary_context(0))


def run_backward(engine: Any, errors: list[Exception]) -> None:
    """Run the pass on torch's own engine. It runs on a thread of its own, so an error goes to the list."""
    try:
        root = _BindContext.apply(_empty_tensor("cpu", requires_grad=True))
        engine.run_backward(
            (root,), (_empty_tensor("cuda:0"),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    except Exception as error:
        errors.append(error)
