"""Watches the losses of deferred and record mode, which may not sync. It learns that a loss was bad, but not why."""

import functools
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._findings.journal import journal
from .._torch.engine import AfterBackward
from .async_losses import AsyncLosses, Label
from .loss_reading import model_of
from .loss_scale import HOPELESS_SCALE, STEPS_BETWEEN_SCALE_READINGS

if TYPE_CHECKING:
    from .nan_guard import NanGuard


class LateLosses:
    def __init__(self, guard: "NanGuard", device: torch.device) -> None:
        self._guard = guard
        self.ring = AsyncLosses(device)
        journal.collect_with(guard.collect)

    def copy_after_backward(self, losses: list[Tensor], step: int) -> AfterBackward:
        """The copies wait for backward, which orders the current stream behind any other that made the loss."""
        guard = self._guard
        guard.finish_at_exit()
        self.take_arrivals()
        guard.history.last_good_step = step  # If it is bad, we shall hear of that before any search.
        copies = [(loss, Label(step, model_of(loss), guard.scalers.may_have_scaled(loss))) for loss in losses]
        if step % STEPS_BETWEEN_SCALE_READINGS == 0 and (scale := guard.scalers.scale_of(losses[0])) is not None:
            copies.append((scale, Label(step, is_scale=True)))
        return functools.partial(self._send, copies)

    def _send(self, copies: list[tuple[Tensor, Label]], backward_error: BaseException | None) -> None:
        with self._guard.contain_internal_errors():
            for number, label in copies if backward_error is None else ():
                self.ring.send(number, label)

    def take_arrivals(self, patience: float | None = None) -> None:
        guard = self._guard
        history = guard.history
        for number, label in self.ring.arrived(patience):
            if label.is_scale:
                if number < HOPELESS_SCALE and not guard.has_reported_scale:
                    guard.has_reported_scale = True
                    guard.diagnosis.report_scale(number, label.step)
            elif math.isfinite(number):
                history.finite_losses.append(number)
                history.runs.pop(label.model, None)
            elif label.model not in history.runs and (math.isnan(number) or not label.may_be_scaled):
                guard.diagnosis.report_loss(history.describe(number, label.step, label.model), was_read_late=True)
