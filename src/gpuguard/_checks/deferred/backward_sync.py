"""Raises the findings of deferred checks: after backward, or else at an optimizer's step, a scope's end or the exit."""

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ..._cuda import devices
from ..._errors import OutOfRangeError
from ..._explain.markers import ALSO_FOUND
from ..._findings import outcomes
from ..._findings.format import print_to_stderr
from ..._guard import Guard, hide_own_frames
from ..._kernel.layout import KernelResult
from ..._patch import Patches
from ..._torch.engine import AfterBackward, Backward, SharedEngine
from ..._torch.private.dynamo import hidden_from_dynamo
from ..._torch.private.state import DisableTorchFunction, in_backward
from ..interrupts import pass_on_signal
from ..reporter import finding_from_result
from .deferred_call import DeferredCall
from .pending import FailedCall, StreamQueue
from .sanitizer import Sanitizer

#: How long a job that is ending anyway waits for the GPU. Its stream may be waiting for a rank that has died.
ENDING_TIMEOUT_SECONDS = 2
_MAX_NOTES = 3


def _raise_first(errors: list[OutOfRangeError], outcome: str) -> None:
    """Raise the first error, if there is one, with the others as its notes."""
    __tracebackhide__ = True
    others = [str(error).partition(f"\n{outcome}")[0] for error in errors[1:]]
    for text in others[:_MAX_NOTES]:
        errors[0].add_note(ALSO_FOUND + text)
    if len(others) > _MAX_NOTES:
        errors[0].add_note(f"gpuguard found bad values in {len(others) - _MAX_NOTES} more calls.")
    if errors:
        raise errors.pop(0)  # If the list kept it, it would form a cycle with its traceback.


