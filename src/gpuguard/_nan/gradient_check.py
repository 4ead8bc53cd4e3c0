"""Looks at the gradients of a backward pass whose loss is finite, and notes which derivative made a bad one."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._guard import Guard
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.graph import creation_number, norms_of
from .._torch.ranks import is_one_of_several
from .._torch.unobserved import runs_unobserved
from .finiteness import FLOATS, Level, RowSums, is_plain, level_of, row_sums_of
from .graph_nodes import Node, dtype_of, is_leaf, is_parameter, latest_first, op_name, walk
from .loss_scale import HOPELESS_SCALE
from .op_kinds import BAD_DERIVATIVE_IF_DROPPED, risky_nodes
from .saved_tensors import data_tensors

#: They are copied before a backward pass that is probably healthy.
_MOST_DATA_VALUES = 1 << 18
#: The sums of every traced gradient are kept until backward has ended, so each must be small.
_MOST_SUMS = 4096


class BadGradients(NamedTuple):
    step: int
    level: Level
    #: The graph's operations, latest first.
    nodes: list[Node]
    #: The operations that were given finite gradients, and whose bad ones reached a parameter.
    suspects: list[Node]
    #: The first suspect's bad gradient.
    row_sums: list[RowSums]
    #: Copies on the CPU of what the graph took from outside.
    data: list[Tensor]
    #: GradScaler's scale, if it has fallen so far that its overflows are no longer ordinary.
    scale: float | None
    #: Whether a bad gradient was seen in this rank's own backward pass, before any was averaged with other ranks'.
    is_own: bool


class _Flow(NamedTuple):
    """The gradients that one node was given, and those that it gave to each of its edges."""

    given: list[RowSums | None]
    passed_on: list[RowSums | None]


class GradientCheck:
    """The check of one backward pass. Make it before the engine runs, and call `remove_hooks` afterwards."""

    @runs_unobserved
    def __init__(self, loss: Tensor, step: int, guard: Guard, scale: float | None, *, trace_all: bool) -> None:
        """Hook the risky operations. `trace_all` hooks every one, which about triples a host-bound step."""
        self.step = step
        self.found_all_finite = False
        self._guard = guard
        self._scale = scale
        self._device = loss.device
        self._graph = walk(loss.grad_fn)
        self._traced = self._graph.nodes if trace_all else risky_nodes(self._graph.nodes)
        # Backward frees the labels by which the batch is recognised. We must not hold the tensors themselves, because
        # CUDA graph trees require each to die when it did in their recording.
        data = data_tensors(latest_first(self._graph.nodes), _MOST_DATA_VALUES) if self._traced else []
        self._data = [tensor.clone() for tensor in data]
        # Nearly any bad gradient flows on to the first operation, which so tells the rank at fault from the others.
        self._first = min(self._graph.nodes, key=creation_number) if is_one_of_several() else None
        if self._first is not None and self._first not in self._traced:
            self._traced = [*self._traced, self._first]
        self._flows: dict[int, _Flow] = {}
        self._hooks = [node.register_hook(functools.partial(self._note, i)) for i, node in enumerate(self._traced)]

    @hidden_from_dynamo
    def _note(self, number: int, passed_on: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        with self._guard.contain_internal_errors():
            self._flows[number] = _flow(given, passed_on)

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @runs_unobserved
    def result(self) -> BadGradients | None:
        """Return the bad gradients, unless there are none or a scaler is there to expect them."""
        with syncs_allowed(self._device):
            # An input may need a gradient that nobody uses, as it does for the sake of a reentrant checkpoint.
            bad_leaves = _with_bad_gradient(list(filter(is_parameter, self._graph.leaves)) or self._graph.leaves)
            if not bad_leaves:
                self.found_all_finite = bad_leaves is not None and self._graph.is_whole
                return None
            if self._scale is None and self._may_use_float16():
                return None
            flows = {self._traced[number]: flow for number, flow in self._flows.items()}
            makers = [
                n for n, flow in flows.items() if any(map(_level, flow.passed_on)) and not any(map(_level, flow.given))
            ]
            suspects = [node for node in makers if self._reaches(node, set(map(id, bad_leaves)), flows)]
            may_be_overflow = not any(op_name(node) in BAD_DERIVATIVE_IF_DROPPED for node in suspects)
            if self._scale is not None and self._scale > HOPELESS_SCALE and may_be_overflow:
                return None
            level = max(level_of(leaf.grad) or Level.FINITE for leaf in bad_leaves if leaf.grad is not None)
            row_sums = [sums for node in suspects[:1] for sums in flows[node].passed_on if sums and _level(sums)]
            data = [tensor.cpu() for tensor in self._data]
            is_own = bool(suspects) or (self._first in flows and any(map(_level, flows[self._first].passed_on)))
        nodes = latest_first(self._graph.nodes)
        return BadGradients(self.step, level, nodes, suspects, row_sums[:1], data, self._scale, is_own)

    def _may_use_float16(self) -> bool:
        """Return True if some gradient may be float16. Then a scaler that is not torch's may expect overflows."""
        casts = (node for node in self._graph.nodes if op_name(node) == "to_copy")
        if any(dtype_of(cast) in (torch.float16, None) for cast in casts):
            return True
        return any(leaf.dtype == torch.float16 for leaf in self._graph.leaves)

    def _reaches(self, start: Node, leaf_ids: set[int], flows: dict[Node, _Flow]) -> bool:
        """Return True unless each way from the node to these leaves is known to have dropped the bad gradient."""
        unseen = set(self._graph.nodes) - {start}
        waiting = [start]
        while waiting:
            node = waiting.pop()
            for position, (source, _) in enumerate(node.next_functions):
                if node in flows and not _level(flows[node].passed_on[position]):
                    continue
                if is_leaf(source) and id(source.variable) in leaf_ids:
                    return True
                if source in unseen:
                    unseen.remove(source)
                    waiting.append(source)
        return False


def _with_bad_gradient(leaves: Sequence[Tensor]) -> list[Tensor] | None:
    """Return the leaves whose gradient is not finite, or None if no gradient can be read, as under FSDP.

    If all are finite, this takes one sync for each GPU and dtype.
    """
    groups = defaultdict(list)
    for leaf in leaves:
        gradient = leaf.grad
        if type(gradient) is Tensor and gradient.dtype in FLOATS and gradient.layout == torch.strided:
            groups[gradient.device, gradient.dtype].append(gradient)
    if not groups:
        return None
    if all(math.isfinite(torch.stack(norms_of(gradients)).sum().item()) for gradients in groups.values()):
        return []
    # A norm may overflow where no single value does.
    return [leaf for leaf in leaves if leaf.grad is not None and is_plain(leaf.grad) and level_of(leaf.grad)]


@runs_unobserved
def _flow(given: Sequence[Tensor | None], passed_on: Sequence[Tensor | None]) -> _Flow:
    return _Flow(
        [None if gradient is None else row_sums_of(gradient, most_sums=1) for gradient in given],
        [None if gradient is None else row_sums_of(gradient, _MOST_SUMS) for gradient in passed_on],
    )


def _level(sums: RowSums | None) -> Level:
    return (sums and level_of(sums.values)) or Level.FINITE
