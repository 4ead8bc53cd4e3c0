"""Registers Python kernels with torch's dispatcher, and removes them when that is safe."""

import ctypes
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from .._guard import Guard, warn_once
from .._ranges import locator as callsite
from .._ranges.async_findings import Inbox
from .._ranges.ruled_operators import Operator
from .._torch_compat import dispatch_library, hidden_from_dynamo, in_backward


@dataclass(slots=True)
class ThreadState:
    #: A guarded call is running, and the calls that it makes are covered.
    inside: bool = False
    #: A call has gone on with its original indices, which autograd may have saved. Its inner calls get no copy.
    unmended: bool = False
    #: The operator that comes next with values that are known to be good, and the id of the frame that calls it.
    covered: tuple[str, int] | None = None


class Threads(threading.local):
    native_one_seen: ClassVar[list[bool]] = []

    def __init__(self) -> None:
        self.state = ThreadState()  # plain attributes are quicker than thread-local ones
        # Autograd's threads work only while a Python thread waits for them.
        if callsite.frames(sys._getframe())[0] is None and not in_backward():
            self.native_one_seen[:] = [True]


class Taken(Exception):
    """Another library has a kernel there."""


class Hook:
    """One operator's kernel at one dispatch key. With no checks it lies dormant."""

    def __init__(self, op: Operator, key: Any, threads: Threads) -> None:
        self.checks: Sequence[Any] = ()
        namespace, _, name = op.qualified.partition("::")
        kernel = hidden_from_dynamo(self.kernel(op, key, threads))
        self._library = dispatch_library("IMPL", namespace, "")
        self._library.impl(name, key, kernel, True)
        # Freeing the library unregisters, which must not happen at exit under a running thread.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._library))

    def kernel(self, op: Operator, key: Any, threads: Threads) -> Callable[..., Any]:
        raise NotImplementedError

    def assign(self, checks: Sequence[Any]) -> None:
        self.checks = checks

    def remove(self) -> None:
        self._library.reset()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._library))


#: A kind of hook, an operator and a dispatch key.
Spot = tuple[type[Hook], Operator, Any]


class Hooks:
    """Several guards may want the same spot, which holds one kernel."""

    def __init__(self, inbox: Inbox) -> None:
        self.threads = Threads()
        #: The operators that could not be hooked.
        self.taken: set[str] = set()
        self._inbox = inbox
        self._hooks: dict[Spot, Hook] = {}
        self._claims: dict[Guard, Mapping[Spot, Sequence[Any]]] = {}
        self._lock = threading.RLock()  # not the session's, since torch calls in while it holds a lock of its own

    def claim(self, guard: Guard, wanted: Mapping[Spot, Sequence[Any]]) -> None:
        """Replace the guard's checks."""
        with self._lock:
            self._claims[guard] = wanted
            for spot in wanted.keys() - self._hooks.keys():
                kind, op, key = spot
                try:
                    self._hooks[spot] = kind(op, key, self.threads)
                except Taken:
                    self.taken.add(op.qualified)
                    warn_once(f"gpuguard cannot check {op.qualified}, because another library already intercepts it.")
            for spot, hook in self._hooks.items():
                hook.assign([check for claims in self._claims.values() for check in claims.get(spot, ())])
            # A dormant kernel still costs time, but removing one that another thread is entering can segfault.
            if (dormant := [spot for spot, hook in self._hooks.items() if not hook.checks]) and self._alone():
                for spot in dormant:
                    self._hooks.pop(spot).remove()

    def _alone(self) -> bool:
        """Whether no other thread can be on its way into a kernel. Only Linux can say so of native threads."""
        watcher = self._inbox.watcher
        others = sys._current_frames().keys() - {threading.get_ident(), watcher and watcher.ident}
        if others or self.threads.state.inside or in_backward() or self.threads.native_one_seen:
            return False
        try:  # torch's inter-op threads are named pt_thread_pool or PTThreadPool
            return not any(
                b"pool" in (task / "comm").read_bytes().lower() for task in Path("/proc/self/task").iterdir()
            )
        except OSError:
            return False

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self.threads.native_one_seen.clear()
