"""The guard for deferred mode and `tolerate`. Its name in `status()` is "mending".

It raises the findings of deferred checks after backward, or else at an optimizer's step, a scope's end or the exit.
"""

from collections.abc import Callable, Hashable, Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ..._cuda import devices
from ..._explain.markers import ALSO_FOUND
from ..._findings import kinds, outcomes
from ..._findings.journal import journal
from ..._findings.out_of_range import OutOfRangeFinding
from ..._guard import GuardStatus, hide_own_frames
from ..._settings import Settings
from ..._signals import pass_on_signal
from ..._torch.engine import AfterBackward, Backward, SharedEngine
from ..._torch.hooks import HookKey, Hooks
from ..._torch.private.dispatcher import CAN_HOLD_KERNELS, DispatchKey, find_operator
from ..._torch.private.dynamo import hidden_from_dynamo
from ..._torch.private.state import DisableTorchFunction, in_backward
from ..policy import Action, policies
from ..reporter import Evidence, finding_from_result
from ..rules import RULES
from ..shared import RangeGuard, SharedState
from .budget import Charges, ToleranceBudget
from .pending import FailedCall, PendingChecks, StreamQueue
from .sanitizing_hook import SanitizingCheck, SanitizingHook

# These and their backward are safe on a copy in which bad values are replaced. Their `out=` overloads have no backward.
_OPERATORS = ("nll_loss_forward", "nll_loss2d_forward", "embedding", "_embedding_bag", "_embedding_bag_forward_only")
_RULES = {f"aten::{name}": RULES[f"aten::{name}"] for name in _OPERATORS}
# cross_entropy_loss only calls other operators, but its label smoothing must see the copy as well as nll_loss.
_RULES["aten::cross_entropy_loss"] = RULES["aten::nll_loss_forward"]
#: How long a job that is ending anyway waits for the GPU. Its stream may be waiting for a rank that has died.
_ENDING_TIMEOUT_SECONDS = 2
_MAX_NOTES = 3


