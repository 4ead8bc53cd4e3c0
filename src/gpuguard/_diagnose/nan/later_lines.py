"""Looks for a finding's operations in the forward passes that follow, since a graph does not know its lines.

An operation is recognised by its operator and by the parameters before it. Another branch of the program may have one
that looks the same. So such a line is only ever shown as a guess, and each line that a later pass shows is given.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple

from ..._findings.non_finite import NonFiniteFinding
from ..._nan.graph_nodes import WEIGHT_VIEWS, Node, inputs_of, is_leaf, is_parameter, op_name
from ..._nan.node_sites import NodeSite, site_at
from ..._torch.private.state import in_backward
from .module_tree import ModuleTree

_FINGERPRINT = "gpuguard.fingerprint"
#: A GAN, a mixture of experts or a job with several tasks does not run the same operations at every step.
_PASSES_TO_WATCH = 8
#: A program that stops training may go on making graphs for ever.
_MOST_NODES_TO_WATCH = 1_000_000


class _Fingerprint(NamedTuple):
    """Identifies an operation across steps, by the operations that lead to it from the nearest parameters."""

    digest: int
    is_weight: bool


def _fingerprint(node: Node, known: Callable[[Node], _Fingerprint | None]) -> _Fingerprint:
    operands = []
    for source, _ in inputs_of(node):
        if is_leaf(source) and is_parameter(source.variable):
            operands.append(_Fingerprint(id(source.variable), is_weight=True))
        else:
            operands.append(known(source) or _Fingerprint(0, is_weight=False))
    weights = [operand for operand in operands if operand.is_weight]
    op = op_name(node)
    return _Fingerprint(hash((op, *(weights or operands))), is_weight=bool(weights) and op in WEIGHT_VIEWS)


class LaterLines:
    def __init__(self, finding: NonFiniteFinding, suspects: Sequence[Node], nodes: Sequence[Node]) -> None:
        """`suspects` are the nodes of the finding's suspects, and `nodes` the graph's operations, latest first."""
        self._finding = finding
        fingerprints: dict[Node, _Fingerprint] = {}
        twins = defaultdict(list)
        for node in reversed(nodes):
            fingerprints[node] = _fingerprint(node, fingerprints.get)
            twins[fingerprints[node].digest].append(node)
        # A model that runs twice in a step has two nodes with one fingerprint, so each is known by its turn.
        digests = [fingerprints[suspect].digest for suspect in suspects]
        self._turns = [(digest, twins[digest].index(node)) for digest, node in zip(digests, suspects, strict=True)]
        self._counts = {digest: len(twins[digest]) for digest in digests}
        self._seen: dict[int, list[NodeSite]] = {digest: [] for digest in digests}
        self._shown: set[tuple[int, object, object]] = set()
        self._nodes_left = _MOST_NODES_TO_WATCH
        self.passes_left = _PASSES_TO_WATCH

    def note(self, node: Node, frame: FrameType | None) -> None:
        if is_leaf(node) or in_backward() or self._nodes_left == 0:
            return
        self._nodes_left -= 1
        fingerprint = _fingerprint(node, lambda source: source.metadata.get(_FINGERPRINT))
        node.metadata[_FINGERPRINT] = fingerprint
        if fingerprint.digest in self._seen:
            self._seen[fingerprint.digest].append(site_at(node, frame))

    def end_pass(self) -> str | None:
        """Take in the forward pass that has just ended, and return a message if it has shown a new line."""
        self.passes_left -= 1
        sites = [self._site(digest, turn) for digest, turn in self._turns]
        for seen in self._seen.values():
            seen.clear()
        lines = {(number, site.line, site.caller) for number, site in enumerate(sites) if site and site.line}
        if lines <= self._shown:
            return None
        is_first = {number for number, *_ in lines - self._shown}.isdisjoint(number for number, *_ in self._shown)
        self._shown |= lines
        suspects = tuple(map(ModuleTree().with_site, self._finding.suspects, sites))
        return self._finding._replace(suspects=suspects).follow_up(is_first=is_first)

    def _site(self, digest: int, turn: int) -> NodeSite | None:
        seen = self._seen[digest]
        if len(seen) == self._counts[digest]:
            return seen[turn]
        return seen[0] if len({(site.line, site.caller) for site in seen}) == 1 else None
