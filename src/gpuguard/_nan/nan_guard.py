"""The nan guard. It decides at each backward whether to sync, to search, to print and to raise."""

import atexit
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .._diagnose.nan.investigation import Investigation, Result
from .._diagnose.nan.origin_finding import describe_level
from .._diagnose.samples.step_batches import StepBatches
from .._explain.exceptions import is_sticky_error
from .._findings.non_finite import NonFiniteFinding
from .._guard import Guard, GuardStatus
from .._settings import Settings
from .._torch.engine import AfterBackward, Backward, SharedEngine
from .._torch.private.dynamo import compiled_autograd_enabled
from .._torch.private.state import DisableTorchFunction, without_dispatch_modes
from .._torch.ranks import is_one_of_several
from .._torch.torch_frames import is_inferring_pipeline_shapes
from .._torch.unobserved import unobserved
from .async_watch import AsyncWatch
from .finding_printer import FindingPrinter
from .finiteness import is_plain, level_of_number
from .gradient_check import GradientCheck, GradientSchedule
from .loss_history import LossHistory
from .loss_reading import is_being_watched, losses_among, read_number
from .loss_scale import STEPS_BETWEEN_SCALE_READINGS
from .node_sites import SiteRecorder

if TYPE_CHECKING:
    from .._record.recorder import Recorder

#: How long a job that is ending waits for its last losses to arrive from the GPU.
_PATIENCE_SECONDS = 0.25

_NOT_RUN = "gpuguard stopped backward() before it ran, so the gradients are as they were."
_HAS_RUN = "gpuguard let backward() finish, so the gradients are spoiled. Zero them before the optimizer steps."
_OTHER_RANKS = " Other ranks have probably received them."


@dataclass
class _Pending:
    """What is left to do once one call of backward has finished."""

    investigation: Investigation | None = None
    gradient_check: GradientCheck | None = None
    #: What to raise, with nan="raise".
    finding: NonFiniteFinding | None = None


