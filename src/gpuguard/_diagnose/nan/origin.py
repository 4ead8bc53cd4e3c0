"""Where a search ended. It holds nodes and tensors, so it lives only until it has become a finding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..._findings.non_finite import NonFiniteFinding
from ..._nan.finiteness import Level, RowSums
from ..._nan.graph_nodes import Node, is_compiled, op_name
from ..._nan.losses import Loss, LossHistory
from ..._nan.op_kinds import has_unsaved_constant, is_singular
from ..._record.delivery import Delivery
from ..._text import printable
from ..._torch.ranks import rank, rank_number

#: More suspects than these are counted, and not listed.
MOST_SUSPECTS = 4


@dataclass
class Origin:
    """The value was in `parameters` already, or else came in with `bad_operand`, or else a suspect made it."""

    level: Level
    #: The operations that may have made the value or let it in. Several means that they are equally likely.
    suspects: list[Node] = field(default_factory=list)
    #: Operations that are less likely, but could not be cleared.
    unlikely: list[Node] = field(default_factory=list)
    #: What the first suspect saved.
    operands: dict[str, Tensor] = field(default_factory=dict)
    #: The name of the first suspect's argument that was bad already. It has no graph.
    bad_operand: str | None = None
    #: The operation that made the first bad value which the search saw.
    first_bad: Node = None
    #: The operation that later made a NaN of this infinity.
    turned_nan_in: Node = None
    #: The bad parameters, in the order of the forward pass.
    parameters: list[Tensor] = field(default_factory=list)
    #: Parameters that feed the suspects and cannot be read, as after FSDP has freed them.
    unread_parameters: list[Tensor] = field(default_factory=list)
    #: The first bad tensors that have rows, earliest first.
    row_sums: list[RowSums] = field(default_factory=list)
    #: Why the search could not look at everything before the suspects, as a hint. It is None if it could.
    obstacle: str | None = None

    @property
    def is_in_an_operation(self) -> bool:
        return not self.parameters and not self.bad_operand

    def can_only_overflow(self) -> bool:
        return not any(has_unsaved_constant(node) or is_singular(node, self.operands) for node in self.suspects)


class Step(NamedTuple):
    """What a finding needs besides the origin."""

    #: What is wrong, such as "the loss is NaN at step 12".
    problem: str
    loss: Loss
    history: LossHistory
    #: The recorded batches, newest first.
    deliveries: Sequence[Delivery]
    #: Whether the gradients of the steps before have been looked at, as with nan="raise".
    checks_gradients: bool
    #: The graph's operations, latest first.
    nodes: Sequence[Node] = ()
    #: Copies on the CPU of tensors that the graph took from outside.
    data: Sequence[Tensor] = ()

    def finding(self, began: str | None = None, **rows: Any) -> NonFiniteFinding:
        return NonFiniteFinding(self.problem, self.loss.step, began, rank=rank(), **rows)

    def received(self, way: str) -> NonFiniteFinding:
        """Return a finding of one line. Every rank but one may print it, and none of their samples is at fault."""
        began = f"Rank {rank_number()} probably only received it: {way}."
        return NonFiniteFinding(self.problem, self.loss.step, began)


def name_steps(steps: range) -> str:
    return f"step {steps[0]:,}" if len(steps) == 1 else f"steps {steps[0]:,} to {steps[-1]:,}"


def name_op(node: Node) -> str:
    return "compiled code" if is_compiled(node) else printable(op_name(node))


def name_ops(nodes: Sequence[Node]) -> str:
    """Return "log", "log or div", or "one of 3 calls of log"."""
    ops = list(dict.fromkeys(map(name_op, nodes)))
    if len(ops) == 1 and len(nodes) > 1:
        return f"one of {len(nodes):,} calls of {ops[0]}"
    rest = f" or {len(ops) - MOST_SUSPECTS:,} others" if len(ops) > MOST_SUSPECTS else ""
    return " or ".join(ops[:MOST_SUSPECTS]) + rest
