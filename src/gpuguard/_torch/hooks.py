"""Registers Python kernels with torch's dispatcher, and removes them when that is safe."""

import atexit
import ctypes
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from .._fork import never_free
from .._guard import WATCHER_THREAD, Guard, warn_once
from .._signals import pass_on_signal
from .private.dispatcher import CAN_HOLD_KERNELS, FALLTHROUGH, Operator, dispatch_library, existing_kernel, has_kernel
from .private.dynamo import hidden_from_dynamo
from .private.state import in_backward
from .torch_frames import find_callers

# At exit, a native thread gets this long to take the GIL, and at most this long to finish the operator that it is in.
_PAUSE_SECONDS = 0.01
_LONGEST_WAIT_SECONDS = 5


@dataclass(slots=True)
class ThreadState:
    """What the hooks that run on one thread tell each other."""

    #: True while a hooked operator runs. The operators that it calls in turn are covered by its check.
    inside_hook: bool = False
    #: True while an outer call, such as one under torch.func.grad, runs on the user's original indices. Autograd may
    #: have saved those, so nested calls must raise on a bad value instead of replacing it: backward would read it.
    original_may_be_saved: bool = False


class Threads(threading.local):
    """Gives each thread its own `state`. An attribute of that is quicker to read than a thread-local one."""

    #: The threads without Python frames that have entered a hook, such as those of TorchScript's `fork`.
    native: ClassVar[set[int]] = set()

    def __init__(self) -> None:
        self.state = ThreadState()
        caller, _ = find_callers(sys._getframe())
        # Autograd's threads do not count, because they work only while a Python thread waits for them.
        if caller is None and not in_backward():
            self.native.add(threading.get_ident())


class Hook:
    """One operator's kernel at one dispatch key. While it has no checks, it only passes calls on."""

    #: Whether its kernel calls the one that it replaces. If not, it must leave another library's kernel in place.
    calls_replaced_kernel = False

    def __init__(self, op: Operator, dispatch_key: Any, threads: Threads) -> None:
        self.checks: Sequence[Any] = ()
        self._op = op
        self._dispatch_key = dispatch_key
        kernel = hidden_from_dynamo(self.make_kernel(op, dispatch_key, threads))
        self._library = dispatch_library("IMPL", op.namespace, "")
        self._library.impl(op.name(), dispatch_key, kernel, True)  # True passes the call's dispatch keys to the kernel.
        # Freeing the library unregisters the kernel. That must not happen at exit, while a thread may still call it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._library))

    def make_kernel(self, op: Operator, dispatch_key: Any, threads: Threads) -> Callable[..., Any]:
        """Return the function to register. It takes the call's dispatch keys and then the operator's arguments."""
        raise NotImplementedError

    def set_checks(self, checks: Sequence[Any]) -> None:
        self.checks = checks

    def remove(self) -> None:
        self._library.reset()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._library))

    def bypass(self) -> list[Any]:
        """Send new calls past this hook, without freeing it under a thread that is waiting for the GIL inside it.

        Return the libraries to reset once all such threads have left.
        """
        if CAN_HOLD_KERNELS:
            never_free(existing_kernel(self._op, self._dispatch_key))
            self._library.reset()
            return []
        # A fallthrough at an Autograd key would skip autograd too, so it stays no longer than it must.
        cover = dispatch_library("IMPL", self._op.namespace, "")
        with warnings.catch_warnings(action="ignore"):  # torch warns when one kernel overrides another.
            cover.impl(self._op.name(), self._dispatch_key, FALLTHROUGH, False)
        return [self._library, cover]


class _AfterExitHandlers:
    """Calls a function after the last atexit handler, while other threads can still take the GIL.

    Python releases the handlers once it has run them all, and that frees this object.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        # A child of multiprocessing may release the handlers that it has inherited, without running them.
        self._has_run = False
        atexit.register(setattr, self, "_has_run", True)

    def __del__(self) -> None:
        if self._has_run:
            self._callback()


class HookKey(NamedTuple):
    hook_class: type[Hook]
    op: Operator
    dispatch_key: Any


class Hooks:
    """All registered hooks. Guards share them, because a dispatch key holds only one kernel for each operator."""

    def __init__(self) -> None:
        self.threads = Threads()
        #: The names of the operators that could not be hooked, because another library has done so.
        self.unavailable: set[str] = set()
        self._hooks: dict[HookKey, Hook] = {}
        self._checks_by_guard: dict[Guard, Mapping[HookKey, Sequence[Any]]] = {}
        # The session's lock would not do. When CUDA starts, torch calls us while it holds a lock of its own.
        self._lock = threading.RLock()
        _AfterExitHandlers(self._remove_at_exit)

    def set_checks(self, guard: Guard, checks: Mapping[HookKey, Sequence[Any]]) -> None:
        """Replace all of one guard's checks, and register or remove hooks to match. Each check has `release()`."""
        with self._lock:
            replaced = self._checks_by_guard.get(guard, {})
            self._checks_by_guard[guard] = checks
            for key in checks.keys() - self._hooks.keys():
                self._register(key)
            for key, hook in self._hooks.items():
                hook.set_checks([check for wanted in self._checks_by_guard.values() for check in wanted.get(key, ())])
            for old_checks in replaced.values():
                for check in old_checks:
                    check.release()
            # An inactive hook still costs time, but removing one while another thread enters it can segfault.
            inactive = [key for key, hook in self._hooks.items() if not hook.checks]
            if inactive and self._is_only_thread():
                for key in inactive:
                    self._hooks.pop(key).remove()

    def _register(self, key: HookKey) -> None:
        if key.hook_class.calls_replaced_kernel or not has_kernel(key.op.name(), key.dispatch_key):
            self._hooks[key] = key.hook_class(key.op, key.dispatch_key, self.threads)
        else:
            self.unavailable.add(key.op.name())
            warn_once(f"gpuguard cannot check {key.op.name()}, because another library already intercepts it.")

    def _is_only_thread(self) -> bool:
        """Return whether no call can be on its way into a hook. Only Linux can tell us that of native threads."""
        watchers = {thread.ident for thread in threading.enumerate() if thread.name == WATCHER_THREAD}
        other_threads = sys._current_frames().keys() - watchers - {threading.get_ident()}
        if other_threads or self.threads.native or self.threads.state.inside_hook or in_backward():
            return False
        try:
            names = [(task / "comm").read_bytes() for task in Path("/proc/self/task").iterdir()]
        except OSError as error:
            pass_on_signal(error)
            return False
        # torch calls its inter-op threads pt_thread_pool or PTThreadPool.
        return not any(b"pool" in name.lower() for name in names)

    def _remove_at_exit(self) -> None:
        """Python ends any thread that asks for the GIL from now on, so an extension's threads must meet no hook."""
        with self._lock:
            # Any other operator is written in Python, and torch may have deleted it by now.
            hooks = [self._hooks.pop(key) for key in list(self._hooks) if key.op.namespace == "aten"]
        if not hooks:
            return
        libraries = [library for hook in hooks for library in hook.bypass()]
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        time.sleep(_PAUSE_SECONDS)
        while self._has_native_caller() and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
        for library in libraries:
            library.reset()

    def _has_native_caller(self) -> bool:
        """Return whether a native thread is inside a hook, which is when it has a Python frame."""
        return bool(self.threads.native & sys._current_frames().keys() - {threading.get_ident()})

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self.threads.native.clear()
