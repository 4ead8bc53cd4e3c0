"""Looks for a finding's operations in the forward passes that follow, since a graph does not know its lines.

An operation is recognised by its operator and by the parameters before it. Another branch of the program may have one
that looks the same. So such a line is only ever shown as a guess, and each line that a later pass shows is given.
It is printed at once, because that pass may never finish.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from types import FrameType

from ..._explain.markers import LATER_PASS, PREFIX
from ..._findings.format import format_message
from ..._findings.non_finite import NonFiniteFinding, SuspectOp
from ..._nan.graph_nodes import Node, inputs_of, is_leaf, op_name, own_parameter
from ..._nan.node_hook import site_at
from ..._stderr import write_to_stderr
from ..._torch.private.state import in_backward
from .module_tree import ModuleTree
from .origin import MOST_SUSPECTS

_FINGERPRINT = "gpuguard.fingerprint"
#: A program that stops training may go on making graphs for ever.
_MOST_NODES_TO_WATCH = 1_000_000


def _fingerprint(node: Node, known: Callable[[Node], int | None]) -> int:
    """Identify an operation across steps, by the operations that lead to it from the nearest parameters."""
    parameter = own_parameter(node)
    operands = [known(source) for source, _ in inputs_of(node)] if parameter is None else [id(parameter)]
    return hash((op_name(node), *operands))


def with_fingerprints(suspects: dict[Node, SuspectOp], nodes: Sequence[Node]) -> tuple[SuspectOp, ...]:
    """Give each suspect the number by which a later pass will know it. `nodes` are the graph's, latest first."""
    known: dict[Node, int | None] = {}
    for node in reversed(nodes):
        known[node] = _fingerprint(node, known.get)
    counts = Counter(known.values())
    found = ((suspect, known.get(node)) for node, suspect in suspects.items())
    return tuple(suspect._replace(fingerprint=own, has_twin=counts[own] > 1) for suspect, own in found)


class LaterLines:
    def __init__(self, finding: NonFiniteFinding) -> None:
        self._step = finding.step
        self._suspects = {suspect.fingerprint: suspect for suspect in finding.suspects}
        self._shown: dict[int, set[object]] = defaultdict(set)
        self._nodes_left = _MOST_NODES_TO_WATCH

    def note(self, node: Node, frame: FrameType | None) -> None:
        """Take in a node that has just been made, and print its line if it looks like a suspect."""
        if is_leaf(node) or in_backward() or self._nodes_left == 0:
            return
        self._nodes_left -= 1
        fingerprint = node.metadata[_FINGERPRINT] = _fingerprint(node, lambda source: source.metadata.get(_FINGERPRINT))
        if fingerprint not in self._suspects:
            return
        site = site_at(node, frame)
        shown = self._shown[fingerprint]
        if site.line and (site.line, site.caller) not in shown and len(shown) < MOST_SUSPECTS:
            suspect = ModuleTree().with_site(self._suspects[fingerprint], site)
            doubt = "may have too" if shown or suspect.has_twin else "probably did too"
            headline = f"a {LATER_PASS} ran the {suspect.op} above here, so step {self._step:,} {doubt}."
            write_to_stderr(PREFIX + format_message(headline, {"module": suspect.place, "where": suspect.where}))
            shown.add((site.line, site.caller))
