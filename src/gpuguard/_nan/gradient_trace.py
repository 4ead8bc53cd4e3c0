"""Notes what a backward pass does to the gradients, to learn which operation's derivative made a bad one.

A hook on every operation would triple a host-bound step, so as a rule only the risky ones get one. A hook leaves sums
on the device, and adds no sync. They are read only if a parameter's gradient turns out bad.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from .._guard import Guard
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.graph import creation_number
from .._torch.ranks import is_one_of_several
from .._torch.unobserved import runs_unobserved
from .finiteness import RowSums, level_of, row_sums_of
from .graph_nodes import Node, is_leaf, op_name, own_parameter
from .op_kinds import STOPS_GRADIENTS, is_collective, risky_nodes

#: The sums of every traced gradient are kept until backward has ended, so each must be small.
_MOST_SUMS = 4096


class Culprit(NamedTuple):
    node: Node
    #: The node of the operand whose gradient it spoiled, and that gradient.
    operand: Node
    row_sums: RowSums | None


class GradientTrace:
    """The hooks of one backward pass."""

    def __init__(self, nodes: Sequence[Node], guard: Guard, *, hooks_all: bool) -> None:
        self._guard = guard
        self._nodes = set(nodes)
        risky = risky_nodes(nodes)
        # relu and the like may stop a bad gradient before it gets to a parameter, as in `x.relu().sqrt()`.
        on_the_way = self._follow(list(risky), lambda node, _: node in risky or own_parameter(node) is None)
        traced = self._nodes if hooks_all else {*risky, *(n for n in on_the_way if op_name(n) in STOPS_GRADIENTS)}
        # Nearly any bad gradient flows on to the first operation, which so tells the rank at fault from the others.
        self._first = min(nodes, key=creation_number) if is_one_of_several() else None
        #: For each operation that has run, the gradients that it was given, and those that it gave to its operands.
        self._given: dict[Node, list[RowSums | None]] = {}
        self._passed_on: dict[Node, list[RowSums | None]] = {}
        hooked = traced if self._first is None else {*traced, self._first}
        self.hooks = [node.register_hook(functools.partial(self._note, node)) for node in hooked]

    @hidden_from_dynamo
    @runs_unobserved
    def _note(self, node: Node, passed_on: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        with self._guard.contain_internal_errors():
            self._given[node] = [None if grad is None else row_sums_of(grad, 1) for grad in given]
            self._passed_on[node] = [None if grad is None else row_sums_of(grad, _MOST_SUMS) for grad in passed_on]

    def culprits(self, spoiled: Sequence[Tensor]) -> list[Culprit]:
        """Return the operations that were given finite gradients, and whose bad ones reached one of these leaves."""
        ids = set(map(id, spoiled))
        culprits = []
        for node, passed_on in self._passed_on.items():
            bad = [(edge[0], sums) for edge, sums in zip(node.next_functions, passed_on, strict=True) if _is_bad(sums)]
            if bad and not any(map(_is_bad, self._given[node])) and not is_collective(node):
                reached = self._follow([node], self._may_pass_on_bad)
                if any(is_leaf(other) and id(other.variable) in ids for other in reached):
                    culprits.append(Culprit(node, *bad[0]))
        return culprits

    def has_reached_the_start(self) -> bool:
        """Return True if a gradient was bad in this rank's own pass, before any was averaged with other ranks'."""
        return any(map(_is_bad, self._passed_on.get(self._first, ())))

    def _may_pass_on_bad(self, node: Node, position: int) -> bool:
        return node not in self._passed_on or _is_bad(self._passed_on[node][position])

    def _follow(self, starts: list[Node], may_pass: Callable[[Node, int], bool]) -> Iterator[Node]:
        """Yield the operations and leaves that a gradient gets to from the starts, the nearest first."""
        seen = {None, *starts}
        for node in starts:
            for position, (source, _) in enumerate(node.next_functions if node in self._nodes else ()):
                if source not in seen and may_pass(node, position):
                    seen.add(source)
                    starts.append(source)
                    yield source


def _is_bad(sums: RowSums | None) -> bool:
    return sums is not None and bool(level_of(sums.values))
