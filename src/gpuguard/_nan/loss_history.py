"""Remembers how the last steps went, so that a run of bad losses is one finding."""

import enum
from collections import deque
from typing import NamedTuple

from torch import Tensor

_LOSSES_REMEMBERED = 64
_RUNS_REMEMBERED = 64


class LastStep(enum.Enum):
    """What is known of the step before, which says how a parameter can have gone bad."""

    UNKNOWN = enum.auto()
    LOSS_WAS_FINITE = enum.auto()
    GRADIENTS_WERE_FINITE = enum.auto()
    LOSS_WAS_BAD = enum.auto()


class BadLoss(NamedTuple):
    """A loss that is not finite, and what came before it."""

    value: float
    step: int
    #: See `model_of`.
    model: int | None
    last_step: LastStep
    #: The number of the step that `last_step` describes.
    last_step_number: int
    #: The finite losses since the last finding, oldest first.
    earlier_losses: tuple[float, ...]
    #: None if its graph cannot be searched.
    tensor: Tensor | None = None


class LossHistory:
    def __init__(self) -> None:
        self.finite_losses: deque[float] = deque(maxlen=_LOSSES_REMEMBERED)
        #: The latest step whose loss is not known to be bad, and the latest whose gradients were found finite.
        self.last_good_step = 0
        self.last_step_with_finite_gradients = 0
        #: For each model that has not had a finite loss since its last finding, the step of that finding.
        self.runs: dict[int | None, int] = {}

    def describe(self, value: float, step: int, model: int | None) -> BadLoss:
        if model in self.runs:
            last_step = LastStep.LOSS_WAS_BAD
        elif self.last_good_step <= max(self.runs.values(), default=0):  # Any good step was another model's.
            last_step = LastStep.UNKNOWN
        elif self.last_step_with_finite_gradients == self.last_good_step:
            last_step = LastStep.GRADIENTS_WERE_FINITE
        else:
            last_step = LastStep.LOSS_WAS_FINITE
        number = self.runs.get(model, self.last_good_step)
        return BadLoss(value, step, model, last_step, number, tuple(self.finite_losses))

    def begin_run(self, bad: BadLoss) -> None:
        self.runs.setdefault(bad.model, bad.step)
        self.finite_losses.clear()
        if len(self.runs) > _RUNS_REMEMBERED:
            del self.runs[next(iter(self.runs))]
