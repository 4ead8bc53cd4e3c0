"""Recognises a loss that a GradScaler has scaled, whose overflows are part of a correct program."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._patch import Patches
from .._torch.private.autograd import SCALER_METHODS, scale_tensor_of
from .._torch.private.dynamo import is_dynamo_tracing
from .loss_reading import read_number

#: A model with huge gradients may need a scale somewhat below 1. At this one, float16 loses all ordinary gradients.
_HOPELESS_SCALE = 2.0**-14


def _multiplies_by_constant(node: Any) -> bool:
    return node is not None and node.name() == "MulBackward0" and node.next_functions[1][0] is None


class Scalers:
    """The program's GradScalers. A graph cannot tell their scale from any other factor, such as 1 / tokens."""

    def __init__(self) -> None:
        self._scalers: list[weakref.ref[Any]] = []

    def watch(self, patches: Patches) -> None:
        for name in SCALER_METHODS:
            if hasattr(torch.amp.GradScaler, name):
                patches.replace(torch.amp.GradScaler, name, self._noting)

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        # Dynamo can trace a plain function without a graph break, and cannot trace wrapt's wrapper.
        @functools.wraps(method)
        def note_and_call(scaler: object, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_tracing() and not any(known() is scaler for known in self._scalers):
                self._scalers = [*(known for known in self._scalers if known() is not None), weakref.ref(scaler)]
            return method(scaler, *args, **kwargs)

        return note_and_call

    def scaling_node(self, loss: Tensor) -> Any:
        """Return the loss's last operation, or the one before a division, if that may be a scaler's multiplication.

        This is enough to excuse an overflow. A scaler that is given a list multiplies by a copy of its scale.
        """
        if not any(known() is not None for known in self._scalers):
            return None
        node: Any = loss.grad_fn
        if node.name().startswith("DivBackward"):  # by the number of steps to accumulate
            node = node.next_functions[0][0]
        return node if _multiplies_by_constant(node) else None

    def may_have_scaled(self, loss: Tensor) -> bool:
        return self.scaling_node(loss) is not None

    def scale_in(self, node: Any) -> Tensor | None:
        """Return a scaler's own scale, if the operation multiplied by that very tensor."""
        if not _multiplies_by_constant(node):
            return None
        from .saved_tensors import read_saved

        factor = read_saved(node).tensors.get("other")
        return factor if any(scale_tensor_of(known()) is factor for known in self._scalers) else None

    def collapsed_scale(self, loss: Tensor) -> float | None:
        """Read the scale, and return it if it has fallen so far that its overflows are no longer ordinary.

        A NaN gradient only makes a scaler skip the step and halve its scale, for ever and in silence.
        """
        scale = self.scale_in(self.scaling_node(loss))
        value = None if scale is None else read_number(scale)
        return value if value is not None and value <= _HOPELESS_SCALE else None
