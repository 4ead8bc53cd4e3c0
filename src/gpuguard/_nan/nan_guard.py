"""The nan guard. It reads the loss at each backward pass, and hands a bad one to the diagnosis."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import has_torch_function
from torch.utils.hooks import RemovableHandle

from .._errors import NonFiniteError
from .._explain.sticky import is_sticky_error
from .._findings.journal import journal
from .._guard import Guard, GuardStatus
from .._patch import Patches
from .._settings import Settings
from .._torch import clock
from .._torch.engine import AfterBackward, Backward, SharedEngine
from .._torch.private.dynamo import compiled_autograd_enabled
from .._torch.private.state import DisableTorchFunction, count_dispatch_modes, without_dispatch_modes
from .._torch.unobserved import runs_unobserved
from . import saved_hooks
from .finiteness import Level, level_of_number, level_without_kernel
from .idle_gpu import becomes_idle, watch_captures
from .losses import Loss, LossHistory, Scalers, is_loss, last_parameter, model_of, read_number

if TYPE_CHECKING:
    from .gradient_check import BadGradients
    from .late_losses import LateLosses
    from .node_hook import SiteRecorder

#: How long a job that is ending waits for its last losses to arrive from the GPU.
_PATIENCE_SECONDS = 0.25
#: With nan="warn", reading GradScaler's scale is one more sync. It is a prime, so that models which train in turn, each
#: with a scaler, all have theirs read.
_STEPS_BETWEEN_SCALE_READINGS = 17


class Diagnosis(Protocol):
    """Finds the origin of what the guard has noticed, and prints the finding or raises NonFiniteError."""

    def report_loss(self, bad: Loss, loss: Tensor) -> AfterBackward | None: ...

    def report_unsearched_loss(self, bad: Loss, *, is_late: bool, is_own: bool = False, raises: bool = False) -> None:
        """`is_own` says that the weights were seen to be finite, so that no other rank's gradient has spoiled them."""

    def report_gradients(self, bad: "BadGradients") -> None: ...


