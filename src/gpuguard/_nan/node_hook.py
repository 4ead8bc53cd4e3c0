"""Notes which line and which module made each autograd node, since torch does not.

torch keeps its hooks for new nodes in a stack for each thread, and a program's own `with node_creation_hook(...)` pops
whichever is on top. Ours comes and goes between steps, perhaps inside such a block. So while ours is there, it stays on
top, and the program's hooks are pushed and popped beneath it.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from .._findings.journal import journal
from .._guard import Guard
from .._patch import Patches
from .._torch.frames import SourceLine, caller_of, line_of
from .._torch.private.autograd import MODULE_CALL, edges_of
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.graph import POP_NODE_HOOK, PUSH_NODE_HOOK, is_from_dynamo, node_hooks_module
from .._torch.private.state import in_backward
from .._torch.torch_frames import find_callers
from .graph_nodes import Node, is_compiled, op_name
from .op_kinds import RESHAPES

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


def has_node_hooks() -> bool:
    return hasattr(torch.autograd.graph, "node_creation_hook")


class _Pushed:
    """Our hook on one thread's stack. It leaves when the thread ends, since torch can deadlock if it has to free it."""

    def __init__(self, pop: Callable[[], None]) -> None:
        self._pop = pop
        self._thread: int | None = threading.get_ident()

    def pop(self, get_ident: Callable[[], int] = threading.get_ident) -> None:
        if get_ident() == self._thread:  # A forked child also frees what other threads left.
            self._thread = None
            self._pop()

    __del__ = pop


class SiteRecorder:
    """Notes sites while it is on. That slows a forward pass by a few microseconds for each operator."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._is_on = False
        self._listener: Callable[[Node, FrameType | None], None] | None = None
        self._steps_left = 0
        self._push: Any = getattr(node_hooks_module, PUSH_NODE_HOOK, None)
        self._pop: Any = getattr(node_hooks_module, POP_NODE_HOOK, None)
        self._threads = threading.local()
        self._on_any_thread: weakref.WeakSet[_Pushed] = weakref.WeakSet()
        self._patches = Patches()

    def listen(self, steps: int, listener: Callable[[Node, FrameType | None], None] | None = None) -> None:
        """Note the sites of the next steps, and tell a listener of each node, with the frame that made it."""
        self._steps_left = steps
        self._listener = listener
        if steps:
            self._is_on = True
            self._add_hook()

    def next_step(self, *, always: bool) -> None:
        """Start or stop noting. torch's hooks belong to threads, so each thread that trains must call this."""
        self._steps_left -= 1
        if self._steps_left <= 0:
            self._listener = None
        self._is_on = always or self._steps_left > 0
        if self._is_on:
            self._add_hook()
        else:
            self._remove_hook()

    def _is_on_this_thread(self) -> bool:
        return hasattr(self._threads, "pushed")

    def _add_hook(self) -> None:
        """Each thread adds and removes the hook for itself, outside of backward."""
        if self._is_on_this_thread() or not has_node_hooks() or in_backward():
            return
        self._patches.replace(node_hooks_module, PUSH_NODE_HOOK, self._beneath_ours)
        self._patches.replace(node_hooks_module, POP_NODE_HOOK, self._beneath_ours)
        journal.at_exit(self._remove_hook)
        self._push(self._note)
        self._threads.pushed = _Pushed(self._pop)
        self._on_any_thread.add(self._threads.pushed)

    def _remove_hook(self) -> None:
        if not self._is_on_this_thread() or in_backward():  # Backward works on a copy of the stack.
            return
        vars(self._threads).pop("pushed").pop()
        if not self._on_any_thread:
            self._patches.restore()
            journal.cancel_at_exit(self._remove_hook)

    def _beneath_ours(self, change: Callable[..., None]) -> Callable[..., None]:
        @hidden_from_dynamo
        def change_beneath_ours(*hook: object) -> None:
            if not self._is_on_this_thread():
                return change(*hook)
            self._pop()
            try:
                return change(*hook)
            finally:
                self._push(self._note)

        return change_beneath_ours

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