class SanitizingGuard(RangeGuard):
    def __init__(self, shared: SharedState, hooks: Hooks, engine: SharedEngine, charges: Callable[[], Charges]) -> None:
        """`charges` returns those of the innermost scope, or else of the latest `install()`."""
        super().__init__(shared, hooks)
        self._charges = charges
        self.pending = shared.async_findings.deferred = PendingChecks(shared.reporter)
        self.budget = shared.reporter.budget = ToleranceBudget(shared.reporter)
        self._engine = engine
        self._is_wanted = False
        self._optimizer_hook: RemovableHandle | None = None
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
        self._listen()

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
        self._stop_listening()
        for (check,) in self._checks.values():
            check.is_retired = True
        # The hooks stay if a later backward may recompute a call that had a copy with other values.
        if not self.pending.has_changed_arguments and not self.pending.queues:
            self.set_checks({})

    def flush_pending(self, *, is_failing: bool) -> None:
        """Raise what the pending checks of all threads have found. A job that is failing waits only briefly."""
        __tracebackhide__ = True
        self._flush(everyone=True, timeout=_ENDING_TIMEOUT_SECONDS if is_failing else None)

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

    def _listen(self) -> None:
        self._is_wanted = True
        self._engine.add(self, outermost=True)
        journal.at_exit(self._report_at_exit, os_exit_too=True)
        self._optimizer_hook = self._optimizer_hook or register_optimizer_step_pre_hook(self._before_optimizer_step)

    def _stop_listening(self) -> None:
        """Undo `_listen`. If a check is still pending, a later backward does so after it has been collected."""
        self._is_wanted = False
        if self._optimizer_hook and not self.pending.queues:
            self._engine.remove(self)
            journal.cancel_at_exit(self._report_at_exit)
            self._optimizer_hook.remove()
            self._optimizer_hook = None

    def _can_flush(self) -> bool:
        # Only the outermost backward raises. While torch compiles, it would swallow the error or reword it.
        if not self.pending.queues or in_backward() or torch.compiler.is_compiling():
            return False
        try:
            return not torch.cuda.is_current_stream_capturing()
        except RuntimeError as error:  # The context is lost, which the flush is going to report.
            pass_on_signal(error)
            return True

    # The engine calls these two.

    def is_interested(self) -> bool:
        if not self._is_wanted:
            self._stop_listening()
        return self._can_flush()

    def before_backward(self, backward: Backward) -> AfterBackward:
        """Record events before backward is queued, and sync after. So the GPU has work for as long as we wait."""
        queues = self._record_events(everyone=False)

        def after_backward(error: BaseException | None) -> None:
            if error is None:
                self._raise_first(self._wait(queues), outcomes.AFTER_BACKWARD)
            elif isinstance(error, FloatingPointError):
                # The loss is NaN. If ignoring bad targets has made it so, those are the real finding.
                self._raise_first(self._wait(queues), outcomes.WITHOUT_BACKWARD)
            else:
                self.pending.put_back(queues)

        return after_backward

    # These serve the calls that no backward has followed.

    @hidden_from_dynamo
    def _flush(self, *, everyone: bool, timeout: float | None = None) -> None:
        """Sync with the pending checks, and raise what they have found."""
        __tracebackhide__ = True
        if self._can_flush():
            self._raise_first(self._wait(self._record_events(everyone=everyone), timeout), outcomes.WITHOUT_BACKWARD)

    def _before_optimizer_step(self, *_: object) -> None:
        __tracebackhide__ = True
        if torch.compiler.is_compiling():  # This comes first, so that Dynamo traces no further.
            return
        try:
            self._flush(everyone=False)
        except RuntimeError as error:
            hide_own_frames(error)
            raise

    def _report_at_exit(self) -> None:
        with self.contain_internal_errors():  # If the context is lost, `_wait` reports the findings and raises.
            queues = self._record_events(everyone=True) if self._can_flush() else []
            failed = self._wait(queues, _ENDING_TIMEOUT_SECONDS)
            unreported = [(result, call) for result, call in failed if not journal.has(call.journal_key(result))]
            for finding, key in self._not_tolerated(unreported):
                self.shared.reporter.report(finding, outcomes.WITHOUT_BACKWARD, key)
            self.pending.report_overdue(Evidence(), is_exiting=True)

    # These are the steps of every flush.

    def _record_events(self, *, everyone: bool) -> list[StreamQueue]:
        queues = self.pending.take(everyone=everyone)
        for queue in queues:
            with self.contain_internal_errors():
                queue.record_event()
        return queues

    def _wait(self, queues: list[StreamQueue], timeout: float | None = None) -> list[FailedCall]:
        """Sync with the queues' events, and return the calls that had a bad value, in the order of their launches."""
        __tracebackhide__ = True
        finished = 0
        try:
            for queue in queues:
                with self.contain_internal_errors():
                    queue.wait(timeout)
                    finished += 1
        finally:
            if finished < len(queues):  # A wait has failed, or has been interrupted, as by Ctrl-C.
                self.pending.put_back(queues)
        if finished < len(queues):
            queues = self._wait_through_torch()
        failed = [failed_call for queue in queues for failed_call in queue.peek_failed()]
        return sorted(failed, key=lambda failed_call: failed_call[0].launch)

    def _wait_through_torch(self) -> list[StreamQueue]:
        """Sync whole devices after a wait has failed. If the context is lost, torch raises that in its own words."""
        __tracebackhide__ = True
        try:
            devices.synchronize_used()
        except RuntimeError as error:
            pass_on_signal(error)
            self.shared.async_findings.adopt_deferred()  # They become notes on this error.
            raise
        # The context is alive, so the fault was ours, and that sync has made up for it.
        queues = self.pending.take(everyone=True)
        for queue in queues:
            with self.contain_internal_errors():
                queue.collect_all()
        return queues

    def _raise_first(self, failed: list[FailedCall], outcome: str) -> None:
        """Raise the first finding that is not tolerated, if there is one, with the others as its notes."""
        __tracebackhide__ = True
        findings = [finding for finding, _ in self._not_tolerated(failed)]
        errors = []
        flush = object()
        for finding in findings:
            # One sample may fail many calls, as in a model with several heads. It is one finding, as in strict mode.
            cause = (finding.sample and finding.sample.identity) or (finding.call.line, finding.value, finding.position)
            errors.append(self.shared.reporter.error(finding, outcome, key=(flush, cause)))
        for finding in findings[1 : 1 + _MAX_NOTES]:
            errors[0].add_note(ALSO_FOUND + self.shared.reporter.message(finding, None))
        if errors:
            raise errors.pop(0)  # If the list kept it, it would form a cycle with its traceback.

    def _not_tolerated(self, failed: list[FailedCall]) -> Iterator[tuple[OutOfRangeFinding, Hashable]]:
        """Tolerate what the budget allows. Yield the other findings, each with the journal's key."""
        for result, call in failed:
            self.pending.has_changed_arguments = True
            finding = finding_from_result(result, call.launch.site.call, call.launch.launcher.device)
            finding, values = finding._replace(no_target_left=True), None  # A bug below must let no NaN through.
            with self.contain_internal_errors(), DisableTorchFunction():
                finding, values = call.examine(result)
            finding = call.launch.site.count_finding(finding, call.number)
            finding = self.shared.reporter.diagnose(finding, Evidence(values))
            if not self.budget.try_to_tolerate(finding):
                yield finding, call.journal_key(result)
