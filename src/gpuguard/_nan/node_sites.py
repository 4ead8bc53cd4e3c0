"""Notes which line and which module made each autograd node, since torch does not."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._guard import Guard
from .._torch.frames import SourceLine, is_users, line_at
from .._torch.private.autograd import MODULE_CALL
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.state import in_backward
from .._torch.torch_frames import find_callers
from . import node_hook
from .graph_nodes import WEIGHT_VIEWS, Node, inputs_of, is_leaf, is_parameter, op_name
from .op_kinds import RESHAPES

_SITE = "gpuguard.site"
_FINGERPRINT = "gpuguard.fingerprint"
#: They are more than half of a typical graph, and no NaN begins in them.
_NOT_NOTED = RESHAPES.union("accumulate_grad t transpose permute expand split slice select neg relu gelu silu".split())
#: A program that stops training may go on making graphs for ever.
_MOST_NODES_TO_AWAIT = 1_000_000


class NodeSite(NamedTuple):
    """Where a node was made. It keeps no frame or module alive."""

    code: CodeType | None
    instruction: int
    users_code: CodeType | None
    users_instruction: int
    module: "weakref.ref[Any] | None"

    @property
    def line(self) -> SourceLine | None:
        """The innermost line outside torch."""
        return None if self.code is None else line_at(self.code, self.instruction)

    @property
    def caller(self) -> SourceLine | None:
        """The innermost line of the user's own code."""
        return None if self.users_code is None else line_at(self.users_code, self.users_instruction)

    def is_same_as(self, other: "NodeSite") -> bool:
        modules = [site.module and site.module() for site in (self, other)]
        return self.line == other.line and self.caller == other.caller and modules[0] is modules[1]


def site_of(node: Node) -> NodeSite | None:
    return node.metadata.get(_SITE)  # type: ignore[no-any-return]


def _site_at(frame: FrameType | None) -> NodeSite:
    """This runs for every operator with nan="raise", so it reads as little of the stack as it can."""
    module = None
    outer = frame
    while outer is not None and module is None:
        if outer.f_code.co_name == MODULE_CALL:
            module = weakref.ref(outer.f_locals["self"])
        outer = outer.f_back
    innermost, _ = find_callers(frame)
    if innermost is None:
        return NodeSite(None, 0, None, 0, module)
    users: FrameType | None = innermost
    while users is not None and not is_users(users.f_code.co_filename):
        users = users.f_back
    if users is None:
        return NodeSite(innermost.f_code, innermost.f_lasti, None, 0, module)
    return NodeSite(innermost.f_code, innermost.f_lasti, users.f_code, users.f_lasti, module)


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


class AwaitedSites:
    """Operations of a graph that was made without noting sites, which we look for in the forward passes to come."""

    def __init__(self, suspects: Sequence[Node], nodes: Sequence[Node]) -> None:
        """`nodes` are the graph's operations, latest first."""
        fingerprints: dict[Node, _Fingerprint] = {}
        twins = defaultdict(list)
        for node in reversed(nodes):
            fingerprints[node] = _fingerprint(node, fingerprints.get)
            twins[fingerprints[node].digest].append(node)
        # A model that runs twice in a step has two nodes with one fingerprint, so each is known by its turn.
        digests = [fingerprints[suspect].digest for suspect in suspects]
        self._turns = [(digest, twins[digest].index(node)) for digest, node in zip(digests, suspects, strict=True)]
        self._counts = {digest: len(twins[digest]) for digest in digests}
        self._seen: Mapping[int, list[NodeSite]] = {digest: [] for digest in digests}
        self._nodes_left = _MOST_NODES_TO_AWAIT
        #: One for each suspect, or None while it is unknown.
        self.sites: list[NodeSite | None] = [None] * len(suspects)

    def note(self, node: Node, frame: FrameType | None) -> None:
        if is_leaf(node) or in_backward() or self._nodes_left == 0:
            return
        self._nodes_left -= 1
        fingerprint = _fingerprint(node, lambda source: source.metadata.get(_FINGERPRINT))
        node.metadata[_FINGERPRINT] = fingerprint
        if fingerprint.digest in self._seen:
            self._seen[fingerprint.digest].append(_site_at(frame))

    def match(self) -> bool:
        """Take in the forward pass that has just ended, and return True if every site is known."""
        for i, (digest, turn) in enumerate(self._turns):
            seen = self._seen[digest]
            if len(seen) == self._counts[digest]:
                self.sites[i] = seen[turn]
            elif seen and all(site.is_same_as(seen[0]) for site in seen):
                self.sites[i] = seen[0]
        for seen in self._seen.values():
            seen.clear()
        return all(self.sites)


class SiteRecorder:
    """Notes sites while it is on. That slows a forward pass by a few microseconds for each operator."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.is_on = False
        self.awaited: AwaitedSites | None = None
        self._hook = node_hook.NodeHook(self._note) if node_hook.is_available() else None

    @property
    def is_available(self) -> bool:
        return self._hook is not None

    def switch(self, *, on: bool) -> None:
        """Start or stop noting. torch's hooks belong to threads, so each thread that trains must call this."""
        self.is_on = on
        if self._hook is None:
            return
        if on:
            self._hook.add()
        else:
            self._hook.remove()

    @hidden_from_dynamo
    def _note(self, node: Node) -> None:
        if not self.is_on:
            return
        try:  # contain_internal_errors() would double this function's cost.
            if self.awaited is not None:
                self.awaited.note(node, sys._getframe().f_back)
            if op_name(node) not in _NOT_NOTED:
                node.metadata[_SITE] = _site_at(sys._getframe().f_back)
        except Exception as error:
            self._guard.report_bug(error)
