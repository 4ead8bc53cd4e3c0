"""The guards that turn the eager checks on: one for the checked groups, and one for the watched ones."""

from collections.abc import Mapping, Sequence

import torch

from .._guard import GuardStatus
from .._imports import when_imported
from .._settings import Settings
from .._torch.hooks import HookKey, Hooks
from .._torch.private.dispatcher import (
    CHUNKED_LOSS_MODULE,
    PASSES_LARGE_SCALARS,
    DispatchKey,
    Operator,
    find_operator,
    takes_scalar,
)
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.state import when_cuda_starts
from .eager import EagerHook, OperatorCheck
from .fused_losses import FusedLosses
from .policy import SYNC_CALLS_PER_SITE, operators_in, policies
from .rules import RULES, Rule
from .shared import RangeGuard, SharedState

# On a GPU, index_select calls this, and so does embedding. Watching it would put a hook on every call of theirs.
_USED_BY_INDEX_SELECT = "aten::gather.out"
_ONE_HOT = "aten::one_hot"
_USED_BY_ONE_HOT = "aten::scatter_.value"
# vmap replaces these with a gather. So they also get a hook just above that, at a key that is only active inside vmap.
_DECOMPOSED_BY_VMAP = ("aten::nll_loss_forward", "aten::nll_loss2d_forward")


class _EagerGuard(RangeGuard):
    dispatch_key = DispatchKey.BackendSelect

    def __init__(self, shared: SharedState, hooks: Hooks) -> None:
        super().__init__(shared, hooks)
        when_imported(CHUNKED_LOSS_MODULE, self._start_again)

    def hook(self, operators: Mapping[Operator, Sequence[Rule]], settings: Settings) -> None:
        checker = self.checker_for(settings)
        policy_of = policies(settings)
        checks = {}
        for op, rules in operators.items():
            own_checks = [OperatorCheck(op, rule, policy_of[rule.group], checker, self) for rule in rules]
            checks[HookKey(EagerHook, op, self.dispatch_key)] = own_checks
            if op.name() in _DECOMPOSED_BY_VMAP:
                checks[HookKey(EagerHook, op, DispatchKey.FuncTorchVmapMode)] = own_checks
            elif op.name() == _ONE_HOT:  # Outside inference_mode, it is decomposed at the Autograd keys.
                checks[HookKey(EagerHook, op, DispatchKey.AutogradCUDA)] = own_checks
        self.set_checks(checks)

    @hidden_from_dynamo
    def _start_again(self, _: object = None) -> None:
        """Hook what has become available. torch would raise an exception from here out of the program's own call."""
        with self.contain_internal_errors():
            operators_in.cache_clear()
            if self.settings:
                self.start(self.settings)

    def stop(self) -> None:
        self.set_checks({})


class ChecksGuard(_EagerGuard):
    def __init__(self, shared: SharedState, hooks: Hooks) -> None:
        super().__init__(shared, hooks)
        self._fused_losses = FusedLosses(self)

    def start(self, settings: Settings) -> None:
        self.shared.reporter.guard = self
        operators = dict(operators_in(settings.checked))
        if "losses" in settings.checked and not PASSES_LARGE_SCALARS:
            # A hook on this scatter would break `x.scatter_(0, index, 2**63)`, so one_hot gets one of its own.
            operators[find_operator(_ONE_HOT)] = [RULES[_ONE_HOT]]
            if "gather" not in settings.checked:
                del operators[find_operator(_USED_BY_ONE_HOT)]
        self.hook(operators, settings)
        if "losses" in settings.checked:
            self._fused_losses.start(self.checker_for(settings))
        else:
            self._fused_losses.stop()

    def stop(self) -> None:
        super().stop()
        self._fused_losses.stop()

    def status(self) -> GuardStatus:
        settings = self.settings or Settings()
        facts = [", ".join(settings.checked)]
        if settings.mode == "strict" or self.has_kernel(settings):
            facts.append(f"{settings.mode} mode")
        else:
            facts.append(f"strict mode, since {settings.mode} mode needs the fused kernel")
        tolerated = self.shared.reporter.budget.used if self.shared.reporter.budget else 0
        if settings.tolerate or tolerated:
            facts.append(f"tolerated {tolerated} of {settings.tolerate}")
        if self.hooks.unavailable:
            facts.append(f"another library intercepts {', '.join(sorted(self.hooks.unavailable))}")
        facts += [f"this version of {name} is unchecked" for name in sorted(self._fused_losses.unrecognised)]
        return GuardStatus("active", "; ".join(facts))


class WatchGuard(_EagerGuard):
    """It hooks nothing until CUDA starts, so that a CPU job and a DataLoader's worker pay nothing."""

    _is_waiting_for_cuda = False
    _cuda_has_started = False

    def start(self, settings: Settings) -> None:
        if not settings.checked:
            self.shared.reporter.guard = self
        if self._cuda_has_started:
            self.watch(settings)
        elif not self._is_waiting_for_cuda and torch.backends.cuda.is_built():
            self._is_waiting_for_cuda = True
            when_cuda_starts(self._on_cuda_start)

    def watch(self, settings: Settings) -> None:
        operators = operators_in(settings.watched)
        if "indexing" not in settings.watched:
            operators = {op: rules for op, rules in operators.items() if op.name() != _USED_BY_INDEX_SELECT}
        self.hook(operators, settings)

    def hook(self, operators: Mapping[Operator, Sequence[Rule]], settings: Settings) -> None:
        is_default_watch = settings.watches_indexing_in_training
        if is_default_watch and not PASSES_LARGE_SCALARS:  # A hook that nobody asked for must break no correct call.
            operators = {op: rules for op, rules in operators.items() if not takes_scalar(op)}
        super().hook(operators, settings)

    def _on_cuda_start(self) -> None:
        self._cuda_has_started = True
        self._start_again()

    def after_fork(self) -> None:
        if self._cuda_has_started:
            self._cuda_has_started = False
            self.stop()

    def status(self) -> GuardStatus:
        return self.status_of(", ".join((self.settings or Settings()).watched))

    def status_of(self, what: str) -> GuardStatus:
        if not self._cuda_has_started:
            return GuardStatus("waiting", "CUDA has not started")
        settings = self.settings or Settings()
        how = "recorded" if self.has_kernel(settings) else "unchecked, since recording needs the fused kernel"
        if policies(settings)[settings.watched[0]].syncs(call_number=1, asserts=True):
            how = f"strict at a line's first {SYNC_CALLS_PER_SITE} calls, then {how}"
        return GuardStatus("active", f"{what}; {how}")