class BackwardSync:
    def __init__(self, sanitizer: Sanitizer, engine: SharedEngine, guard: Guard) -> None:
        self._sanitizer = sanitizer
        self._pending = sanitizer.pending
        self._engine = engine
        self._guard = guard
        self._is_wanted = False
        self._optimizer_hook: RemovableHandle | None = None
        self._patches = Patches()
        atexit.register(self._report_at_exit)

    def install(self) -> None:
        self._is_wanted = True
        self._engine.add(self, outermost=True)
        self._patches.replace(os, "_exit", self._wrap_exit)
        self._optimizer_hook = self._optimizer_hook or register_optimizer_step_pre_hook(self._before_optimizer_step)

    def remove(self) -> None:
        """Undo `install`. If a check is still pending, a later backward does so after it has been collected."""
        self._is_wanted = False
        if self._optimizer_hook and not self._pending.queues:
            self._engine.remove(self)
            self._patches.restore()
            self._optimizer_hook.remove()
            self._optimizer_hook = None

    def _can_flush(self) -> bool:
        # Only the outermost backward raises. While torch compiles, it would swallow the error or reword it.
        if not self._pending.queues or in_backward() or torch.compiler.is_compiling():
            return False
        try:
            return not torch.cuda.is_current_stream_capturing()
        except RuntimeError as error:  # The context is lost, which the flush is going to report.
            pass_on_signal(error)
            return True

    # The engine calls these two.

    def is_interested(self) -> bool:
        self._pending.step += 1
        if not self._is_wanted:
            self.remove()
        return self._can_flush()

    def before_backward(self, backward: Backward) -> AfterBackward:
        """Record events before backward is queued, and sync after. So the GPU has work for as long as we wait."""
        queues = self._record_events(everyone=False)

        def after_backward(error: BaseException | None) -> None:
            if error is None:
                _raise_first(self._errors(self._wait(queues), outcomes.AFTER_BACKWARD), outcomes.AFTER_BACKWARD)
            elif isinstance(error, FloatingPointError):
                # The loss is NaN. If ignoring bad targets has made it so, those are the real finding.
                _raise_first(self._errors(self._wait(queues), outcomes.WITHOUT_BACKWARD), outcomes.WITHOUT_BACKWARD)
            else:
                self._pending.put_back(queues)

        return after_backward

    # These serve the calls that no backward has followed.

    @hidden_from_dynamo
    def flush_pending(self, *, everyone: bool, timeout: float | None = None, skip_printed: bool = False) -> None:
        """Sync with the pending checks, and raise what they have found."""
        __tracebackhide__ = True
        if self._can_flush():
            failed = self._wait(self._record_events(everyone=everyone), timeout)
            failed = [(result, call) for result, call in failed if not (skip_printed and call.is_printed)]
            _raise_first(self._errors(failed, outcomes.WITHOUT_BACKWARD), outcomes.WITHOUT_BACKWARD)

    def _before_optimizer_step(self, *_: object) -> None:
        __tracebackhide__ = True
        if torch.compiler.is_compiling():  # This comes first, so that Dynamo traces no further.
            return
        try:
            self.flush_pending(everyone=False)
        except RuntimeError as error:
            hide_own_frames(error)
            raise

    def _report_at_exit(self) -> None:
        try:
            self.flush_pending(everyone=True, timeout=ENDING_TIMEOUT_SECONDS, skip_printed=True)
        except OutOfRangeError as error:
            print_to_stderr("\n".join([str(error), *getattr(error, "__notes__", ())]))
        except RuntimeError:
            pass  # The context is lost, and `_wait` has printed the findings.
        self._pending.print_all()
        self._sanitizer.tolerated.print_summary()  # It includes what this last flush has tolerated.

    def _wrap_exit(self, real_exit: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        """Wrap os._exit, which runs no atexit handler. Every child that multiprocessing forks ends with it."""

        @functools.wraps(real_exit)
        def _exit(*args: Any, **kwargs: Any) -> NoReturn:
            try:
                if self._pending.queues:
                    self._report_at_exit()
            finally:
                real_exit(*args, **kwargs)

        return _exit

    # These are the steps of every flush.

    def _record_events(self, *, everyone: bool) -> list[StreamQueue]:
        queues = self._pending.take(everyone=everyone)
        for queue in queues:
            with self._guard.contain_internal_errors():
                queue.record_event()
        return queues

    def _wait(self, queues: list[StreamQueue], timeout: float | None = None) -> list[FailedCall]:
        """Sync with the queues' events, and return the calls that had a bad value, in the order of their launches."""
        __tracebackhide__ = True
        finished = 0
        try:
            for queue in queues:
                with self._guard.contain_internal_errors():
                    queue.wait(timeout)
                    finished += 1
        finally:
            if finished < len(queues):  # A wait has failed, or has been interrupted, as by Ctrl-C.
                self._pending.put_back(queues)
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
            self._sanitizer.shared.async_findings.adopt_deferred()  # They become notes on this error.
            raise
        # The context is alive, so the fault was ours, and that sync has made up for it.
        queues = self._pending.take(everyone=True)
        for queue in queues:
            with self._guard.contain_internal_errors():
                queue.collect_all()
        return queues

    def _errors(self, failed: list[FailedCall], outcome: str) -> list[OutOfRangeError]:
        """Tolerate what the budget allows, and return the errors for the rest."""
        errors = (self._tolerate_or_refuse(result, call, outcome) for result, call in failed)
        return [error for error in errors if error]

    def _tolerate_or_refuse(self, result: KernelResult, call: DeferredCall, outcome: str) -> OutOfRangeError | None:
        finding = finding_from_result(result, call.pattern.site.call, call.pattern.launcher.device)
        values = None
        any_target_left = False
        with self._guard.contain_internal_errors(), DisableTorchFunction():
            any_target_left = call.any_target_left()
            finding, values = call.diagnose(result)
        finding = self._sanitizer.shared.reporter.with_sample(call.with_history(finding), values)
        return self._sanitizer.tolerate_or_refuse(finding, call.pattern.site, any_target_left, outcome)
