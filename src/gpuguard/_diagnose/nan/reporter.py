"""Takes what the nan guard has noticed, has its origin found, and delivers the finding."""

from typing import NoReturn

from torch import Tensor

from ..._cuda.devices import syncs_allowed
from ..._findings.journal import journal
from ..._findings.non_finite import NonFiniteFinding
from ..._nan.finiteness import Level, level_of
from ..._nan.gradient_check import BadGradients
from ..._nan.graph_nodes import walk
from ..._nan.idle_gpu import becomes_idle
from ..._nan.loss_history import Loss
from ..._nan.loss_reading import model_of
from ..._nan.nan_guard import NanGuard
from ..._nan.op_kinds import is_mean_of_no_targets
from ..._nan.saved_tensors import read_saved
from ..._record.delivery import Delivery
from ..._torch import clock
from ..._torch.engine import AfterBackward
from ..._torch.private.dynamo import compiled_autograd_enabled
from ..._torch.ranks import is_one_of_several
from ..._torch.unobserved import runs_unobserved
from .investigation import Investigation
from .later_lines import LaterLines
from .origin import Step
from .origin_finding import finding_without_graph, finding_without_search, gradient_finding

#: A loss function is followed by little more than a division, a sum of losses and a scale.
_NODES_AFTER_LOSS_FUNCTION = 8
#: A GAN, a mixture of experts or a job with several tasks does not run the same operations at every step.
_STEPS_TO_WATCH = 8
_NO_TARGETS = "a loss whose targets are all ignored"

_LINE_FOLLOWS = "gpuguard will look for the line in the next forward pass."
_LAST = "gpuguard prints no more such findings for this model, until install() is called again."
_NOT_RUN = "gpuguard stopped backward() before it ran, so the gradients are as they were."
_HAS_RUN = "gpuguard let backward() finish, so the gradients are spoiled. Zero them before the optimizer steps."
_NO_SYNC = (
    "The default strict mode would say where it began. That needs a GPU sync before each backward(), which this mode "
    'does not add. nan="raise" adds it in any mode.'
)
_BUSY = (
    "gpuguard did not look for its origin, because this GPU may be waiting for another rank, or a CUDA graph is being "
    "captured."
)


class NanReporter:
    """The nan guard's `Diagnosis`. Each finding has one of its own."""

    def __init__(self, guard: NanGuard, deliveries: list[Delivery]) -> None:
        self._guard = guard
        self._deliveries = deliveries

    def _step(self, bad: Loss, subject: str = "the loss") -> Step:
        problem = f"{subject} is {'NaN' if bad.level is Level.NAN else 'infinite'} at step {bad.step:,}"
        return Step(problem, bad, self._guard.history, self._deliveries, self._guard.raises)

    def report_loss(self, bad: Loss, loss: Tensor) -> AfterBackward | None:
        guard = self._guard
        # A batch without targets does the weights no harm, so it begins no run, and must not use up the findings.
        is_harmless = _has_no_targets(loss)
        if is_harmless and not guard.raises and journal.has(_NO_TARGETS):
            return None
        search = Investigation(self._step(bad), loss.device, guard)

        def conclude(error: BaseException | None, closing: str = _HAS_RUN) -> None:
            search.go_on()
            if search.finding is None:
                return
            if not is_harmless:
                guard.history.begin_run(bad)
            if guard.raises and error is None:  # The program must get its own error.
                _raise(search.finding, closing)
            self._print(search.finding, bad.model, key=_NO_TARGETS if is_harmless else None)

        search.begin(loss, backward_follows=not compiled_autograd_enabled())
        # On several ranks backward must run before an error, or the others would wait for ever in its collectives.
        if search.is_open or (guard.raises and is_one_of_several()):
            return conclude
        conclude(None, _NOT_RUN)
        return None

    def report_unsearched_loss(self, bad: Loss, *, is_late: bool, is_own: bool = False, raises: bool = False) -> None:
        finding = finding_without_search(self._step(bad), _NO_SYNC if is_late else _BUSY, is_own=is_own)
        self._guard.history.begin_run(bad)
        if raises:
            _raise(finding, _HAS_RUN)
        self._print(finding, bad.model)

    def raise_for_gradients(self, bad: BadGradients) -> None:
        _raise(gradient_finding(bad, self._step(bad.loss, "the gradient")), _HAS_RUN)

    @runs_unobserved
    def find_origin(self, tensor: Tensor, subject: str, *, needs_graph: bool) -> NonFiniteFinding | None:
        """Return where the bad values began that an operator or a distribution has refused during a forward pass."""
        if (needs_graph and tensor.grad_fn is None) or not becomes_idle(tensor.device):
            return None
        with syncs_allowed(tensor.device):
            level = level_of(tensor)
            if not level:
                return None
            model = None if tensor.grad_fn is None else model_of(tensor)
            step = self._step(Loss(clock.backward_passes + 1, level, model), subject)
            if tensor.grad_fn is None:
                return finding_without_graph(step)
        search = Investigation(step, tensor.device, self._guard)
        search.begin(tensor, backward_follows=False)
        return search.finding

    def _print(self, finding: NonFiniteFinding, model: int | None = None, key: str | None = None) -> None:
        closing = []
        if any(suspect.fingerprint is not None for suspect in finding.suspects):
            self._guard.sites.listen(_STEPS_TO_WATCH, LaterLines(finding).note)
            closing.append(_LINE_FOLLOWS)
        self._guard.history.printed[model] += 1
        if not self._guard.history.may_print(model):
            closing.append(_LAST)
        journal.add(finding.as_finding("reported", "\n".join(closing)), key=key)


def _raise(finding: NonFiniteFinding, closing: str) -> NoReturn:
    if closing is _HAS_RUN and is_one_of_several():
        closing += " Other ranks have probably received them."
    journal.add(finding.as_finding("raised", closing))
    raise finding.error(closing)


@runs_unobserved
def _has_no_targets(loss: Tensor) -> bool:
    """Return True if the loss is NaN because every target was ignored, which leaves the gradients at 0."""
    with syncs_allowed(loss.device):
        last_nodes = walk(loss.grad_fn, _NODES_AFTER_LOSS_FUNCTION)
        return any(is_mean_of_no_targets(node, read_saved(node)) for node in last_nodes)
