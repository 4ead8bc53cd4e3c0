"""Takes what the nan guard has noticed, has its origin found, and delivers the finding."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..._cuda.devices import syncs_allowed
from ..._findings.journal import journal
from ..._findings.non_finite import NonFiniteFinding
from ..._nan.finiteness import Level, level_of
from ..._nan.gradient_check import BadGradients
from ..._nan.graph_nodes import Node, walk
from ..._nan.idle_gpu import becomes_idle
from ..._nan.losses import Loss, Scalers, model_of
from ..._nan.nan_guard import NanGuard
from ..._nan.op_kinds import is_mean_of_no_targets, is_reentrant_checkpoint
from ..._nan.saved_tensors import Checkpoint, call_when_recomputed, data_tensors, read_saved, stop_calling
from ..._record.delivery import Delivery
from ..._torch import clock
from ..._torch.engine import AfterBackward, Backward
from ..._torch.private.dynamo import compiled_autograd_enabled
from ..._torch.private.graph import running_node
from ..._torch.private.state import in_backward
from ..._torch.ranks import is_one_of_several
from ..._torch.unobserved import runs_unobserved
from .later_lines import LaterLines
from .nan_hints import cause_of
from .origin import Origin, Step
from .origin_finding import finding_without_graph, finding_without_search, gradient_finding, make_finding
from .origin_search import OriginSearch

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

        def conclude(error: BaseException | None, has_run: bool = True) -> None:
            search.go_on()
            if search.finding is None:
                return
            if not is_harmless:
                guard.history.begin_run(bad)
            raises = guard.raises and error is None  # The program must get its own error.
            self._deliver(search.finding, bad.model, raises, has_run=has_run, key=_NO_TARGETS if is_harmless else None)

        search.begin(loss, backward_follows=not compiled_autograd_enabled())
        # On several ranks backward must run before an error, or the others would wait for ever in its collectives.
        if search.open_search or (guard.raises and is_one_of_several()):
            return conclude
        conclude(None, has_run=False)
        return None

    def report_unsearched_loss(self, bad: Loss, *, is_late: bool, is_own: bool = False, raises: bool = False) -> None:
        finding = finding_without_search(self._step(bad), _NO_SYNC if is_late else _BUSY, is_own=is_own)
        self._guard.history.begin_run(bad)
        self._deliver(finding, bad.model, raises)

    def report_gradients(self, bad: BadGradients) -> None:
        finding = gradient_finding(bad, self._step(bad.loss, "the gradient"))
        self._deliver(finding, None, self._guard.raises)
        self._guard.history.has_reported_scale = True

    @runs_unobserved
    def find_origin(self, tensor: Tensor, subject: str, *, needs_graph: bool) -> NonFiniteFinding | None:
        """Return where the bad values began that an operator or a distribution has refused during a forward pass."""
        if (needs_graph and tensor.grad_fn is None) or not becomes_idle(tensor.device):
            return None
        with syncs_allowed(tensor.device):
            level = level_of(tensor)
            if not level:
                return None
            bad = Loss(clock.backward_passes + 1, level)
            if tensor.grad_fn is None:
                return finding_without_graph(self._step(bad, subject))
        search = Investigation(self._step(bad._replace(model=model_of(tensor)), subject), tensor.device, self._guard)
        search.begin(tensor, backward_follows=False)
        return search.finding

    def _deliver(
        self, finding: NonFiniteFinding, model: int | None, raises: bool, has_run: bool = True, key: str | None = None
    ) -> None:
        if raises:
            state = _HAS_RUN if has_run else _NOT_RUN
            if has_run and is_one_of_several():
                state += " Other ranks have probably received them."
            journal.add(finding.as_finding("raised", state))
            raise finding.error(state)
        closing = []
        if any(suspect.fingerprint is not None for suspect in finding.suspects):
            self._guard.sites.listen(_STEPS_TO_WATCH, LaterLines(finding).note)
            closing.append(_LINE_FOLLOWS)
        self._guard.history.printed[model] += 1
        if not self._guard.history.may_print(model):
            closing.append(_LAST)
        journal.add(finding.as_finding("reported", "\n".join(closing)), key=key)


@runs_unobserved
def _has_no_targets(loss: Tensor) -> bool:
    """Return True if the loss is NaN because every target was ignored, which leaves the gradients at 0."""
    with syncs_allowed(loss.device):
        last_nodes = walk(loss.grad_fn, _NODES_AFTER_LOSS_FUNCTION)
        return any(is_mean_of_no_targets(node, read_saved(node).tensors) for node in last_nodes)


def _part_of_the_search(part: Callable[..., None]) -> Callable[..., None]:
    """Shield a method of `Investigation`. If it fails, the user must still hear of the bad loss."""

    @runs_unobserved
    def run(self: "Investigation", *args: object, **options: object) -> None:
        try:
            with syncs_allowed(self._device):
                part(self, *args, **options)
        except BaseException as error:
            self._close(self._step.finding("The search for its origin failed."))
            if not isinstance(error, Exception):
                raise
            if not isinstance(error, torch.cuda.OutOfMemoryError):
                self._guard.report_bug(error)

    return run


class Investigation:
    """Call `begin` before backward, and `go_on` after it if there is still an `open_search`. Then read `finding`.

    A checkpoint has saved nothing for us to read. To recompute it ourselves would run the program's code once more,
    with its collectives and batch norms. So the search waits until backward recomputes it anyway.
    """

    def __init__(self, step: Step, device: torch.device, guard: NanGuard) -> None:
        #: It stays None if the loss only overflowed by a GradScaler's scale.
        self.finding: NonFiniteFinding | None = None
        self._step = step
        self._guard = guard
        self.open_search: OriginSearch | None = None
        self._watched: set[Checkpoint] = set()
        #: The reentrant checkpoint that holds the origin. It will call backward on a graph of its own.
        self._reentrant: Node = None
        self._device = device

    @_part_of_the_search
    def begin(self, output: Tensor, *, backward_follows: bool) -> None:
        search = self.open_search = OriginSearch(output)
        nodes = search.values.nodes
        data = self._step.data or [tensor.to("cpu", copy=True) for tensor in data_tensors(nodes)]
        self._step = self._step._replace(nodes=nodes, data=data)
        search.run(may_wait=backward_follows)
        if search.origin and not in_backward() and _began_in_scaling(output, search.origin, self._guard.scalers):
            self._close(None)
        else:
            self._conclude_or_wait(search, may_wait=backward_follows)

    def is_interested(self) -> bool:
        """The engine asks this for each backward pass, while the search waits for a reentrant checkpoint."""
        return self._reentrant is not None and running_node() is self._reentrant

    @_part_of_the_search
    def before_backward(self, backward: Backward) -> None:
        """Search the graph that the checkpoint has just rebuilt."""
        tensors = [output for output in backward.roots if isinstance(output, Tensor) and output.grad_fn is not None]
        worst = max(tensors, key=lambda tensor: level_of(tensor) or Level.FINITE, default=None)
        if worst is not None and level_of(worst):
            self._reentrant = None
            self.begin(worst, backward_follows=True)

    @_part_of_the_search
    def go_on(self, recomputed: Checkpoint = None) -> None:
        """Use what a checkpoint has just recomputed. Without one, backward has ended, so give what we have."""
        search = self.open_search
        if search is None or (recomputed is not None and search.origin is not None):
            return
        if search.origin is None:
            search.values.resume()
            search.run(may_wait=recomputed is not None, recomputed=recomputed)
        self._conclude_or_wait(search, may_wait=recomputed is not None)

    def _conclude_or_wait(self, search: OriginSearch, *, may_wait: bool) -> None:
        origin = search.origin
        if origin is None:
            for checkpoint in set(search.values.checkpoints.values()) - self._watched:
                self._watched.add(checkpoint)
                call_when_recomputed(checkpoint, functools.partial(self.go_on, checkpoint))
        elif may_wait and (reentrant := next(filter(is_reentrant_checkpoint, origin.suspects), None)):
            self._reentrant = reentrant
            self._guard.engine.add(self)
            self._guard.sites.listen(steps=1)
            origin.operands = {}
        else:
            self._close(make_finding(origin, self._step))
        search.values.pause()

    def _close(self, finding: NonFiniteFinding | None) -> None:
        self.finding = finding
        for checkpoint in self._watched:
            stop_calling(checkpoint)
        self._watched.clear()
        self._guard.engine.remove(self)
        self.open_search = self._reentrant = None


def _began_in_scaling(loss: Tensor, origin: Origin, scalers: Scalers) -> bool:
    """Return True if a scaled loss may have been finite until it was scaled."""
    if not origin.is_in_an_operation or origin.level is Level.NAN:
        return False
    node = origin.first_bad
    is_last = scalers.may_have_scaled(loss) and node in (loss.grad_fn, scalers.scaling_node(loss))
    is_scaling = is_last or any(scalers.scale_in(other) is not None for other in (node, *origin.suspects))
    return is_scaling and (node in origin.suspects or cause_of(origin) is None)
