"""Watches the losses of steps in which gpuguard may not sync. It learns that a loss was bad, but not why."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .._diagnose.nan.origin_finding import describe_level
from .._diagnose.samples.step_batches import StepBatches
from .._findings.non_finite import NonFiniteFinding
from .._torch.private.state import local_shard
from .._torch.ranks import rank
from .async_losses import AsyncNumbers
from .finiteness import level_of_number
from .loss_scale import HOPELESS_SCALE, STEPS_BETWEEN_SCALE_READINGS, scale_of

_HINT = (
    'gpuguard.install(nan="raise") would say where it began. That needs a GPU sync before each backward(), which '
    'nan="warn" does not add to this job.'
)


class _Label(NamedTuple):
    step: int
    #: Whether the number is GradScaler's scale, and not a loss.
    is_scale: bool = False
    #: Whether it is a loss that GradScaler has scaled, which may make it infinite in a correct program.
    is_scaled: bool = False


class AsyncWatch:
    def __init__(self, batches: StepBatches) -> None:
        self._batches = batches
        self._numbers: AsyncNumbers[_Label] | None = None
        self._last_bad_step: int | None = None
        self._has_reported_scale = False

    def send(self, loss: Tensor) -> None:
        """Queue a copy of the current step's loss."""
        if self._numbers is None:
            self._numbers = AsyncNumbers(loss.device)
        step = self._batches.step
        scale = scale_of(loss)
        self._numbers.send(local_shard(loss), _Label(step, is_scaled=scale is not None))
        if scale is not None and step % STEPS_BETWEEN_SCALE_READINGS == 0:
            self._numbers.send(scale, _Label(step, is_scale=True))

    def count_as_bad(self, step: int) -> None:
        """Note a bad loss that was found with a sync, so that the next one belongs to its run."""
        self._last_bad_step = step

    def findings(self) -> Iterator[NonFiniteFinding]:
        """Yield a finding for each run of bad losses that has begun to arrive."""
        for number, label in self._numbers.arrived() if self._numbers else ():
            if label.is_scale:
                if number < HOPELESS_SCALE and not self._has_reported_scale:
                    self._has_reported_scale = True
                    problem = f"the gradients are NaN or infinite at every step. By step {label.step:,}"
                    yield self._finding(f"{problem}, GradScaler has cut its scale to {number:.3g}", None)
            elif math.isnan(number) or (math.isinf(number) and not label.is_scaled):
                is_new = self._last_bad_step is None or label.step > self._last_bad_step + 1
                self._last_bad_step = max(label.step, self._last_bad_step or 0)
                if is_new:
                    problem = f"the loss is {describe_level(level_of_number(number))} at step {label.step:,}"
                    yield self._finding(problem, label.step)

    def last_findings(self, patience: float) -> Iterator[NonFiniteFinding]:
        """Yield what arrives within some seconds. It makes no CUDA call: the GPU may be waiting for a dead rank."""
        deadline = time.monotonic() + patience
        while self._numbers is not None and self._numbers.has_pending and self._numbers.is_mapped():
            yield from self.findings()
            if not self._numbers.has_pending or time.monotonic() >= deadline:
                return
            time.sleep(0.005)

    def _finding(self, problem: str, step: int | None) -> NonFiniteFinding:
        finding = NonFiniteFinding(problem, rank=rank(), hint=_HINT)
        if step is None:
            return finding
        holder = self._batches.sample_with_nan(step)
        position = None if holder is None else f"a NaN in the data of {holder.text}"
        return finding._replace(position=position, sample=self._batches.describe_step(step))
