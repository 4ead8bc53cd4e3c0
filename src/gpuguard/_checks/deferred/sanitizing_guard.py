"""The guard for deferred mode and `tolerate`. Its name in `status()` is "mending"."""

from collections.abc import Callable

import torch

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..._guard import GuardStatus
from ..._settings import Settings
from ..._torch.engine import SharedEngine
from ..._torch.hooks import HookKey, Hooks
from ..._torch.private.dispatcher import CAN_HOLD_KERNELS, DispatchKey, find_operator
from ..policy import Action, policies
from ..reporter import Evidence
from ..rules import RULES
from ..shared import RangeGuard, SharedState
from .backward_sync import ENDING_TIMEOUT_SECONDS, BackwardSync
from .budget import Charges, ToleranceBudget
from .pending import PendingChecks
from .sanitizing_hook import SanitizingCheck, SanitizingHook

# These and their backward are safe on a copy in which bad values are replaced. Their `out=` overloads have no backward.
_OPERATORS = ("nll_loss_forward", "nll_loss2d_forward", "embedding", "_embedding_bag", "_embedding_bag_forward_only")
_RULES = {f"aten::{name}": RULES[f"aten::{name}"] for name in _OPERATORS}
# cross_entropy_loss only calls other operators, but its label smoothing must see the copy as well as nll_loss.
_RULES["aten::cross_entropy_loss"] = RULES["aten::nll_loss_forward"]


class SanitizingGuard(RangeGuard):
    def __init__(self, shared: SharedState, hooks: Hooks, engine: SharedEngine, charges: Callable[[], Charges]) -> None:
        """`charges` returns those of the innermost scope, or else of the latest `install()`."""
        super().__init__(shared, hooks)
        self._charges = charges
        self.pending = shared.async_findings.deferred = PendingChecks(shared.reporter)
        self.budget = shared.reporter.budget = ToleranceBudget(shared.reporter)
        self._backward_sync = BackwardSync(self.pending, self.budget, engine, self)
        self._checks: dict[HookKey, list[SanitizingCheck]] = {}

    def start(self, settings: Settings) -> None:
        self.budget.limit = settings.tolerate
        self.budget.charged = self._charges()
        if not CAN_HOLD_KERNELS:
            self.mark_failed(
                f"it needs torch 2.9 or later, and this is {torch.__version__}",
                "Targets and ids are checked as in strict mode, and none is tolerated.",
            )
            return
        # In strict mode it never has anything to wait for, but it keeps the clock running for `tolerate`.
        self._backward_sync.install()

        checker = self.checker_for(settings)()
        policy_of = policies(settings)
        self._checks = {}
        for name, rule in _RULES.items():
            op = find_operator(name)
            policy = policy_of.get(rule.group)
            if policy is None:
                continue
            # A sync costs nothing on the CPU, so nothing is deferred there.
            defers_by_key = {DispatchKey.AutogradCUDA: policy.action is Action.DEFER, DispatchKey.AutogradCPU: False}
            for dispatch_key, defers in defers_by_key.items():
                if defers or (settings.tolerate and rule.group == "losses" and not policy.is_watched):
                    check = SanitizingCheck(op, rule, defers, checker, self)
                    self._checks[HookKey(SanitizingHook, op, dispatch_key)] = [check]
        self.set_checks(self._checks)

    def stop(self) -> None:
        self.budget.limit = 0
        self.budget.charged = set()
        self._backward_sync.remove()
        for (check,) in self._checks.values():
            check.is_retired = True
        # The hooks stay if a later backward may recompute a call that had a copy with other values.
        if not self.pending.has_changed_arguments and not self.pending.queues:
            self.set_checks({})

    def flush_pending(self, *, is_failing: bool) -> None:
        """Raise what the pending checks of all threads have found. A job that is failing waits only briefly."""
        __tracebackhide__ = True
        self._backward_sync.flush_pending(everyone=True, timeout=ENDING_TIMEOUT_SECONDS if is_failing else None)

    def latest_tolerated(self) -> OutOfRangeFinding | None:
        """A deferred finding that still waits for its backward counts too, since its operator has run on the copy."""
        for result, call in reversed(self.pending.peek_failed()):
            if self.budget.limit and result.tag == kinds.TARGET.number:
                return self.shared.reporter.diagnose(call.finding(result), Evidence())
        return self.budget.latest_tolerated

    def after_fork(self) -> None:
        self.pending.after_fork()
        self.budget.latest_tolerated = None

    def status(self) -> GuardStatus:
        groups = sorted({check.rule.group for (check,) in self._checks.values()})
        return GuardStatus("active", f"{' and '.join(groups) or 'no operators'} can run on a sanitized copy")
