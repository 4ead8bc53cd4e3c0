"""Puts a Python kernel before each guarded operator, at the dispatcher's BackendSelect key.

That key lies below autograd, autocast, vmap, modes and subclasses, so none of them sees the check.
Wrapping functions would miss early imports and break TorchScript and pickling, and overriding the
CUDA key would hold the GIL through torch's own kernel.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.overrides import has_torch_function

from .. import _state
from .._checks import message, recorded
from .._errors import OutOfRangeError
from .._settings import Settings
from .._state import GuardStatus
from . import callsite, check, operators
from .check import Caller
from .operators import Operator
from .private import (
    DisableTorchFunction,
    DispatchKey,
    backward_id,
    dispatch_library,
    has_kernel,
    hidden_from_dynamo,
    keys_after,
    keyset_identity,
    redispatcher,
)

_CPU, _CUDA, _OTHER = "cpu", "cuda", "other"
# By the kernel that would run next. Meta, lazy and XLA tensors have no values to read yet, and
# nested ones come back as dense calls.
_ROUTES = {
    **dict.fromkeys(("CPU", "SparseCPU"), _CPU),
    **dict.fromkeys(("CUDA", "SparseCUDA"), _CUDA),
    **dict.fromkeys(("MPS", "XPU", "MTIA", "PrivateUse1"), _OTHER),
}
_BELOW = keys_after(DispatchKey.BackendSelect)
_identity = keyset_identity()
_routes: dict[object, tuple[Any, str | None]] = {}


class _Thread:
    inside = False  # a guarded call is running, and its own calls are covered
    covered: tuple[str, int, int] | None = None  # see Rule.followed_by


class _Local(threading.local):
    native_thread_seen = False

    def __init__(self) -> None:
        self.thread = _Thread()  # plain attributes are quicker than thread-local ones
        # Autograd's threads work only while a Python thread waits for them.
        if callsite.frames()[0] is None and backward_id() == -1:
            _Local.native_thread_seen = True


_local = _Local()
_hooks: dict[str, "_Hook"] = {}
_settings = Settings()
_use_kernel, _record = True, False


def _route(keys: Any) -> tuple[Any, str | None]:
    below = keys & _BELOW
    route = _routes[_identity(keys)] = below, _ROUTES.get(below.highestPriorityTypeId().name)
    return route


def _call_of(name: str) -> tuple[str, int, int]:
    user, _ = callsite.frames(own=3)
    return name, id(user), user.f_lasti if user else 0


def _before_accelerator(
    callers: Sequence[Caller], route: str, thread: _Thread, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> OutOfRangeError | None:
    if has_torch_function(args):  # reached from TorchScript or C++, past a subclass or a mode that must not see us
        with DisableTorchFunction():
            return _before_accelerator(callers, route, thread, args, kwargs)
    for caller in callers:
        if thread.covered:
            covered, thread.covered = thread.covered, None
            if covered[0] == caller.name and covered == _call_of(caller.name):
                return None
        if operands := caller.rule.read(args, kwargs):
            if route is _CUDA and (device := args[0].get_device()) >= 0:
                error = check.on_cuda(operands, device, caller, args, _use_kernel, _record)
            else:
                error = check.with_torch(operands, caller, args)
            if (follower := caller.rule.followed_by) and follower in _active_names and error is None:
                thread.covered = _call_of(follower)
            return error
    return None


def _before_cpu(caller: Caller, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OutOfRangeError | None:
    with DisableTorchFunction():
        return check.with_torch(caller.rule.read(args, kwargs, before_cpu=True), caller, args)


def _after_cpu(
    callers: Sequence[Caller], refusal: Exception, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> OutOfRangeError | None:
    for caller in callers:
        with DisableTorchFunction():
            finding = check.diagnose(caller.rule.read(args, kwargs), caller, args)
        if finding:
            # Only where torch raised one: an IndexError silently ends `for sample in dataset`.
            return message.to_error(finding, None, index_error=isinstance(refusal, IndexError))
    return None


class _Hook:
    """One operator's kernel. With no callers it lies dormant."""

    def __init__(self, op: Operator) -> None:
        if has_kernel(op.qualified, DispatchKey.BackendSelect):
            raise RuntimeError(f"another library already intercepts {op.qualified}")
        self.callers: tuple[Caller, ...] = ()
        namespace, _, name = op.qualified.partition("::")
        kernel = hidden_from_dynamo(self._kernel(redispatcher(op.overload)))
        self.library = dispatch_library("IMPL", namespace, "")
        self.library.impl(name, DispatchKey.BackendSelect, kernel, True)
        # Freeing the library unregisters, which must not happen at exit under a running thread.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.library))

    def remove(self) -> None:
        self.library.reset()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self.library))

    def _kernel(self, redispatch: Callable[..., Any]) -> Callable[..., Any]:
        def guarded_operator(keys: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            below, route = _routes.get(_identity(keys)) or _route(keys)
            callers, thread = self.callers, _local.thread
            # Backward only repeats what forward has checked.
            if not callers or route is None or thread.inside or backward_id() != -1:
                return redispatch(below, *args, **kwargs)
            thread.inside = True
            try:
                if route is not _CPU:
                    error = _before_accelerator(callers, route, thread, args, kwargs)
                elif callers[0].rule.before_cpu:
                    error = _before_cpu(callers[0], args, kwargs)
                else:
                    error = None
                if error is not None:
                    raise error
                try:
                    return redispatch(below, *args, **kwargs)
                except (IndexError, RuntimeError, ValueError) as refusal:
                    if route is _CPU and (error := _after_cpu(callers, refusal, args, kwargs)):
                        raise error from refusal
                    if route is _CUDA and _record and (fused := check.kernel()):
                        fused.withdraw(args[0].get_device())
                    raise
            finally:
                thread.inside, error = False, None  # error and traceback would keep each other's tensors

        return guarded_operator


_active_names: set[str] = set()


def _switch(wanted: Mapping[str, Operator]) -> None:
    global _active_names
    for qualified, op in wanted.items():
        if qualified not in _hooks:
            _hooks[qualified] = _Hook(op)
        _hooks[qualified].callers = tuple(Caller(op.name, rule, op.overload) for rule in op.rules)
    _active_names = {op.name for op in wanted.values()}
    unwanted = _hooks.keys() - wanted.keys()
    for qualified in unwanted:
        _hooks[qualified].callers = ()
    # A dormant kernel still costs time, but removing one that another thread is entering can segfault.
    if unwanted and _alone():
        for qualified in unwanted:
            _hooks.pop(qualified).remove()


def _alone() -> bool:
    """Whether no other thread can be on its way into a kernel. Only Linux can say so of native threads."""
    others = sys._current_frames().keys() - {threading.get_ident(), recorded.watcher and recorded.watcher.ident}
    if others or _local.thread.inside or backward_id() != -1 or _Local.native_thread_seen:
        return False
    try:  # torch's inter-op threads are named pt_thread_pool or PTThreadPool
        return not any(b"pool" in (task / "comm").read_bytes().lower() for task in Path("/proc/self/task").iterdir())
    except OSError:
        return False


def start(settings: Settings) -> None:
    global _settings, _use_kernel, _record
    _settings, _use_kernel, _record = settings, settings.kernel == "fused", settings.mode == "record"
    _switch(operators.in_groups(settings.checks))


def stop() -> None:
    _switch({})


def status() -> GuardStatus:
    waits = _record and (not _use_kernel or "kernel" in _state.failures)
    mode = "strict mode, since record mode needs the fused kernel" if waits else f"{_settings.mode} mode"
    return GuardStatus("active", f"{', '.join(_settings.checks)}; {mode}")
