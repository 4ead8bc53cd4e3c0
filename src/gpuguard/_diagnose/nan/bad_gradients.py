"""Finds the operation whose derivative made a NaN, which leaves the loss finite until the optimizer has stepped."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from ..._nan.finiteness import FLOATS, Level, RowSums, is_plain, level_of, row_sums_of
from ..._nan.graph_nodes import Node, has_constant_operand, inputs_of, is_leaf, op_name
from ..._nan.op_kinds import BAD_DERIVATIVE_IF_DROPPED, DROPS_VALUES, SINGULAR_DERIVATIVE, is_whole_power
from ..._torch.private.autograd import norms_of
from ..._torch.private.dynamo import hidden_from_dynamo
from ..._torch.unobserved import unobserved
from .origin import Origin, OriginKind

#: How many operations may lie between a bad value and the `where` that drops it.
_DROP_DISTANCE = 3
#: A trace keeps the sums of every gradient until backward has ended, so each must be small.
_MOST_SUMS = 4096


def risky_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Return the operations that can give a bad gradient although the loss is finite and nothing overflows."""
    risky: dict[Node, None] = {}
    for node in nodes:
        op = op_name(node)
        if op in SINGULAR_DERIVATIVE and not is_whole_power(node):
            risky[node] = None
        elif op in DROPS_VALUES:
            risky |= dict.fromkeys(_dropped_by(node))
    return list(risky)


def has_dropped_values(node: Node, nodes: Sequence[Node]) -> bool:
    """Return True if the program leaves some of the operation's results out of the loss."""
    return any(node in _dropped_by(other) for other in nodes if op_name(other) in DROPS_VALUES)


def _dropped_by(dropper: Node) -> list[Node]:
    dropped = []
    level = [dropper]
    for _ in range(_DROP_DISTANCE):
        level = [source for node in level for source, _ in inputs_of(node) if not is_leaf(source)]
        dropped += [node for node in level if op_name(node) in BAD_DERIVATIVE_IF_DROPPED]
    return dropped


def guess_from_parameters(nodes: Sequence[Node], bad_parameters: Sequence[Tensor]) -> list[Node]:
    """Return the operations whose gradient could have spoiled these parameters in an earlier step of the same graph.

    Args:
        nodes: The graph's operations, latest first.
    """
    bits: dict[int, int] = {}
    reach: dict[Node, int] = {}
    for node in reversed(nodes):
        reach[node] = 0
        for source, _ in inputs_of(node):
            if is_leaf(source):
                reach[node] |= bits.setdefault(id(source.variable), 1 << len(bits))
            else:
                reach[node] |= reach.get(source, 0)
    spoiled = sum(bits.get(id(parameter), 0) for parameter in bad_parameters)
    # relu and the like stop some NaNs, so not every parameter before the culprit need be bad.
    suspects = [
        node
        for node in risky_nodes(nodes)
        if node in reach
        and not _has_epsilon(node)
        and (reach[node] & spoiled).bit_count() >= reach[node].bit_count() / 2
    ]
    # Clipping by norm spreads a NaN to all parameters, and then no suspect is before all the bad ones.
    return [node for node in suspects if spoiled & ~reach[node] == 0] or suspects


def _has_epsilon(node: Node) -> bool:
    """Return True if a constant was added to the operand that matters, as in `sqrt(x + 1e-8)`."""
    source = node.next_functions[-1 if op_name(node) == "div" else 0][0]
    return source is not None and op_name(source) == "add" and has_constant_operand(source)


def with_bad_gradient(leaves: Sequence[Tensor]) -> list[Tensor] | None:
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


class _Flow(NamedTuple):
    """The gradients that one node was given, and those that it gave to each of its edges."""

    given: list[RowSums | None]
    passed_on: list[RowSums | None]


class GradientTrace:
    """Notes the gradients that flow through some nodes in one backward. It syncs only when asked for the origin."""

    def __init__(self, nodes: Sequence[Node], contain_errors: Callable[[], AbstractContextManager[None]]) -> None:
        self._contain_errors = contain_errors
        self._nodes = list(nodes)
        self._flows: dict[int, _Flow] = {}
        self._hooks = [node.register_hook(functools.partial(self._note, i)) for i, node in enumerate(nodes)]

    @hidden_from_dynamo
    def _note(self, number: int, passed_on: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        with self._contain_errors(), unobserved():
            self._flows[number] = _Flow(_row_sums(given, most_sums=1), _row_sums(passed_on, _MOST_SUMS))

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def origin(self, bad_leaves: Sequence[Tensor]) -> Origin:
        """Return the operations that were given finite gradients, and whose bad ones reached these leaves."""
        flows = {self._nodes[number]: flow for number, flow in self._flows.items()}
        leaf_ids = set(map(id, bad_leaves))
        suspects = [
            node
            for node, flow in flows.items()
            if any(map(_level, flow.passed_on)) and not any(map(_level, flow.given)) and _reaches(node, leaf_ids, flows)
        ]
        level = max(level_of(leaf.grad) or Level.FINITE for leaf in bad_leaves if leaf.grad is not None)
        origin = Origin(OriginKind.GRADIENT, level, suspects, parameters=list(bad_leaves))
        if suspects:
            origin.row_sums = [sums for sums in flows[suspects[0]].passed_on if sums and _level(sums)][:1]
        return origin


def _row_sums(gradients: Sequence[Tensor | None], most_sums: int) -> list[RowSums | None]:
    return [None if gradient is None else row_sums_of(gradient, most_sums) for gradient in gradients]


def _level(sums: RowSums | None) -> Level:
    return (sums and level_of(sums.values)) or Level.FINITE


def _reaches(start: Node, leaf_ids: set[int], flows: dict[Node, _Flow]) -> bool:
    """Return True unless each way from the node to these leaves is known to have dropped the bad gradient."""
    seen = {start}
    waiting = [start]
    while waiting:
        node = waiting.pop()
        if is_leaf(node) and id(node.variable) in leaf_ids:
            return True
        for position, (source, _) in enumerate(node.next_functions):
            if source is None or source in seen or (node in flows and not _level(flows[node].passed_on[position])):
                continue
            seen.add(source)
            waiting.append(source)
    return False
