"""Looks at the gradients of a backward pass whose loss is finite."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._torch.private.graph import norms_of
from .._torch.unobserved import runs_unobserved
from .finiteness import FLOATS, Level, is_plain, level_of
from .gradient_trace import Culprit, GradientTrace
from .graph_nodes import Node, dtype_of, is_parameter, latest_first, leaves_of, op_name, walk
from .loss_history import Loss
from .saved_tensors import data_tensors

if TYPE_CHECKING:
    from .nan_guard import NanGuard

#: They are copied before a backward pass that is probably healthy.
_MOST_DATA_VALUES = 1 << 18


class BadGradients(NamedTuple):
    loss: Loss
    #: The graph's operations, latest first.
    nodes: list[Node]
    culprits: list[Culprit]
    #: Copies on the CPU of tensors that the graph took from outside.
    data: list[Tensor]
    #: GradScaler's scale, if it has collapsed.
    scale: float | None
    #: Whether a bad gradient was seen in this rank's own backward pass, before any was averaged with other ranks'.
    is_own: bool


class GradientCheck:
    """The check of one backward pass. Make it before the engine runs, and call `after_backward` afterwards."""

    @runs_unobserved
    def __init__(self, loss: Tensor, step: int, guard: "NanGuard", scale: float | None) -> None:
        self._step = step
        self._guard = guard
        self._scale = scale
        self._device = loss.device
        self._nodes = walk(loss.grad_fn)
        self._trace = GradientTrace(self._nodes, guard, hooks_all=scale is not None or guard.history.lacks_culprit)
        # Backward frees the tensors by which the batch is recognised. We must not hold those themselves, because CUDA
        # graph trees require each to die when it did in their recording.
        data = data_tensors(latest_first(self._nodes), _MOST_DATA_VALUES) if self._trace.hooks else []
        self._data = [tensor.clone() for tensor in data]

    @runs_unobserved
    def after_backward(self, backward_error: BaseException | None) -> None:
        """Report any bad gradient, unless a scaler is there to expect them."""
        for hook in self._trace.hooks:
            hook.remove()
        self._guard.history.lacks_culprit = False
        if backward_error is not None:
            return
        all_leaves = leaves_of(self._nodes)
        with syncs_allowed(self._device):
            # An input may need a gradient that nobody uses, as it does for the sake of a reentrant checkpoint.
            leaves = _with_bad_gradient(list(filter(is_parameter, all_leaves)) or all_leaves)
            if not leaves or (self._scale is None and self._may_use_float16()):
                return
            level = max(level_of(leaf.grad) or Level.FINITE for leaf in leaves if leaf.grad is not None)
            culprits = self._trace.culprits(leaves)
            is_own = bool(culprits) or self._trace.has_reached_the_start()
            self._guard.history.lacks_culprit = not culprits
            data = [tensor.cpu() for tensor in self._data]
            bad = BadGradients(Loss(self._step, level), latest_first(self._nodes), culprits, data, self._scale, is_own)
            self._guard.diagnosis.report_gradients(bad)

    def _may_use_float16(self) -> bool:
        """Return True if some gradient may be float16. Then a scaler that is not torch's may expect overflows."""
        casts = (node for node in self._nodes if op_name(node) == "to_copy")
        if any(dtype_of(cast) in (torch.float16, None) for cast in casts):
            return True
        return any(leaf.dtype == torch.float16 for leaf in leaves_of(self._nodes))


def _with_bad_gradient(leaves: Sequence[Tensor]) -> list[Tensor]:
    """Return the leaves whose gradient is not finite. FSDP's gradients cannot be read, and are left out.

    If all are finite, this takes one sync for each GPU and dtype.
    """
    groups = defaultdict(list)
    for leaf in leaves:
        gradient = leaf.grad
        if type(gradient) is Tensor and gradient.dtype in FLOATS and gradient.layout == torch.strided:
            groups[gradient.device, gradient.dtype].append(gradient)
    if all(math.isfinite(torch.stack(norms_of(gradients)).sum().item()) for gradients in groups.values()):
        return []
    # A norm may overflow where no single value does.
    return [leaf for leaf in leaves if leaf.grad is not None and is_plain(leaf.grad) and level_of(leaf.grad)]
