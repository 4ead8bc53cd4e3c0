"""The guards that turn the eager checks on: `checks`, and `watch`."""

from typing import Any

import torch

from .. import _torch_compat
from .._dispatch.hooks import Hooks, Spot
from .._guard import Guard, GuardStatus
from .._kernel.loader import Kernel
from .._settings import Settings
from .._torch_compat import DispatchKey
from . import ruled_operators as operators
from .async_findings import Inbox
from .checker import Checker
from .eager import Check, EagerHook
from .fused_losses import FusedLosses
from .policy import MODES, WAITS, Mode, Watched
from .ruled_operators import Operator
from .rules import Rule


class CheckingGuard(Guard):
    def __init__(self, hooks: Hooks, kernel: Kernel, inbox: Inbox) -> None:
        self.hooks, self.kernel, self.inbox = hooks, kernel, inbox

    def checker(self, settings: Settings) -> Checker:
        return Checker(self.kernel if settings.kernel == "fused" else None, self.inbox)

    def mode(self, settings: Settings) -> Mode:
        return MODES[settings.mode](settings, self.checker(settings))

    def claim(self, chosen: dict[Operator, list[Rule]], mode: Mode) -> None:
        wanted: dict[Spot, Any] = {
            (EagerHook, op, DispatchKey.BackendSelect): [Check(op, rule, mode, self) for rule in rules]
            for op, rules in chosen.items()
        }
        self.hooks.claim(self, wanted)

    def stop(self) -> None:
        self.hooks.claim(self, {})

    def has_kernel(self, settings: Settings) -> bool:
        return settings.kernel == "fused" and not self.kernel.failure


class ChecksGuard(CheckingGuard):
    def __init__(self, hooks: Hooks, kernel: Kernel, inbox: Inbox) -> None:
        super().__init__(hooks, kernel, inbox)
        self.fused = FusedLosses(self)

    def start(self, settings: Settings) -> None:
        self.inbox.guard = self
        self.claim(operators.checked(settings.checks), mode := self.mode(settings))
        self.fused.start(mode) if "losses" in settings.checks else self.fused.stop()

    def stop(self) -> None:
        super().stop()
        self.fused.stop()

    def after_fork(self) -> None:
        self.fused.after_fork()

    def status(self) -> GuardStatus:
        settings = self.settings or Settings()
        facts = [", ".join(settings.checks), f"{settings.mode} mode"]
        if settings.mode != "strict" and not self.has_kernel(settings):
            facts[-1] = f"strict mode, since {settings.mode} mode needs the fused kernel"
        if settings.tolerate or self.inbox.tolerated:
            facts.append(f"tolerated {self.inbox.tolerated} of {settings.tolerate}")
        if self.hooks.taken:
            facts.append(f"another library intercepts {', '.join(sorted(self.hooks.taken))}")
        facts += [f"this version of {name} is unchecked" for name in sorted(self.fused.unknown)]
        return GuardStatus("active", "; ".join(facts))


class WatchGuard(CheckingGuard):
    """It hooks nothing until CUDA starts, so that a CPU job and a DataLoader's worker pay nothing."""

    _asked = _cuda_started = False

    def start(self, settings: Settings) -> None:
        if not self._asked and torch.backends.cuda.is_built():
            self._asked = True
            _torch_compat.when_cuda_starts(self._on_cuda)
        elif self._cuda_started:
            self.claim(operators.watched(settings.watch, settings.checks), Watched(settings, self.checker(settings)))

    def _on_cuda(self) -> None:
        self._cuda_started = True
        try:
            if self.settings:
                self.start(self.settings)
        except Exception as error:  # torch would fail the user's first CUDA call with it
            self.fail(error)
            self.stop()

    def after_fork(self) -> None:
        if self._cuda_started:
            self._cuda_started = False
            self.stop()

    def status(self) -> GuardStatus:
        settings = self.settings or Settings()
        if not self._cuda_started:
            return GuardStatus("waiting", "CUDA has not started")
        then = "recorded" if self.has_kernel(settings) else "unchecked, since recording needs the fused kernel"
        waits = Watched(settings, self.checker(settings)).may_wait()
        first = f"strict at a line's first {WAITS} calls, then " if waits else ""
        return GuardStatus("active", f"{', '.join(settings.watched)}; {first}{then}")
