"""Remembers how the last steps went, so that a run of bad losses is one finding."""

from collections import Counter, deque
from typing import NamedTuple

from .._torch import clock
from .._torch.private.dynamo import is_dynamo_tracing
from .finiteness import Level

_LOSSES_REMEMBERED = 64
_MOST_FINDINGS_FOR_A_MODEL = 3
#: A program may build a new model at every step.
_MOST_FINDINGS = 30


class Loss(NamedTuple):
    """A step's loss, or another value that has been found bad."""

    step: int
    level: Level = Level.FINITE
    #: See `model_of`.
    model: int | None = None
    #: Whether a GradScaler may have scaled it, which can make it infinite in a correct program.
    may_be_scaled: bool = False


class LossHistory:
    def __init__(self) -> None:
        #: The finite losses since the last finding, oldest first.
        self.finite_losses: deque[float] = deque(maxlen=_LOSSES_REMEMBERED)
        #: The latest step whose loss is not known to be bad.
        self.last_good_step = 0
        #: For each model that has not had a finite loss since its last finding, the step of that finding.
        self.runs: dict[int | None, int] = {}
        #: How many findings have been printed for each model.
        self.printed: Counter[int | None] = Counter()
        self.has_reported_scale = False
        #: Whether the last gradients were bad with no operation to blame, so that the next pass traces them all.
        self.lacks_culprit = False
        #: The steps between the last two updates by any optimizer.
        self._accumulated = range(clock.backward_passes + 1, clock.backward_passes + 1)

    def note_update(self) -> None:
        if not is_dynamo_tracing() and clock.backward_passes >= self._accumulated.stop:
            self._accumulated = range(self._accumulated.stop, clock.backward_passes + 1)

    def last_steps(self) -> range:
        """Return the last step, or all that the last update had accumulated. It is empty unless the loss was finite."""
        last = self.last_good_step
        if last <= max(self.runs.values(), default=0):
            return range(0)
        return self._accumulated if last in self._accumulated else range(last, last + 1)

    def may_print(self, model: int | None) -> bool:
        return self.printed.total() < _MOST_FINDINGS and self.printed[model] < _MOST_FINDINGS_FOR_A_MODEL

    def wants(self, model: int | None) -> bool:
        """Return whether a bad loss of this model would be printed."""
        return model not in self.runs and self.may_print(model)

    def begin_run(self, bad: Loss) -> None:
        self.runs.setdefault(bad.model, bad.step)
        self.finite_losses.clear()
