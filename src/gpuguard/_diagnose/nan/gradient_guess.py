"""Guesses which operation's derivative made a bad gradient, from the operators in the graph alone, and why."""

from collections.abc import Sequence

from torch import Tensor

from ..._nan.graph_nodes import Node, has_constant_operand, inputs_of, is_leaf, latest_first, op_name
from ..._nan.op_kinds import dropped_nodes, risky_nodes

_GRADIENT_HINT = (
    "Look for a root or an arc cosine at the end of its range, a NaN that where() or a mask hides from the loss but "
    "not from the gradient, a hand-written backward, or a learning rate that is too high."
)
_DROPPED_HINT = (
    "Leaving a bad value out of the loss with where() or a mask does not clear its gradient, since 0 times NaN is "
    "NaN. Mask the operands before this operation, and not its result."
)
_ROOT_HINT = (
    "A root has an infinite gradient at 0, as in the distance between two equal points. Use sqrt(x + 1e-12), or "
    "torch.linalg.vector_norm, whose gradient there is 0."
)
_ARC_HINT = "Its gradient is infinite at -1 and 1. Clamp the operand to (-1 + 1e-6, 1 - 1e-6)."
_HINTS = {"sqrt": _ROOT_HINT, "pow": _ROOT_HINT, "acos": _ARC_HINT, "asin": _ARC_HINT}


def gradient_hint(suspects: Sequence[Node], nodes: Sequence[Node]) -> str:
    if suspects and dropped_nodes(nodes).issuperset(suspects):
        return _DROPPED_HINT
    hints = {_HINTS.get(op_name(node), _GRADIENT_HINT) for node in suspects}
    return hints.pop() if len(hints) == 1 else _GRADIENT_HINT


def guess_gradient(nodes: Sequence[Node], spoiled: Sequence[Tensor]) -> list[Node]:
    """Return the operations whose gradient may have spoiled these parameters. `nodes` are latest first."""
    # Each parameter has a bit, and each operation the bits of all the parameters before it.
    bits: dict[int, int] = {}
    before: dict[Node, int] = {}
    for node in reversed(nodes):
        before[node] = 0
        for source, _ in inputs_of(node):
            own = bits.setdefault(id(source.variable), 1 << len(bits)) if is_leaf(source) else before.get(source, 0)
            before[node] |= own
    bad = sum(bits.get(id(parameter), 0) for parameter in spoiled)
    risky = latest_first(node for node in risky_nodes(nodes) if node in before and not _has_epsilon(node))
    # relu and the like stop some NaNs, so not every parameter before the culprit need be bad.
    suspects = [node for node in risky if (before[node] & bad).bit_count() >= before[node].bit_count() / 2]
    # Clipping by norm spreads a NaN to all parameters, and then no suspect is before all the bad ones.
    return [node for node in suspects if bad & ~before[node] == 0] or suspects


def _has_epsilon(node: Node) -> bool:
    """Return True if a constant was added to the operand that matters, as in `sqrt(x + 1e-8)`."""
    source = node.next_functions[-1 if op_name(node) == "div" else 0][0]
    return source is not None and op_name(source) == "add" and has_constant_operand(source)
