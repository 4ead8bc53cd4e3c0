"""Takes one bad loss from its search to its finding, which may need part of backward to have run."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..._cuda.devices import syncs_allowed
from ..._findings.non_finite import NonFiniteFinding
from ..._nan.finiteness import Level, level_of
from ..._nan.graph_nodes import Node, op_name
from ..._nan.loss_scale import Scalers
from ..._nan.nan_guard import NanGuard
from ..._nan.saved_tensors import Checkpoint, call_when_recomputed, data_tensors, stop_calling
from ..._torch.engine import Backward
from ..._torch.private.graph import custom_function_of, running_node
from ..._torch.private.state import in_backward
from ..._torch.unobserved import runs_unobserved
from .nan_hints import cause_of
from .origin import Origin, Step
from .origin_finding import make_finding
from .origin_search import OriginSearch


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
    """Call `begin` before backward, and `go_on` after it if `is_open` is still true. Then read `finding`.

    A checkpoint has saved nothing for us to read. To recompute it ourselves would run the program's code once more,
    with its collectives and batch norms. So the search waits until backward recomputes it anyway.
    """

    def __init__(self, step: Step, device: torch.device, guard: NanGuard) -> None:
        #: It stays None if the loss only overflowed by a GradScaler's scale.
        self.finding: NonFiniteFinding | None = None
        self._step = step
        self._guard = guard
        self._search: OriginSearch | None = None
        self._watched: set[Checkpoint] = set()
        #: The reentrant checkpoint that holds the origin. It will call backward on a graph of its own.
        self._reentrant: Node = None
        self._device = device

    @property
    def is_open(self) -> bool:
        return self._search is not None

    @_part_of_the_search
    def begin(self, output: Tensor, *, backward_follows: bool) -> None:
        search = self._search = OriginSearch(output)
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
        search = self._search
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
        elif may_wait and (reentrant := next(filter(_is_reentrant_checkpoint, origin.suspects), None)):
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
        self._search = self._reentrant = None


def _is_reentrant_checkpoint(node: Node) -> bool:
    """DeepSpeed and Megatron name theirs as torch does."""
    return custom_function_of(node) is not None and "Checkpoint" in op_name(node)


def _began_in_scaling(loss: Tensor, origin: Origin, scalers: Scalers) -> bool:
    """Return True if a scaled loss may have been finite until it was scaled."""
    if not origin.is_in_an_operation or origin.level is Level.NAN:
        return False
    node = origin.first_bad
    is_last = scalers.may_have_scaled(loss) and node in (loss.grad_fn, scalers.scaling_node(loss))
    is_scaling = is_last or any(scalers.scale_in(other) is not None for other in (node, *origin.suspects))
    return is_scaling and (node in origin.suspects or cause_of(origin) is None)
