"""Has torch call us for each autograd node that a thread makes.

torch keeps these hooks in a stack for each thread, and a program's own `with node_creation_hook(...)` pops whichever
is on top. Ours comes and goes between steps, perhaps inside such a block. So while ours is there, it stays on top,
and the program's hooks are pushed and popped beneath it.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .._findings.journal import journal
from .._patch import Patches
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.graph import POP_NODE_HOOK, PUSH_NODE_HOOK, node_hooks_module
from .._torch.private.state import in_backward
from .graph_nodes import Node

Hook = Callable[[Node], None]


def has_node_hooks() -> bool:
    return hasattr(torch.autograd.graph, "node_creation_hook")


class _Pushed:
    """Our hook on one thread's stack. It leaves when the thread ends, since torch can deadlock if it has to free it."""

    def __init__(self, pop: Callable[[], None], threads_with_hook: set[int]) -> None:
        self._pop = pop
        self._thread: int | None = threading.get_ident()
        self._threads_with_hook = threads_with_hook
        threads_with_hook.add(self._thread)

    def pop(self, get_ident: Callable[[], int] = threading.get_ident) -> None:
        if get_ident() == self._thread:  # A forked child also frees what other threads left.
            self._threads_with_hook.discard(self._thread)
            self._thread = None
            self._pop()

    __del__ = pop


class NodeHook:
    """One hook, which each thread adds and removes for itself, outside of backward."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._push: Any = getattr(node_hooks_module, PUSH_NODE_HOOK, None)
        self._pop: Any = getattr(node_hooks_module, POP_NODE_HOOK, None)
        self._threads = threading.local()
        self._threads_with_hook: set[int] = set()
        self._patches = Patches()

    def _is_on_this_thread(self) -> bool:
        return hasattr(self._threads, "pushed")

    def add(self) -> None:
        if self._is_on_this_thread() or not has_node_hooks() or in_backward():
            return
        self._patches.replace(node_hooks_module, PUSH_NODE_HOOK, self._beneath_ours)
        self._patches.replace(node_hooks_module, POP_NODE_HOOK, self._beneath_ours)
        journal.at_exit(self.remove)
        self._push(self._hook)
        self._threads.pushed = _Pushed(self._pop, self._threads_with_hook)

    def remove(self) -> None:
        if not self._is_on_this_thread() or in_backward():  # Backward works on a copy of the stack.
            return
        vars(self._threads).pop("pushed").pop()
        if not self._threads_with_hook:
            self._patches.restore()
            journal.cancel_at_exit(self.remove)

    def _beneath_ours(self, change: Callable[..., None]) -> Callable[..., None]:
        @hidden_from_dynamo
        def change_beneath_ours(*hook: Hook) -> None:
            if not self._is_on_this_thread():
                return change(*hook)
            self._pop()
            try:
                return change(*hook)
            finally:
                self._push(self._hook)

        return change_beneath_ours
