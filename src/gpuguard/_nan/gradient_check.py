"""Looks at the gradients of a backward whose loss is finite, and decides when that is worth its cost."""

import math

from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._diagnose.nan.bad_gradients import GradientTrace, risky_nodes, with_bad_gradient
from .._diagnose.nan.batch_rows import data_tensors
from .._diagnose.nan.investigation import Result, graph_of, result_of
from .._diagnose.nan.origin import LastStep
from .._diagnose.nan.origin_finding import describe_level
from .._diagnose.samples.step_batches import StepBatches
from .._guard import Guard
from .._torch.unobserved import unobserved
from .graph_nodes import is_parameter, op_name, operations_of, sorted_latest_first
from .loss_reading import read_number
from .loss_scale import HOPELESS_SCALE, STEPS_BETWEEN_SCALE_READINGS, may_use_float16, scale_of
from .op_kinds import BAD_DERIVATIVE_IF_DROPPED

#: They are held through a backward that is probably healthy.
_MOST_DATA_VALUES = 1 << 18


class GradientCheck:
    """The check of one backward. Make it before the engine runs, and call `end` or `cancel` afterwards."""

    def __init__(self, loss: Tensor, guard: Guard, *, trace_all: bool, scale: float | None = None) -> None:
        """Hook the graph's nodes.

        Args:
            trace_all: Whether to hook every operation, which about triples a host-bound step, or only the risky ones.
            scale: GradScaler's scale, if it has fallen so far that its overflows are no longer ordinary.
        """
        self.scale = scale
        self.found_all_finite = False
        self._device = loss.device
        self._nodes, leaves = operations_of(loss.grad_fn)
        # An input may need a gradient that nobody uses, as it does for the sake of a reentrant checkpoint.
        self._leaves = list(filter(is_parameter, leaves)) or leaves
        traced = self._nodes if trace_all else risky_nodes(self._nodes)
        # Backward frees the labels by which the batch is recognised.
        self._data = data_tensors(sorted_latest_first(self._nodes), _MOST_DATA_VALUES) if traced else []
        self._trace = GradientTrace(traced, guard.contain_internal_errors)

    def cancel(self) -> None:
        self._trace.remove()

    def end(self, batches: StepBatches) -> Result | None:
        """Return a finding if a gradient is not finite, and no scaler is there to expect that."""
        self._trace.remove()
        with unobserved(), syncs_allowed(self._device):
            bad_leaves = with_bad_gradient(self._leaves)
            if not bad_leaves:
                self.found_all_finite = bad_leaves is not None
                return None
            if self.scale is None and may_use_float16(self._nodes):
                return None
            origin = self._trace.origin(bad_leaves)
            problem = f"the gradient is {describe_level(origin.level)} at step {batches.step:,}"
            if self.scale is not None:
                may_be_overflow = not any(op_name(node) in BAD_DERIVATIVE_IF_DROPPED for node in origin.suspects)
                if may_be_overflow and self.scale > HOPELESS_SCALE:
                    return None
                problem += f", although GradScaler has cut its scale to {self.scale:.3g}"
            graph = graph_of(sorted_latest_first(self._nodes), self._data, batches, LastStep.LOSS_WAS_FINITE)
            return result_of(problem, origin, graph)


class GradientSchedule:
    """Chooses the steps whose gradients are checked: all with nan="raise", and those of a collapsing loss scale."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._last_scale = math.inf
        self._has_reported_scale = False
        self._traces_all = False

    def check_for(self, loss: Tensor, step: int, *, every_step: bool) -> GradientCheck | None:
        reads_scale = step % STEPS_BETWEEN_SCALE_READINGS == 0 and (every_step or not self._has_reported_scale)
        if not every_step and not reads_scale:
            return None
        scale = scale_of(loss)
        if scale is None and every_step:
            check = GradientCheck(loss, self._guard, trace_all=self._traces_all)
            self._traces_all = False
            return check
        value = read_number(scale) if scale is not None and reads_scale else None
        if value is None:
            return None
        # A NaN gradient only makes GradScaler skip the step and halve its scale, for ever and in silence.
        is_collapsing = value < min(1.0, self._last_scale)
        self._last_scale = value
        return GradientCheck(loss, self._guard, trace_all=True, scale=value) if is_collapsing else None

    def note_finding(self, check: GradientCheck, result: Result) -> None:
        self._has_reported_scale |= check.scale is not None
        self._traces_all = not result.finding.suspects
