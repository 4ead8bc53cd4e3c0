"""Where a search ended. It holds nodes and tensors, so it lives only until it has become a finding."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..._findings.sample import Sample
from ..._nan.finiteness import Level, RowSums
from ..._nan.graph_nodes import Node, op_name
from ..._text import printable
from .batch_rows import Rows

#: More suspects than these are counted, and not listed.
MOST_SUSPECTS = 4


class OriginKind(enum.Enum):
    OPERATION = "an operation made it from finite operands"
    DATA = "it came in with an operand that needs no gradient, or with a leaf that is no parameter"
    PARAMETER = "a parameter or a buffer held it already"
    GRADIENT = "an operation's derivative made it, during backward"


@dataclass
class Origin:
    kind: OriginKind
    level: Level
    #: The operations that may have made the value or let it in. Several means that they are equally likely.
    suspects: list[Node] = field(default_factory=list)
    #: Operations that are less likely, but could not be cleared.
    unlikely: list[Node] = field(default_factory=list)
    #: What the first suspect saved.
    operands: dict[str, Tensor] = field(default_factory=dict)
    #: The name of the first suspect's argument that was bad already.
    bad_operand: str | None = None
    #: The operation that made the first bad value which the search saw.
    first_bad: Node = None
    #: The operation that later made a NaN of this infinity.
    turned_nan_in: Node = None
    #: The bad parameters, in the order of the forward pass.
    parameters: list[Tensor] = field(default_factory=list)
    #: Parameters that feed the suspects and cannot be read, as after FSDP has freed them.
    unread_parameters: list[Tensor] = field(default_factory=list)
    #: The first bad values, earliest first.
    row_sums: list[RowSums] = field(default_factory=list)
    #: Whether the program drops some of the first suspect's values before the loss.
    drops_values: bool = False
    #: Set if the search could not look at everything before the suspects.
    ran_out_of_time: bool = False
    has_hidden_tensors: bool = False

    @property
    def is_complete(self) -> bool:
        return not (self.ran_out_of_time or self.has_hidden_tensors)


class LastStep(enum.Enum):
    """What is known of the step before, which says how a parameter can have gone bad."""

    NONE = enum.auto()
    LOSS_WAS_FINITE = enum.auto()
    GRADIENTS_WERE_FINITE = enum.auto()
    AN_EARLIER_LOSS_WAS_BAD = enum.auto()


class Graph(NamedTuple):
    """What a finding needs besides the origin."""

    #: The operations, latest first.
    nodes: Sequence[Node]
    last_step: LastStep
    #: Names the samples, given a function from the batch's size to the bad rows, and whether data brought a NaN.
    find_sample: Callable[[Callable[[int], Rows | None], bool], Sample | None]


def name_ops(nodes: Sequence[Node]) -> str:
    """Return "log", "log or div", or "one of 3 calls of log"."""
    ops = list(dict.fromkeys(printable(op_name(node)) for node in nodes))
    if len(ops) == 1 and len(nodes) > 1:
        return f"one of {len(nodes):,} calls of {ops[0]}"
    rest = f" or {len(ops) - MOST_SUSPECTS:,} others" if len(ops) > MOST_SUSPECTS else ""
    return " or ".join(ops[:MOST_SUSPECTS]) + rest
