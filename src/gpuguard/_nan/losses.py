"""Picks and reads a backward pass's losses and GradScaler's scale, and remembers how the last steps went."""

import functools
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._patch import Patches
from .._signals import pass_on_signal
from .._torch import clock
from .._torch.private.autograd import SCALER_METHODS, AccumulateGrad, edges_of, scale_tensor_of
from .._torch.private.dynamo import is_dynamo_tracing
from .._torch.private.state import functorch, local_shard
from .finiteness import FLOATS, Level, is_plain

_NODES_TO_FIND_A_PARAMETER = 200
#: A model with huge gradients may need a scale somewhat below 1. At this one, float16 loses all ordinary gradients.
_HOPELESS_SCALE = 2.0**-14
_LOSSES_REMEMBERED = 64
_MOST_FINDINGS_FOR_A_MODEL = 3
#: A program may build a new model at every step.
_MOST_FINDINGS = 30


def is_loss(tensor: object) -> TypeGuard[Tensor]:
    """Return True for a scalar with a graph, if its value can be read.

    A larger tensor is no loss. It is the activation of a pipeline stage, or part of a Jacobian, and may hold -inf.
    """
    if type(tensor) is Tensor and (tensor.is_cpu or tensor.is_cuda):  # Every step comes here, so it asks the least.
        values = tensor
        is_readable = not functorch.is_functorch_wrapped_tensor(tensor)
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


def _multiplies_by_constant(node: Any) -> bool:
    return node is not None and node.name() == "MulBackward0" and node.next_functions[1][0] is None


class Scalers:
    """The program's GradScalers, whose overflows are part of a correct program.

    A graph cannot tell their scale from any other factor, such as 1 / tokens.
    """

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


class Loss(NamedTuple):
    """A step's loss, or another value that has been found bad."""

    step: int
    level: Level = Level.FINITE
    #: See `model_of`.
    model: int | None = None
    #: Whether a GradScaler may have scaled it, which can make it infinite in a correct program.
    may_be_scaled: bool = False


class LossHistory:
    """It makes one finding of a run of bad losses."""

    def __init__(self) -> None:
        #: The finite losses since the last finding, oldest first.
        self.finite_losses: deque[float] = deque(maxlen=_LOSSES_REMEMBERED)
        #: The latest step whose loss is not known to be bad.
        self.last_good_step = 0
        #: For each model that has not had a finite loss since its last finding, the step of that finding.
        self.runs: dict[int | None, int] = {}
        #: How many findings have been printed for each model.
        self.printed: Counter[int | None] = Counter()
        self.has_reported_scale = False
        #: Whether the last gradients were bad with no operation to blame, so that the next pass traces them all.
        self.lacks_culprit = False
        #: The steps between the last two updates by any optimizer.
        self._accumulated = range(clock.backward_passes + 1, clock.backward_passes + 1)

    def note_update(self) -> None:
        if not is_dynamo_tracing() and clock.backward_passes >= self._accumulated.stop:
            self._accumulated = range(self._accumulated.stop, clock.backward_passes + 1)

    def last_steps(self) -> range:
        """Return the last step, or all that the last update had accumulated. It is empty unless the loss was finite."""
        last = self.last_good_step
        if last <= max(self.runs.values(), default=0):
            return range(0)
        return self._accumulated if last in self._accumulated else range(last, last + 1)

    def may_print(self, model: int | None) -> bool:
        return self.printed.total() < _MOST_FINDINGS and self.printed[model] < _MOST_FINDINGS_FOR_A_MODEL

    def wants(self, model: int | None) -> bool:
        """Return whether a bad loss of this model would be printed."""
        return model not in self.runs and self.may_print(model)

    def begin_run(self, bad: Loss) -> None:
        self.runs.setdefault(bad.model, bad.step)
        self.finite_losses.clear()
