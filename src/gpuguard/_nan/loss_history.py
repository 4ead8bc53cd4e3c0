"""Remembers how the last steps went, so that a run of bad losses is one finding."""

import enum
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from .._torch import clock
from .._torch.private.dynamo import is_dynamo_tracing

_LOSSES_REMEMBERED = 64
_RUNS_REMEMBERED = 64


class LastStep(enum.Enum):
    """What is known of the step before, which says how a parameter can have gone bad."""

    UNKNOWN = enum.auto()
    LOSS_WAS_FINITE = enum.auto()
    GRADIENTS_WERE_FINITE = enum.auto()
    LOSS_WAS_BAD = enum.auto()


class Past(NamedTuple):
    """What came before a bad value."""

    last_step: LastStep = LastStep.UNKNOWN
    #: The step that `last_step` describes, or all the finite ones whose gradients the last update had accumulated.
    last_steps: range = range(0)
    #: The finite losses since the last finding, oldest first.
    losses: tuple[float, ...] = ()
    #: Whether those seem to have been multiplied by a GradScaler's scale.
    are_scaled: bool = False
    #: As in `LossHistory`.
    runs: Mapping[int | None, int] = {}


class BadLoss(NamedTuple):
    value: float
    step: int
    #: See `model_of`.
    model: int | None
    past: Past


class LossHistory:
    def __init__(self) -> None:
        self.finite_losses: deque[float] = deque(maxlen=_LOSSES_REMEMBERED)
        #: The latest step whose loss is not known to be bad, and the latest whose gradients were found finite.
        self.last_good_step = 0
        self.last_step_with_finite_gradients = 0
        #: For each model that has not had a finite loss since its last finding, the step of that finding.
        self.runs: dict[int | None, int] = {}
        #: The steps between the last two updates by any optimizer.
        self._accumulated = range(clock.backward_passes + 1, clock.backward_passes + 1)

    def note_update(self) -> None:
        if not is_dynamo_tracing() and clock.backward_passes >= self._accumulated.stop:
            self._accumulated = range(self._accumulated.stop, clock.backward_passes + 1)

    def describe(self, value: float, step: int, model: int | None, *, is_scaled: bool = False) -> BadLoss:
        if model in self.runs:
            last_step = LastStep.LOSS_WAS_BAD
        elif self.last_good_step <= max(self.runs.values(), default=0):  # Any good step was another model's.
            last_step = LastStep.UNKNOWN
        elif self.last_step_with_finite_gradients == self.last_good_step:
            last_step = LastStep.GRADIENTS_WERE_FINITE
        else:
            last_step = LastStep.LOSS_WAS_FINITE
        number = self.runs.get(model, self.last_good_step)
        steps = (
            self._accumulated if number in self._accumulated and model not in self.runs else range(number, number + 1)
        )
        return BadLoss(
            value, step, model, Past(last_step, steps, tuple(self.finite_losses), is_scaled, dict(self.runs))
        )

    def begin_run(self, bad: BadLoss) -> None:
        self.runs.setdefault(bad.model, bad.step)
        self.finite_losses.clear()
        if len(self.runs) > _RUNS_REMEMBERED:
            del self.runs[next(iter(self.runs))]
