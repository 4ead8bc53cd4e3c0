"""Checks the targets of other libraries' fused losses, which bypass the dispatcher and go out of bounds in silence.

No assert follows such a target, so the check waits in every mode. Each of these losses waits for the GPU anyway.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import OutOfRangeError
from .._guard import Guard, warn_once
from .._imports import when_imported
from .._kernel.launcher import Capturing
from .._report import format as message
from .._report import kinds as roles
from .._torch_compat import (
    DisableTorchFunction,
    hidden_from_dynamo,
    in_backward,
    skipped_by_dynamo,
    without_dispatch_modes,
)
from .eager import is_inherited
from .locator import Caller
from .policy import Mode
from .range_check import Bound


class Loss(NamedTuple):
    name: str
    #: Where the library looks the function up at each call, so that a name imported earlier is covered too.
    modules: tuple[str, ...]
    path: str
    # The names of the function's parameters:
    targets: str
    weight: str  # it has a row for each class
    shift: str | None = None  # how many targets at the start of each row go unused
    sharded: str | None = None  # if this is given, the weight holds only some of the classes


LOSSES = (
    Loss(
        "liger_fused_linear_cross_entropy",
        # The second has the class of whichever backend is in use.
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
)


class FusedLosses:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._mode: Mode | None = None
        self._imported: list[tuple[Loss, ModuleType]] | None = None  # None until the import hooks are in place
        self._patches: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the original, and what replaced it
        self._lock = threading.RLock()
        #: The losses of a version that is not laid out as expected.
        self.unknown: set[str] = set()

    def start(self, mode: Mode) -> None:
        with self._lock:
            self._mode, is_first = mode, self._imported is None
            self._imported = self._imported or []
            for loss, module in self._imported:
                self._patch(loss, module)
        for loss in LOSSES if is_first else ():
            for name in loss.modules:
                when_imported(name, functools.partial(self._on_import, loss))

    def stop(self) -> None:
        with self._lock:
            self._mode = None
            for (owner, name), (original, ours) in list(self._patches.items()):
                if vars(owner).get(name) is ours:  # or else another library has wrapped ours, which stays, idle
                    setattr(owner, name, original)
                    del self._patches[owner, name]

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def _on_import(self, loss: Loss, module: ModuleType) -> None:
        with self._lock, self._guard.harmless():
            self._imported = [*(self._imported or ()), (loss, module)]
            if self._mode:
                self._patch(loss, module)

    def _patch(self, loss: Loss, module: ModuleType) -> None:
        *owners, name = loss.path.split(".")
        try:
            owner: Any = functools.reduce(getattr, owners, module)
            original, function = vars(owner)[name], getattr(owner, name)
            if function is None or (owner, name) in self._patches:  # the library leaves it out on some systems
                return
            signature = inspect.signature(function)
            is_known = {loss.targets, loss.weight, "ignore_index"} <= signature.parameters.keys()
        except (AttributeError, KeyError, TypeError, ValueError):
            is_known = False
        if not is_known:
            self.unknown.add(loss.name)
            warn_once(f"gpuguard cannot check this version of {loss.name}. Call check_targets() before it.")
            return
        checked = self._checked(loss, function, signature)
        ours = staticmethod(checked) if isinstance(original, staticmethod) else checked
        self._patches[owner, name] = original, ours
        setattr(owner, name, ours)

    def _checked(self, loss: Loss, function: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
        origin = Caller(loss.name, "losses", asserts=False)

        @hidden_from_dynamo
        def verdict(args: Any, kwargs: Any) -> OutOfRangeError | None:
            if (mode := self._mode) is None or in_backward():  # backward only repeats what forward has checked
                return None
            try:
                given = signature.bind(*args, **kwargs)
            except TypeError:  # the function is about to say so
                return None
            given.apply_defaults()
            try:
                with DisableTorchFunction(), without_dispatch_modes(), contextlib.suppress(Capturing):
                    return _check(loss, origin, mode, given.arguments)
            except Exception as fault:
                if not is_inherited(fault):
                    self._guard.fault(fault)
            return None

        # torch.compile breaks its graph at these losses, and then runs this frame as it is.
        @functools.wraps(function)
        @skipped_by_dynamo
        def checked_loss(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not torch.compiler.is_compiling() and (error := verdict(args, kwargs)):
                try:
                    raise error
                finally:
                    del error  # it and its traceback would keep each other's tensors
            return function(*args, **kwargs)

        return checked_loss


def _check(loss: Loss, origin: Caller, mode: Mode, given: dict[Any, Any]) -> OutOfRangeError | None:
    targets, weight, ignored = given[loss.targets], given[loss.weight], given["ignore_index"]
    is_plain = type(targets) is Tensor and targets.dim() and not targets.is_meta and not targets.is_floating_point()
    if not is_plain or not isinstance(weight, Tensor) or weight.dim() != 2 or type(ignored) is not int:
        return None
    if given.get(loss.sharded) is not None:
        return None
    shift = int(given.get(loss.shift, 0))
    bounds = [Bound(roles.TARGET, targets[..., shift:] if shift else targets, 0, weight.shape[0] - 1, ignored)]
    site, device = origin.locate(mode.inbox, sys._getframe()), targets.get_device() if targets.is_cuda else -1
    if not (found := mode.checker.wait(origin, site, bounds, [targets], device)):
        return None
    *row, column = found.position
    found = found._replace(position=(*row, column + shift))
    return mode.error(found, message.CUDA_SURVIVED if device >= 0 else message.NOT_RUN, why=message.NO_IGNORE_INDEX)
