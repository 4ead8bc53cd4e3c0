"""Takes one bad loss from its search to its finding, which may need part of backward to have run."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._cuda.devices import syncs_allowed
from ..._findings.non_finite import NonFiniteFinding
from ..._guard import Guard
from ..._nan.finiteness import Level, level_of
from ..._nan.graph_nodes import Node, op_name
from ..._nan.loss_scale import scale_of
from ..._nan.node_sites import AwaitedSites
from ..._nan.saved_tensors import Checkpoint, call_when_recomputed, stop_calling
from ..._torch.private.autograd import custom_function_of, running_node
from ..._torch.unobserved import unobserved
from ..samples.step_batches import StepBatches
from .batch_rows import data_tensors
from .nan_hints import cause_of
from .origin import MOST_SUSPECTS, Graph, LastStep, Origin, OriginKind
from .origin_finding import make_finding
from .origin_search import OriginSearch

#: Enough for a batch of 128 images, if the loss has no labels to recognise it by.
_MOST_DATA_VALUES = 1 << 25


class Result(NamedTuple):
    finding: NonFiniteFinding
    #: Set if the suspects' lines are unknown, so that a later forward pass has to show them.
    awaited: AwaitedSites | None


def result_of(problem: str, origin: Origin, graph: Graph) -> Result:
    finding = make_finding(problem, origin, graph)
    suspects = origin.suspects[:MOST_SUSPECTS]
    lacks_lines = any(suspect.line is None for suspect in finding.suspects) and set(suspects) <= set(graph.nodes)
    return Result(finding, AwaitedSites(suspects, graph.nodes) if lacks_lines else None)


def graph_of(nodes: Sequence[Node], data: Sequence[Tensor], batches: StepBatches, last_step: LastStep) -> Graph:
    copies = [tensor.cpu() for tensor in data]
    return Graph(nodes, last_step, functools.partial(batches.find_sample, copies))


class Investigation:
    """Call `begin` before backward, and `end` after it if `is_open` was still true.

    A checkpoint has saved nothing for us to read. To recompute it ourselves would run the program's code once more,
    with its collectives and batch norms. So the search waits until backward recomputes it anyway.
    """

    def __init__(self, problem: str, guard: Guard, on_result: Callable[[Result], None]) -> None:
        self._problem = problem
        self._guard = guard
        self._on_result = on_result
        self._search: OriginSearch | None = None
        self._graph: Graph | None = None
        self._watched: set[Checkpoint] = set()
        #: The reentrant checkpoint that holds the origin. It will call backward on a graph of its own.
        self._reentrant: Node = None
        self._device = torch.device("cpu")

    @property
    def is_open(self) -> bool:
        return self._search is not None

    def begin(self, output: Tensor, batches: StepBatches, last_step: LastStep, *, backward_follows: bool) -> None:
        with self._working(output):
            search = self._search = OriginSearch(output)
            nodes = search.values.nodes
            self._graph = graph_of(nodes, data_tensors(nodes, _MOST_DATA_VALUES), batches, last_step)
            search.run(may_wait=backward_follows)
            if search.origin is not None and _is_a_scalers_overflow(output, search.origin):
                self._close()
            else:
                self._conclude_or_wait(may_wait=backward_follows)

    def enter_inner_backward(self, outputs: Sequence[object]) -> None:
        """Search the graph that a reentrant checkpoint has just rebuilt, if it is the one that we wait for."""
        if self._reentrant is None or running_node() is not self._reentrant or self._graph is None:
            return
        with unobserved():
            tensors = [output for output in outputs if isinstance(output, Tensor) and output.grad_fn is not None]
        if not tensors:
            return
        with self._working(tensors[0]):
            worst = max(tensors, key=lambda tensor: level_of(tensor) or Level.FINITE)
            if level_of(worst):
                self._reentrant = None
                self._search = OriginSearch(worst)
                self._graph = self._graph._replace(nodes=self._search.values.nodes)
                self._search.run(may_wait=True)
                self._conclude_or_wait(may_wait=True)

    def end(self) -> None:
        """Give what we have, if backward has not shown the rest."""
        search = self._search
        if search is None:
            return
        with self._working():
            if search.origin is None:
                search.values.resume()
                search.run(may_wait=False)
            self._conclude_or_wait(may_wait=False)

    def _after_recompute(self, checkpoint: Checkpoint) -> None:
        search = self._search
        if search is None or search.origin is not None:
            return
        with self._working():
            search.values.resume()
            search.run_after(checkpoint)
            self._conclude_or_wait(may_wait=True)

    def _conclude_or_wait(self, *, may_wait: bool) -> None:
        assert self._search is not None and self._graph is not None
        origin = self._search.origin
        if origin is None:
            for checkpoint in set(self._search.values.checkpoints.values()) - self._watched:
                self._watched.add(checkpoint)
                call_when_recomputed(checkpoint, functools.partial(self._after_recompute, checkpoint))
        elif may_wait and (reentrant := next(filter(_is_reentrant_checkpoint, origin.suspects), None)):
            self._reentrant = reentrant
            origin.operands = {}
        else:
            result = result_of(self._problem, origin, self._graph)
            self._close()
            self._on_result(result)
            return
        self._search.values.pause()

    @contextlib.contextmanager
    def _working(self, tensor: Tensor | None = None) -> Iterator[None]:
        """If we fail, the user must still hear of the bad loss."""
        if tensor is not None:
            self._device = tensor.device
        try:
            with unobserved(), syncs_allowed(self._device):
                yield
        except Exception as error:
            self._close()
            if not isinstance(error, torch.cuda.OutOfMemoryError):
                self._guard.report_bug(error)
            self._on_result(Result(NonFiniteFinding(self._problem, "The search for its origin failed."), None))
        except BaseException:
            self._close()
            raise

    def _close(self) -> None:
        for checkpoint in self._watched:
            stop_calling(checkpoint)
        self._watched.clear()
        self._search = self._graph = self._reentrant = None


def _is_reentrant_checkpoint(node: Node) -> bool:
    """DeepSpeed and Megatron name theirs as torch does."""
    return custom_function_of(node) is not None and "Checkpoint" in op_name(node)


def _is_a_scalers_overflow(loss: Tensor, origin: Origin) -> bool:
    """Return True if the loss may have been finite until it was scaled."""
    if origin.kind is not OriginKind.OPERATION or origin.level is Level.NAN or scale_of(loss) is None:
        return False
    return origin.first_bad is loss.grad_fn and (loss.grad_fn in origin.suspects or cause_of(origin) is None)
