"""Follows bad values up the autograd graph from the loss, to the first operation whose operands are finite.

It must follow them from the loss, and not look for the first bad tensor: that would be the -inf of a mask, or a NaN
that the program drops. The graph holds only some values, so each step of the search crosses a region of operations
whose results are unknown. Where that matters, it runs them again.
"""

import torch
from torch import Tensor

from ..._nan.finiteness import Level, RowSums, row_sums_of
from ..._nan.graph_nodes import Edge, Node, dtype_of, inputs_of, is_leaf, is_parameter, op_name
from ..._nan.op_kinds import FILTERS, HARMLESS, has_unsaved_constant, is_mean_of_no_targets, is_singular
from ..._nan.saved_tensors import Checkpoint
from ..._torch.private.graph import creation_number, custom_function_of
from ..._torch.private.state import base_of
from .forward_values import ForwardValues, LimitReached
from .origin import Origin

#: How many of the first bad values are kept, to tell the batch's axis from a sequence's.
_MOST_ROW_SUMS = 8

_LIMIT = "The search reached its limit there, in time or in the number of operations."
_HIDDEN = "A checkpoint or a saved-tensor hook, as for offloading, holds the tensors that would say more."


class OriginSearch:
    """One search. It starts before backward, and may have to wait for backward to recompute a checkpoint."""

    def __init__(self, output: Tensor) -> None:
        self.values = ForwardValues(output)
        #: Set once the search is over.
        self.origin: Origin | None = None
        self._path = [self.values.root]
        self._turned_nan_in: Node = None

    def run(self, *, may_wait: bool, recomputed: Checkpoint = None) -> None:
        """Go as far as possible. With `may_wait`, stop short at a checkpoint that backward has yet to recompute."""
        try:
            if recomputed is not None:
                self.values.add_recomputed(recomputed)
            self.origin = self._climb(may_wait)
            if self.origin is None:  # Backward is about to free all this.
                self.values.read_now(self.values.nodes if recomputed is None else ())
                self._row_sums()
        except LimitReached:
            last = self._path[-1][0]
            self.origin = Origin(Level.NAN, [] if is_leaf(last) else [last], obstacle=_LIMIT)

    def _climb(self, may_wait: bool) -> Origin | None:
        values = self.values
        while not is_leaf(self._path[-1][0]):
            edge = self._path[-1]
            level = self._level(edge)
            # It is NaN whatever it gets, and its input may hold a mask's harmless -inf.
            if is_mean_of_no_targets(edge[0], values.saved(edge[0]).tensors):
                origin = self._origin([edge[0]])
                origin.row_sums.clear()
                return origin
            region, border = self._region(edge, past_assumptions=False)
            earlier = self._worst(border, level)
            is_plain_step = earlier is not None and values.level(earlier) is level
            if not is_plain_step and may_wait and any(node in values.checkpoints for node in region):
                return None
            may_drop_values = any(op_name(node) in FILTERS for node in region[:-1])
            # A region with hidden tensors could be most of the model, and little of it could be run again.
            if not is_plain_step or (may_drop_values and values.hidden.isdisjoint(region)):
                values.recompute(region)
                region, border = self._region(edge, past_assumptions=False)
                earlier = self._worst(border, level)
            constant = self._worst_constant(region)
            if constant is not None and (earlier is None or constant[2] > self._level(earlier)):
                return self._blame_constant(*constant)
            if earlier is None:
                return self._blame(self._region(edge, past_assumptions=True)[0])
            if self._level(earlier) < level:
                # The operation that made a NaN of the infinity is known only if no other here could have.
                able = [node for node in region if "softmax" in op_name(node) or _can_overflow(node)]
                self._turned_nan_in = able[0] if len(able) == 1 else None
            self._path.append(earlier)
        return self._blame_leaf(self._path[-1][0].variable)

    def _level(self, edge: Edge) -> Level:
        """Return the level of a value that is known to be bad."""
        return self.values.level(edge) or Level.NAN

    def _region(self, edge: Edge, *, past_assumptions: bool) -> tuple[list[Node], list[Edge]]:
        """Return a bad value's operation and the unknown ones before it, in their order, and the values that feed them.

        With `past_assumptions`, include the operations that are finite unless a forgotten constant was not.
        """
        values = self.values
        nodes = {edge[0]: None}
        border: dict[Edge, None] = {}
        waiting = [edge[0]]
        while waiting:
            values.check_time()
            if waiting[-1] not in values.in_reach:
                raise LimitReached
            for operand in inputs_of(waiting.pop()):
                source = operand[0]
                if is_leaf(source) or values.level(operand) is not None:
                    border[operand] = None
                elif source not in nodes and (past_assumptions or source not in values.inexact):
                    nodes[source] = None
                    waiting.append(source)
        return sorted(nodes, key=creation_number), list(border)

    def _worst(self, border: list[Edge], level: Level) -> Edge | None:
        """Return the earliest of the worst values that could have caused one of this level."""
        bad = [edge for edge in border if Level.FINITE < (self.values.level(edge) or Level.FINITE) <= level]
        return min(bad, key=lambda edge: (-self._level(edge), creation_number(edge[0])), default=None)

    def _worst_constant(self, region: list[Node]) -> tuple[Node, str, Level] | None:
        # What a custom Function saves may be its own intermediate results.
        builtin = [node for node in region if custom_function_of(node) is None]
        constants = [(node, *item) for node in builtin for item in self.values.bad_constants(node).items()]
        return max(constants, key=lambda constant: constant[2], default=None)

    # The ways in which a search ends.

    def _origin(self, suspects: list[Node]) -> Origin:
        origin = Origin(self._level(self._path[-1]), suspects, first_bad=self._path[-1][0], row_sums=self._row_sums())
        origin.operands = self.values.saved(suspects[0]).tensors if suspects else {}
        origin.turned_nan_in = self._turned_nan_in
        return origin

    def _row_sums(self) -> list[RowSums]:
        all_sums = (self.values.row_sums(edge) for edge in reversed(self._path[-_MOST_ROW_SUMS:]))
        return [sums for sums in all_sums if sums is not None and sums.values.dim()]

    def _blame_leaf(self, leaf: Tensor) -> Origin:
        origin = self._origin([])
        if not is_parameter(leaf):
            origin.suspects = [node for node in self.values.nodes if self._path[-1] in node.next_functions][-1:]
            origin.bad_operand = "input"
            return origin
        edges = {edge: None for node in reversed(self.values.nodes) for edge in inputs_of(node) if is_leaf(edge[0])}
        others = [edge[0].variable for edge in edges if edge != self._path[-1] and self.values.level(edge)]
        origin.parameters = [leaf, *filter(is_parameter, others)]
        return origin

    def _blame_constant(self, node: Node, name: str, level: Level) -> Origin:
        origin = self._origin([node])
        origin.level = level
        origin.bad_operand = name
        constant = origin.operands.get(name)
        if constant is None:
            return origin
        base = base_of(constant)
        owner = constant if base is None else base
        if is_parameter(owner):
            origin.parameters = [owner]
        elif name != "mat2" and name != "weight" and (sums := row_sums_of(constant)) and sums.values.dim():
            origin.row_sums.insert(0, sums)
        return origin

    def _blame(self, nodes: list[Node]) -> Origin:
        """Choose among operations whose known operands are all finite."""
        values = self.values
        first_bad = self._path[-1][0]
        if values.replayed_levels.get(first_bad) and not has_unsaved_constant(first_bad):
            nodes = [first_bad]
        ranks = {node: rank for node in nodes if (rank := self._rank(node)) is not None} or {first_bad: 0}
        best = min(ranks.values())
        origin = self._origin([node for node, rank in ranks.items() if rank == best])
        origin.unlikely = sorted((node for node, rank in ranks.items() if rank > best), key=ranks.__getitem__)
        if origin.level is Level.INFINITE and has_unsaved_constant(origin.suspects[0]):
            # Every sample may have its share of a mask's -inf. The bad one is that whose -inf went on to the loss.
            origin.row_sums = [sums for sums in origin.row_sums if len(sums.bad_rows()) < sums.shape[0]]
        if len(ranks) > 1 and not values.hidden.isdisjoint(nodes):
            origin.suspects, origin.unlikely, origin.obstacle = [first_bad], [], _HIDDEN
        origin.unread_parameters = [
            edge[0].variable
            for node in nodes
            for edge in inputs_of(node)
            if is_leaf(edge[0]) and values.level(edge) is None
        ]
        return origin

    def _rank(self, node: Node) -> int | None:
        """Return 0 for the likeliest kind of culprit, more for less likely ones, and None for an innocent operation."""
        is_cleared = self.values.replayed_levels.get(node) is Level.FINITE
        is_surely_cleared = is_cleared and node not in self.values.inexact
        # sqrt(x - 1) comes out finite with 0 in place of the 1, and that does not clear it.
        if is_singular(node, self.values.saved(node).tensors) and not is_surely_cleared:
            return 0
        if has_unsaved_constant(node):
            return 1
        # Nor does that clear a product in float16, which a constant of ordinary size can make overflow.
        if dtype_of(node) == torch.float16 and self._level(self._path[-1]) is Level.INFINITE:
            is_cleared = is_surely_cleared
        return 2 if _can_overflow(node) and not is_cleared else None


def _can_overflow(node: Node) -> bool:
    if op_name(node) != "to_copy":
        return op_name(node) not in HARMLESS
    dtype = dtype_of(node)
    source_dtype = dtype_of(inputs_of(node)[0][0])
    return dtype is None or source_dtype is None or dtype.itemsize < source_dtype.itemsize