class NanGuard(Guard):
    name = "nan"

    def __init__(
        self, engine: SharedEngine, recorder: Callable[[], "Recorder | None"], take_loss_sync: Callable[[], bool]
    ) -> None:
        """`take_loss_sync` says whether a check of a loss function has synced with a GPU since it was last asked."""
        self._engine = engine
        self._recorder = recorder
        self._take_loss_sync = take_loss_sync
        self._raises = False
        self._is_strict = False
        self._sites = SiteRecorder(self)
        self._open_investigations: list[Investigation] = []
        self.start_over()
        atexit.register(self._print_the_rest, _PATIENCE_SECONDS)

    def start_over(self) -> None:
        """Forget the steps and the findings so far. `stop` does not, since a scope may end after every step."""
        self._batches = StepBatches(self._recorder)
        self._history = LossHistory()
        self._gradients = GradientSchedule(self)
        self._async = AsyncWatch(self._batches)
        self._printer = FindingPrinter(self._sites)
        self._sites.awaited = None

    def start(self, settings: Settings) -> None:
        self._raises = settings.nan == "raise"
        self._is_strict = settings.mode == "strict"
        self._engine.add(self)
        self._switch_sites()

    def stop(self) -> None:
        self._engine.remove(self)
        self._raises = False
        self._print_the_rest(patience=0)
        self._switch_sites()

    def after_fork(self) -> None:
        self.start_over()

    def status(self) -> GuardStatus:
        if self._raises:
            return GuardStatus("active", "raises NonFiniteError at a loss or a gradient that is not finite")
        printed = f"; {self._printer.printed} printed" if self._printer.printed else ""
        return GuardStatus("active", f"prints where a loss that is not finite began{printed}")

    def report_bug(self, error: Exception) -> None:
        if not is_sticky_error(error):  # The program had lost its CUDA context, and torch is about to say so.
            super().report_bug(error)

    def find_origin(self, tensor: Tensor) -> NonFiniteFinding | None:
        """Return where the bad values in a tensor of the running forward pass began, if it has a graph."""
        results: list[Result] = []
        with self.contain_internal_errors():
            self._printer.print_lines(last_chance=True)
            with unobserved():
                if tensor.grad_fn is None or not is_plain(tensor):
                    return None
            last_step = self._history.judge(tensor).last_step
            investigation = Investigation("", self, results.append)
            investigation.begin(tensor, self._batches.at_next_step(), last_step, backward_follows=False)
        return results[0].finding if results else None

    def _switch_sites(self) -> None:
        self._sites.switch(on=self._raises or self._printer.awaits_lines or bool(self._open_investigations))

    def _print_the_rest(self, patience: float) -> None:
        with self.contain_internal_errors(), unobserved():
            self._printer.print_lines(last_chance=True)
            for finding in self._async.last_findings(patience):
                self._printer.print(Result(finding, None))

    def is_interested(self) -> bool:
        return self._raises or self._sites.is_on or not self._printer.is_done

    def before_backward(self, backward: Backward) -> AfterBackward | None:
        roots = backward.roots
        try:  # This runs at every step, and a `with` block would add a tenth to its cost.
            if backward.is_nested:
                for investigation in self._open_investigations.copy():
                    investigation.enter_inner_backward(roots)
                return None
            if is_being_watched(roots):
                with DisableTorchFunction(), without_dispatch_modes():
                    pending = self._begin_step(losses_among(roots), backward)
            else:
                pending = self._begin_step(losses_among(roots), backward)
            if pending is not None or self._sites.is_on or self._sites.awaited is not None:
                self._switch_sites()
        except Exception as error:
            self.report_bug(error)
            return None
        if pending is None:
            return None
        # On several ranks backward must run, or the others would wait for ever in its collectives.
        if pending.finding is not None and not is_one_of_several():
            raise pending.finding.error(_NOT_RUN)
        return functools.partial(self._after_backward, pending)

    def _begin_step(self, losses: list[Tensor], backward: Backward) -> _Pending | None:
        if not losses or (backward.is_grad and is_inferring_pipeline_shapes()):
            return None
        step = self._batches.count_step()
        if self._sites.awaited is not None:
            self._printer.print_lines()
        if len(losses) > 1 or not losses[0].is_cpu:
            losses = self._send_or_keep(losses)
            if not losses:
                return None
        for loss in losses:
            value = read_number(loss)
            if value is None:
                return None
            if not math.isfinite(value):
                return self._begin_search(loss, value)
        self._history.note_finite_loss(losses[0])
        if not self._raises and step % STEPS_BETWEEN_SCALE_READINGS:
            return None
        if backward.is_grad or compiled_autograd_enabled():  # Compiled autograd would trace our hooks.
            return None
        with unobserved():
            check = self._gradients.check_for(losses[0], step, every_step=self._raises)
        return None if check is None else _Pending(gradient_check=check)

    def _send_or_keep(self, losses: list[Tensor]) -> list[Tensor]:
        """Return the losses that may be read now, and queue a copy of the others."""
        for finding in self._async.findings() if losses[0].is_cuda else ():
            self._history.note_finding(None)
            self._printer.print(Result(finding, None))
        # The GPU's queue is nearly empty just after a strict check. On several ranks a new sync could hang a pipeline.
        is_sync_cheap = self._take_loss_sync() and self._is_strict and not is_one_of_several()
        if self._raises or is_sync_cheap:
            return losses
        self._history.note_unread_loss()
        for loss in losses:
            if loss.is_cuda:
                self._async.send(loss)
        return [loss for loss in losses if loss.is_cpu]

    def _begin_search(self, loss: Tensor, value: float) -> _Pending | None:
        self._async.count_as_bad(self._batches.step)
        bad = self._history.judge(loss)
        if not self._raises and (self._printer.is_done or not bad.is_news):
            return None
        pending = _Pending()

        def on_result(result: Result) -> None:
            self._history.note_finding(bad)
            self._deliver(result, pending)

        problem = f"the loss is {describe_level(level_of_number(value))} at step {self._batches.step:,}"
        investigation = Investigation(problem, self, on_result)
        investigation.begin(loss, self._batches, bad.last_step, backward_follows=not compiled_autograd_enabled())
        if investigation.is_open:
            pending.investigation = investigation
            self._open_investigations.append(investigation)
        return pending if pending.investigation or pending.finding else None

    def _deliver(self, result: Result, pending: _Pending) -> None:
        if self._raises:
            pending.finding = result.finding
        else:
            self._printer.print(result)

    def _after_backward(self, pending: _Pending, error: BaseException | None) -> None:
        with self.contain_internal_errors():
            if pending.investigation is not None:
                self._open_investigations.remove(pending.investigation)
                pending.investigation.end()
                pending.investigation = None
            if pending.gradient_check is not None and error is not None:
                pending.gradient_check.cancel()
            elif pending.gradient_check is not None:
                self._end_gradient_check(pending.gradient_check, pending)
            self._switch_sites()
        if pending.finding is None:
            return
        if error is not None:  # The program must get its own error.
            self._printer.print(Result(pending.finding, None))
            return
        raise pending.finding.error(_HAS_RUN + _OTHER_RANKS if is_one_of_several() else _HAS_RUN)

    def _end_gradient_check(self, check: GradientCheck, pending: _Pending) -> None:
        result = check.end(self._batches)
        if result is not None:
            self._gradients.note_finding(check, result)
            self._deliver(result, pending)
        elif check.found_all_finite:
            self._history.note_finite_gradients()
