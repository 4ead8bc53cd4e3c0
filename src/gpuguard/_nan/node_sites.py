"""Notes which line and which module made each autograd node, since torch does not."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from .._guard import Guard
from .._torch.frames import SourceLine, caller_of, line_of
from .._torch.private.autograd import MODULE_CALL, edges_of
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.graph import is_from_dynamo
from .._torch.torch_frames import find_callers
from .graph_nodes import Node, is_compiled, op_name
from .node_hook import NodeHook
from .op_kinds import RESHAPES

Listener = Callable[[Node, FrameType | None], None]

_SITE = "gpuguard.site"
#: They are more than half of a typical graph, and no NaN begins in them.
_NOT_NOTED = RESHAPES.union("accumulate_grad t transpose permute expand split slice select neg relu gelu silu".split())


class NodeSite(NamedTuple):
    """Where a node was made. It keeps no frame or module alive."""

    #: The innermost line outside torch, and that of the user's own code.
    line: SourceLine | None
    caller: SourceLine | None
    module: "weakref.ref[Any] | None"


def site_of(node: Node) -> NodeSite | None:
    return node.metadata.get(_SITE)  # type: ignore[no-any-return]


def site_at(node: Node, frame: FrameType | None) -> NodeSite:
    """This runs for every operator with nan="raise", so it reads as little of the stack as it can."""
    outer = frame
    while outer is not None and outer.f_code.co_name != MODULE_CALL:
        outer = outer.f_back
    module = None if outer is None else weakref.ref(outer.f_locals["self"])
    innermost, _ = find_callers(frame)
    line, caller = line_of(innermost), caller_of(innermost)
    if innermost and line and is_compiled(node) and is_from_dynamo(innermost.f_code):
        # Dynamo's code has the line of no statement in particular, so only the function can be named.
        start = line._replace(lineno=innermost.f_code.co_firstlineno)
        return NodeSite(start, start if caller == line else caller, module)
    return NodeSite(line, caller, module)


class SiteRecorder(NodeHook):
    """Notes sites while it is on. That slows a forward pass by a few microseconds for each operator."""

    def __init__(self, guard: Guard) -> None:
        super().__init__(self._note)
        self._guard = guard
        self._is_on = False
        self._listener: Listener | None = None
        self._steps_left = 0

    def listen(self, steps: int, listener: Listener | None = None) -> None:
        """Note the sites of the next steps, and tell a listener of each node, with the frame that made it."""
        self._steps_left = steps
        self._listener = listener
        if steps:
            self._is_on = True
            self.add()

    def next_step(self, *, always: bool) -> None:
        """Start or stop noting. torch's hooks belong to threads, so each thread that trains must call this."""
        self._steps_left -= 1
        if self._steps_left <= 0:
            self._listener = None
        self._is_on = always or self._steps_left > 0
        if self._is_on:
            self.add()
        else:
            self.remove()

    @hidden_from_dynamo
    def _note(self, node: Node) -> None:
        try:  # contain_internal_errors() would double this function's cost.
            edges_of(node)
            if listener := self._listener:
                listener(node, sys._getframe().f_back)
            if self._is_on and op_name(node) not in _NOT_NOTED:
                node.metadata[_SITE] = site_at(node, sys._getframe().f_back)
        except Exception as error:
            self._guard.report_bug(error)
