"""Notes which line and which module made each autograd node, since torch does not."""

import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._guard import Guard
from .._torch.frames import SourceLine, is_users, line_at
from .._torch.private.autograd import MODULE_CALL, edges_of
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.torch_frames import find_callers
from . import node_hook
from .graph_nodes import Node, op_name
from .op_kinds import RESHAPES

_SITE = "gpuguard.site"
#: They are more than half of a typical graph, and no NaN begins in them.
_NOT_NOTED = RESHAPES.union("accumulate_grad t transpose permute expand split slice select neg relu gelu silu".split())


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


def site_at(frame: FrameType | None) -> NodeSite:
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


class SiteRecorder:
    """Notes sites while it is on. That slows a forward pass by a few microseconds for each operator."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.is_on = False
        #: It is told of each node while we note sites, with the frame that made it.
        self.listener: Callable[[Node, FrameType | None], None] | None = None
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
        try:  # contain_internal_errors() would double this function's cost.
            edges_of(node)
            if self.is_on and self.listener is not None:
                self.listener(node, sys._getframe().f_back)
            if self.is_on and op_name(node) not in _NOT_NOTED:
                node.metadata[_SITE] = site_at(sys._getframe().f_back)
        except Exception as error:
            self._guard.report_bug(error)
