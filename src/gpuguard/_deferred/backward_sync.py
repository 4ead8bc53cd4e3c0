"""Where deferred checks are answered: after backward, or else at an optimizer's step, a scope's end or the exit."""

import atexit
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._cuda import devices, driver
from .._dispatch.engine import Backward, EngineStandIn
from .._errors import OutOfRangeError
from .._guard import Guard
from .._kernel.layout import Report
from .._ranges.async_findings import Inbox, from_report, print_late
from .._report import format as message
from .._torch_compat import DisableTorchFunction, hidden_from_dynamo, in_backward, skipped_by_dynamo
from .deferred_call import DeferredCall
from .pending import Lane

_PATIENCE_SECONDS = 2  # for a job that is ending anyway, and whose stream may wait for a dead peer
_MOST_NOTES = 3


@skipped_by_dynamo
def _run_backward(barrier: "Barrier", run: Backward, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    lanes = barrier.mark(everyone=False)
    try:
        result = run(*args, **kwargs)
    except BaseException as passing:
        barrier.inbox.backlog.put_back(lanes)
        passing.__traceback__ = passing.__traceback__ and passing.__traceback__.tb_next
        raise
    try:
        barrier.finish(lanes, message.AFTER_BACKWARD)
    except RuntimeError as late:
        late.__traceback__ = None  # it should end at the program's own call
        raise
    return result


class Barrier:
    def __init__(self, inbox: Inbox, guard: Guard) -> None:
        self.inbox, self._guard = inbox, guard
        self._engine = EngineStandIn(self._around_backward)
        self._optimizer_hook: Any = None
        self._wanted = False
        atexit.register(self._at_exit)

    def put_up(self) -> None:
        self._wanted = True
        self._engine.step_in()
        self._optimizer_hook = self._optimizer_hook or register_optimizer_step_pre_hook(self._before_step)

    def take_down(self) -> None:
        """It stays for as long as a check is unanswered."""
        self._wanted = False
        if self._optimizer_hook and not self.inbox.backlog.lanes:
            self._engine.step_aside()
            self._optimizer_hook.remove()
            self._optimizer_hook = None

    def _is_due(self) -> bool:
        # Only the outermost backward answers. While compiling, an error would be swallowed, or reworded.
        if not self.inbox.backlog.lanes or in_backward() or torch.compiler.is_compiling():
            return False
        with contextlib.suppress(RuntimeError):  # the context is lost
            return not torch.cuda.is_current_stream_capturing()
        return True

    def _around_backward(self, run: Backward) -> Backward:
        if self._is_due():
            return functools.partial(_run_backward, self, run)
        if not self._wanted:
            self.take_down()
        return run

    def _before_step(self, *_: Any) -> None:
        __tracebackhide__ = True
        if not torch.compiler.is_compiling():  # first, so that Dynamo reads no further
            try:
                self.settle(everyone=False)
            except RuntimeError as late:
                late.__traceback__ = None
                raise

    @hidden_from_dynamo
    def settle(self, *, everyone: bool, ending: bool = False) -> None:
        """Wait for the unanswered checks, and raise what they found."""
        __tracebackhide__ = True
        if self._is_due():
            self.finish(self.mark(everyone=everyone), message.NO_BACKWARD_CAME, _PATIENCE_SECONDS if ending else None)

    def _at_exit(self) -> None:
        with contextlib.suppress(RuntimeError):  # a lost context has been reported
            try:
                self.settle(everyone=True, ending=True)
            except OutOfRangeError as error:
                print_late("\n".join([str(error), *getattr(error, "__notes__", ())]))

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        with self._guard.harmless():
            try:
                yield
            except driver.DriverError as error:
                if not error.is_inherited:
                    raise

    @hidden_from_dynamo
    def mark(self, *, everyone: bool) -> list[Lane]:
        # Nothing can be read of a context that the program has closed.
        lanes = [lane for lane in self.inbox.backlog.take(everyone=everyone) if lane.launcher.ring.snapshot()]
        for lane in lanes:
            with self._harmless():
                lane.mark()
        return lanes

    @hidden_from_dynamo
    def finish(self, lanes: list[Lane], outcome: str, patience: float | None = None) -> None:
        __tracebackhide__ = True
        finished = 0
        try:
            for lane in lanes:
                with self._harmless():
                    lane.finish(patience)
                    finished += 1
        finally:
            if finished < len(lanes):
                self.inbox.backlog.put_back(lanes)
        if finished < len(lanes):
            try:
                devices.synchronize_used()
            except RuntimeError:  # torch words the loss of the context, and the findings become its note
                self.inbox.give_up_deferred()
                raise
            lanes = self.inbox.backlog.take(everyone=True)
            for lane in lanes:  # the fault was ours, and the wait above has made up for it
                with self._guard.harmless():
                    lane.answer_all()
        found = sorted((pair for lane in lanes for pair in lane.found), key=lambda pair: pair[0].launch)
        errors = [error for report, call in found if (error := self._verdict(report, call, outcome))]
        for other in errors[1 : 1 + _MOST_NOTES]:
            errors[0].add_note(f"gpuguard also found: {str(other).partition(chr(10) + message.RAN)[0]}")
        if errors:
            raise errors.pop(0)

    def _verdict(self, report: Report, call: DeferredCall, outcome: str) -> OutOfRangeError | None:
        if call.withdrawn:
            return None
        finding, values, any_left = from_report(report, call.plan.site.site, call.plan.launcher.device), None, False
        with self._guard.harmless(), DisableTorchFunction():
            any_left = call.any_target_left()
            finding, values = call.diagnosed(report)
        call.plan.site.findings += 1
        return call.plan.mode.settle(self.inbox.traced(finding, values), any_left, outcome)