class NanGuard(Guard):
    name = "nan"

    def __init__(self, engine: SharedEngine, make_diagnosis: Callable[["NanGuard"], Diagnosis]) -> None:
        self.engine = engine
        self.make_diagnosis = functools.partial(make_diagnosis, self)
        self._patches = Patches()
        self._may_sync = False
        self._sites: SiteRecorder | None = None
        self._late_losses: LateLosses | None = None
        self._update_hook: RemovableHandle | None = None
        self.raises = False
        self.scalers = Scalers()
        self.history = LossHistory()

    @property
    def sites(self) -> "SiteRecorder":
        if self._sites is None:
            from .node_hook import SiteRecorder

            self._sites = SiteRecorder(self)
        return self._sites

    def start(self, settings: Settings) -> None:
        self.raises = settings.nan == "raise"
        # Reading a loss waits for this thread's current stream only. NCCL orders all that the thread sends later after
        # that stream anyway, so no peer can need anything that the wait holds back.
        self._may_sync = self.raises or settings.mode == "strict"
        self.engine.add(self)
        self.scalers.watch(self._patches)
        saved_hooks.watch(self._patches)
        watch_captures(self._patches)
        if self._update_hook is None:
            self._update_hook = register_optimizer_step_post_hook(lambda *_: self.history.note_update())
        if self.raises or self._sites:
            self.sites.next_step(always=self.raises)

    def stop(self) -> None:
        """It forgets nothing, since a scope may end after every step."""
        self.engine.remove(self)
        self._patches.restore()
        if self._update_hook:
            self._update_hook.remove()
            self._update_hook = None
        self.raises = False
        self._finish(patience=0)
        journal.cancel_at_exit(self._finish)

    def start_over(self) -> None:
        self._finish(patience=0)
        if self._late_losses:
            self._late_losses.pending.clear()
        self.history = LossHistory()

    def after_fork(self) -> None:
        self._late_losses = None
        if self._sites:
            self._sites.listen(steps=0)
        self.history = LossHistory()

    def status(self) -> GuardStatus:
        if self.raises:
            return GuardStatus("active", "raises NonFiniteError at a loss or a gradient that is not finite")
        printed = f"; {self.history.printed.total()} printed" if self.history.printed else ""
        return GuardStatus("active", f"prints where a loss that is not finite began{printed}")

    def report_bug(self, error: Exception) -> None:
        if isinstance(error, NonFiniteError):  # The diagnosis has raised it for the program.
            raise error
        if not is_sticky_error(error):  # The program had lost its CUDA context, and torch is about to say so.
            super().report_bug(error)

    def _collect(self, patience: float = 0) -> None:
        """Report the bad losses that have arrived from the GPU. It never syncs."""
        with self.contain_internal_errors():
            if self._late_losses:
                self._late_losses.wait(patience)

    def _finish(self, patience: float = _PATIENCE_SECONDS) -> None:
        self._collect(patience)
        with self.contain_internal_errors():
            if self._sites:
                self._sites.listen(steps=0)
                self._sites.next_step(always=self.raises)

    # The engine calls these two.

    def is_interested(self) -> bool:
        return True

    def before_backward(self, backward: Backward) -> AfterBackward | None:
        if not backward.is_step or backward.is_direct:
            return None
        try:  # This runs at every step, and a `with` block would add a tenth to its cost.
            if self._sites:
                self._sites.next_step(always=self.raises)
            # A mode or a subclass must not see our calls, but hiding them costs as much as reading the loss.
            if has_torch_function(backward.roots) or count_dispatch_modes():
                with DisableTorchFunction(), without_dispatch_modes():
                    after = self._judge(backward)
            else:
                after = self._judge(backward)
        except Exception as error:
            self.report_bug(error)
            return None
        return after and functools.partial(self._after_backward, after)

    def _after_backward(self, after: AfterBackward, error: BaseException | None) -> None:
        with self.contain_internal_errors():
            after(error)

    def _judge(self, backward: Backward) -> AfterBackward | None:
        losses = list(filter(is_loss, backward.roots))
        if not losses:
            return None
        step = clock.backward_passes
        if not self._may_sync and not all(loss.is_cpu for loss in losses):
            return self._read_later([loss for loss in losses if loss.is_cuda], step)
        for loss in losses:
            value = read_number(loss)
            if value is None:
                return None
            if not math.isfinite(value):
                return self._on_bad_loss(loss, step)
            self.history.finite_losses.append(value)
        self.history.last_good_step = step
        if self.history.runs:
            self._end_run(losses[0])
        if self.raises or (step % _STEPS_BETWEEN_SCALE_READINGS == 0 and not self.history.has_reported_scale):
            return self._check_gradients(losses[0], step, backward)
        return None

    def _read_later(self, losses: list[Tensor], step: int) -> AfterBackward | None:
        if not losses:
            return None
        if self._late_losses is None:
            from .late_losses import LateLosses

            self._late_losses = LateLosses(self, losses[0].device)
            journal.collect_with(self._collect)
        journal.at_exit(self._finish, os_exit_too=True)
        self.history.last_good_step = step  # If it is bad, we shall hear of that before any search.
        return self._late_losses.copy_after_backward(losses, step)

    def _on_bad_loss(self, loss: Tensor, step: int) -> AfterBackward | None:
        if not self.raises and not self.history.wants(model_of(loss)):
            return None
        if not becomes_idle(loss.device):
            return functools.partial(self._report_unsearched, loss, step)
        bad = self._read_again(loss, step)
        return self.make_diagnosis().report_loss(bad, loss) if bad.level else None

    def _read_again(self, loss: Tensor, step: int) -> Loss:
        """The first reading may have come before another stream had written the loss."""
        return Loss(step, level_of_number(read_number(loss) or 0), model_of(loss), self.scalers.may_have_scaled(loss))

    @runs_unobserved
    def _report_unsearched(self, loss: Tensor, step: int, error: BaseException | None) -> None:
        """There was no wait for all streams, but backward has put the current one behind that which made the loss."""
        bad = self._read_again(loss, step)
        if bad.level is Level.NAN or (bad.level and not bad.may_be_scaled):
            is_own = level_without_kernel(last_parameter(loss)) is Level.FINITE
            raises = self.raises and error is None
            self.make_diagnosis().report_unsearched_loss(bad, is_late=False, is_own=is_own, raises=raises)

    @runs_unobserved
    def _end_run(self, finite_loss: Tensor) -> None:
        """A run goes on while its NaN is still in the gradients, as it is for the rest of an accumulation."""
        model = model_of(finite_loss)
        if model in self.history.runs and not level_without_kernel(getattr(last_parameter(finite_loss), "grad", None)):
            del self.history.runs[model]

    def _check_gradients(self, loss: Tensor, step: int, backward: Backward) -> AfterBackward | None:
        """Check the gradients of a finite loss if its scale has collapsed, or with nan="raise" if it has no scale."""
        if backward.is_grad or compiled_autograd_enabled():  # Compiled autograd would trace our hooks.
            return None
        scale = self.scalers.collapsed_scale(loss)
        if scale is None and (not self.raises or self.scalers.may_have_scaled(loss)):
            return None
        if not self.raises and not becomes_idle(loss.device):
            return None
        from .gradient_check import GradientCheck

        return GradientCheck(loss, step, self, scale).after_backward
