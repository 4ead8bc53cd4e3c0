"""Checks the targets of other libraries' fused losses, which bypass the dispatcher and go out of bounds in silence.

No assert follows a bad target there, so the check syncs in every mode. Each of these losses syncs anyway.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._cuda.devices import is_capturing
from .._errors import OutOfRangeError
from .._findings import kinds, outcomes
from .._guard import Guard, warn_once
from .._imports import when_imported
from .._patch import Patches
from .._signals import pass_on_signal
from .._torch.frames import outward
from .._torch.private.dynamo import hidden_from_dynamo, skipped_by_dynamo
from .._torch.private.state import DisableTorchFunction, in_backward, without_dispatch_modes
from .call import RangeCheck

if TYPE_CHECKING:
    from .checker import Checker

# Reading a value on any other device, such as XLA's, would make it run the graph that it is still building.
_READABLE_DEVICES = ("cpu", "cuda", "mps", "xpu")


def _labels_of_trl_model(frame: FrameType) -> tuple[Tensor, int] | None:
    """Return the labels of TRL's fused head, and how many it has cut from the start of each row.

    By the time that they reach the loss, they have lost their rows, and off CUDA a bad -1 has been clamped to token 0.
    """
    # Between the head and this frame lie only our wrapper and `Function.apply`.
    for caller in itertools.islice(outward(frame), 5):
        if caller.f_code.co_name == "_fused_forward" and caller.f_globals.get("__name__") == "trl.trainer.utils":
            variables = caller.f_locals
            if "labels" in variables:
                return variables["labels"], 1 if variables.get("shift_labels") is None else 0
    return None


class Loss(NamedTuple):
    name: str
    #: The modules in which the library looks the function up at each call. Patching it there also covers programs that
    #: imported the library's public names earlier.
    modules: tuple[str, ...]
    #: The function's dotted path within those modules.
    path: str
    #: The parameter that holds the targets.
    targets: str
    #: The parameter that has a row for each class.
    weight: str
    #: The parameter that, unless it is None, says how many of those rows are classes. The others are padding.
    num_classes: str | None = None
    #: The parameter that says how many targets at the start of each row go unused.
    shift: str | None = None
    #: The parameter that, unless it is None, says that this rank holds only some of the classes.
    sharded: str | None = None
    #: The target that marks an unused position, if the function has no parameter `ignore_index`.
    ignored: int | None = None
    #: Finds the targets in the library's calling frame, where they are closer to what the user passed.
    find_original: Callable[[FrameType], tuple[Tensor, int] | None] | None = None


LOSSES = (
    Loss(
        "liger_fused_linear_cross_entropy",
        # The second module holds the class of whichever backend is in use.
        ("liger_kernel.ops.fused_linear_cross_entropy", "liger_kernel.transformers.fused_linear_cross_entropy"),
        "LigerFusedLinearCrossEntropyFunction.forward",
        targets="target",
        weight="weight",
    ),
    Loss(
        "cut_cross_entropy",
        ("cut_cross_entropy.linear_cross_entropy",),
        "cce_linear_cross_entropy",
        targets="targets",
        weight="c",
        shift="shift",
        sharded="vocab_parallel_options",
    ),
    # The SFT, DPO, GRPO, KTO and RLOO trainers all score their tokens with this.
    Loss(
        "trl_chunked_logprob",
        ("trl.kernels.chunked_logprob",),
        "ChunkedLogProbFunction.forward",
        targets="targets",
        weight="weight",
        num_classes="vocab_size",
        ignored=-100,
        find_original=_labels_of_trl_model,
    ),
)


def _check(loss: Loss, checker: "Checker", arguments: Mapping[Any, Any]) -> OutOfRangeError | None:
    original = loss.find_original(sys._getframe(1)) if loss.find_original else None
    targets, columns_cut = original or (arguments[loss.targets], 0)
    weight = arguments[loss.weight]
    ignored = arguments.get("ignore_index", loss.ignored)
    if type(targets) is not Tensor or not targets.dim() or targets.is_floating_point():
        return None
    if targets.device.type not in _READABLE_DEVICES or (targets.is_cuda and is_capturing(targets.get_device())):
        return None
    if not isinstance(weight, Tensor) or weight.dim() != 2 or type(ignored) is not int:
        return None
    if arguments.get(loss.sharded) is not None:
        return None

    shift = int(arguments.get(loss.shift, 0))
    given_classes = arguments.get(loss.num_classes)
    num_classes = weight.shape[0] if given_classes is None else min(int(given_classes), weight.shape[0])
    check = RangeCheck(kinds.TARGET, targets[..., shift:] if shift else targets, 0, num_classes - 1, ignored)
    finding = checker.find_in_targets(loss.name, check, targets)
    if finding is None:
        return None
    *row, column = finding.position
    finding = finding._replace(position=(*row, column + shift + columns_cut))
    return checker.shared.reporter.error(finding, outcomes.NOT_RUN_ON_GPU if targets.is_cuda else outcomes.NOT_RUN)


class FusedLosses:
    """Patches each of `LOSSES` once its library has been imported."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        #: It is None while losses are not checked.
        self._checker: Callable[[], Checker] | None = None
        self._imported: list[tuple[Loss, ModuleType]] = []
        self._patches = Patches()
        #: The names of the losses whose installed version is not laid out as `LOSSES` says.
        self.unrecognised: set[str] = set()
        for loss in LOSSES:
            for module_name in loss.modules:
                when_imported(module_name, functools.partial(self._on_import, loss))

    def start(self, checker: Callable[[], "Checker"]) -> None:
        self._checker = checker
        for loss, module in self._imported:
            self._patch(loss, module)

    def stop(self) -> None:
        """A wrapper that another thread's import adds meanwhile only passes its calls on."""
        self._checker = None
        self._patches.restore()

    def _on_import(self, loss: Loss, module: ModuleType) -> None:
        self._imported.append((loss, module))
        if self._checker:
            with self._guard.contain_internal_errors():
                self._patch(loss, module)

    def _patch(self, loss: Loss, module: ModuleType) -> None:
        *owner_path, name = loss.path.split(".")
        try:
            owner: object = functools.reduce(getattr, owner_path, module)
            function = getattr(owner, name)
            if function is None:  # The library leaves the loss out on some systems.
                return
            needed = {loss.targets, loss.weight} | ({"ignore_index"} if loss.ignored is None else set())
            is_recognised = needed <= inspect.signature(function).parameters.keys()
        except (AttributeError, TypeError, ValueError):
            is_recognised = False
        if is_recognised:
            # Dynamo reads the function's defaults as it traces, and fails on one of wrapt's wrappers.
            self._patches.replace(owner, name, functools.partial(self._with_check, loss))
        else:
            self.unrecognised.add(loss.name)
            warn_once(f"gpuguard cannot check this version of {loss.name}. Call check_targets() before it.")

    def _with_check(self, loss: Loss, function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @hidden_from_dynamo
        def find_error(args: Any, kwargs: Any) -> OutOfRangeError | None:
            checker = self._checker
            if checker is None or in_backward():  # Backward only repeats what forward has checked.
                return None
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:  # The function is about to raise this itself.
                pass_on_signal(error)
                return None
            bound.apply_defaults()
            with self._guard.contain_internal_errors(), DisableTorchFunction(), without_dispatch_modes():
                return _check(loss, checker(), bound.arguments)
            return None

        # torch.compile breaks its graph at these losses, and then runs this frame as it is.
        @functools.wraps(function)
        @skipped_by_dynamo
        def checked_loss(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            error = None if torch.compiler.is_compiling() else find_error(args, kwargs)
            if error:
                try:
                    raise error
                finally:
                    del error  # The error and its traceback would form a cycle that keeps tensors alive.
            return function(*args, **kwargs)

        return checked_loss
