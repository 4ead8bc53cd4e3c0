"""The guard that watches `x[index]` and the index operators by default, in a program that trains on CUDA.

A hook takes the GIL, which hangs an extension that holds the GIL while its own threads index. So this one sits at the
AutogradCUDA key, which CPU tensors and inference_mode never reach. And it waits for an optimizer or a backward pass,
so that an inference engine gets no hook at all.

It has a file of its own because it needs autograd's engine, without which the other checks still work.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .._guard import GuardStatus
from .._patch import Patches
from .._settings import Settings
from .._torch.engine import Backward, SharedEngine
from .._torch.hooks import Hooks
from .._torch.private.dispatcher import DispatchKey
from .._torch.private.dynamo import hidden_from_dynamo
from .eager_guards import WatchGuard
from .policy import operators_in
from .shared import SharedState

_GROUPS = ("indexing",)


class TrainingWatchGuard(WatchGuard):
    dispatch_key = DispatchKey.AutogradCUDA

    def __init__(self, shared: SharedState, hooks: Hooks, engine: SharedEngine) -> None:
        super().__init__(shared, hooks)
        self.has_seen_training = False
        self._engine = engine
        self._patches = Patches()

    def start(self, settings: Settings) -> None:
        if self.has_seen_training:
            super().start(settings)
        elif torch.backends.cuda.is_built():
            # Every optimizer's constructor calls this. Waiting for a backward alone would miss the first forward.
            self._patches.wrap(torch.optim.Optimizer, "add_param_group", self._add_param_group)
            self._engine.add(self)

    def watch(self, settings: Settings) -> None:
        self.hook(operators_in(_GROUPS), dataclasses.replace(settings, watch=_GROUPS))

    def stop(self) -> None:
        self._stop_waiting()
        super().stop()

    def status(self) -> GuardStatus:
        if not self.has_seen_training and torch.backends.cuda.is_built():
            return GuardStatus("waiting", "the program has built no optimizer and run no backward")
        return self.status_of("x[index] and the index operators, outside inference_mode")

    def _stop_waiting(self) -> None:
        self._patches.restore()
        self._engine.remove(self)

    def _notice_training(self) -> None:
        with self.contain_internal_errors():
            if self.settings and not self.has_seen_training:
                self.has_seen_training = True
                self._stop_waiting()
                self.start(self.settings)

    @hidden_from_dynamo
    def _add_param_group(self, add_param_group: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        self._notice_training()
        return add_param_group(*args, **kwargs)

    # The engine calls these two.

    def is_interested(self) -> bool:
        """Being asked shows that a backward pass begins. Declining keeps our frames out of it."""
        self._notice_training()
        return False

    def before_backward(self, backward: Backward) -> None:
        return None
