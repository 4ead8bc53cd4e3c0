"""Guesses which operation's derivative made a bad gradient, from the operators in the graph alone."""

from collections.abc import Sequence

from torch import Tensor

from ..._nan.graph_nodes import Node, has_constant_operand, inputs_of, is_leaf, op_name
from ..._nan.op_kinds import BAD_DERIVATIVE_IF_DROPPED, DROPS_VALUES, SINGULAR_DERIVATIVE, is_whole_power

#: How many operations may lie between a bad value and the `where` that drops it.
_DROP_DISTANCE = 3

#: For a bad gradient that no other hint explains.
GRADIENT_HINT = (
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


def guess_gradient(nodes: Sequence[Node], spoiled: Sequence[Tensor]) -> tuple[list[Node], str]:
    """Return the operations whose gradient may have spoiled these parameters, and a hint. `nodes` are latest first."""
    dropped = {node for dropper in nodes if op_name(dropper) in DROPS_VALUES for node in _dropped_by(dropper)}
    # Each parameter has a bit, and each operation the bits of all the parameters before it.
    bits: dict[int, int] = {}
    before: dict[Node, int] = {}
    for node in reversed(nodes):
        before[node] = 0
        for source, _ in inputs_of(node):
            own = bits.setdefault(id(source.variable), 1 << len(bits)) if is_leaf(source) else before.get(source, 0)
            before[node] |= own
    bad = sum(bits.get(id(parameter), 0) for parameter in spoiled)
    risky = [node for node in nodes if node in dropped or _has_singular_derivative(node)]
    # relu and the like stop some NaNs, so not every parameter before the culprit need be bad.
    suspects = [node for node in risky if (before[node] & bad).bit_count() >= before[node].bit_count() / 2]
    # Clipping by norm spreads a NaN to all parameters, and then no suspect is before all the bad ones.
    suspects = [node for node in suspects if bad & ~before[node] == 0] or suspects
    if suspects and dropped.issuperset(suspects):
        return suspects, _DROPPED_HINT
    are_roots = suspects and all(op_name(node) in ("sqrt", "pow") for node in suspects)
    return suspects, _ROOT_HINT if are_roots else GRADIENT_HINT


def _has_singular_derivative(node: Node) -> bool:
    if op_name(node) not in SINGULAR_DERIVATIVE or is_whole_power(node):
        return False
    source = node.next_functions[0][0]
    return source is None or op_name(source) != "add" or not has_constant_operand(source)  # sqrt(x + 1e-8) is safe.


def _dropped_by(dropper: Node) -> list[Node]:
    dropped = []
    level = [dropper]
    for _ in range(_DROP_DISTANCE):
        level = [source for node in level for source, _ in inputs_of(node) if not is_leaf(source)]
        dropped += [node for node in level if op_name(node) in BAD_DERIVATIVE_IF_DROPPED]
    return dropped
