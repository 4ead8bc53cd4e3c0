"""Turns guards on and off.

A guard is a module with `start(settings)`, `stop()` and `status()`. `start` is called again whenever
the settings change, and `stop` must cope with a `start` that failed halfway.
"""

import functools
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType, TracebackType
from typing import Any, NamedTuple, Never, TypeVar, cast

import wrapt
from typing_extensions import Unpack

from . import _settings, _state
from ._settings import Arguments, Settings
from ._state import GuardStatus
from ._status import Status

Function = TypeVar("Function", bound=Callable[..., Any])


class _Guard(NamedTuple):
    module: str
    wanted: Callable[[Settings], object]
    when_off: str
    waits_for: str | None = None  # a module that the user's program must import first


_GUARDS = {
    "launch_blocking": _Guard("_explain.blocking", lambda s: s.launch_blocking, "launch_blocking=False"),
    "caches": _Guard("_caches", lambda s: s.caches, "caches=False"),
    "cupy": _Guard("_cupy", lambda s: "cupy" in s.caches, "'cupy' is not among the caches"),
    "checks": _Guard("_torch.intercept", lambda s: s.checks, "checks=()", "torch"),
    "kernel": _Guard("_cuda", lambda s: s.checks and s.kernel == "fused", "kernel='torch', or nothing is checked"),
    "compiled": _Guard(
        "_torch.compiled",
        lambda s: s.checks and s.compiled,
        "compiled code is unchecked; compiled=True checks it",
        "torch._inductor.compile_fx",
    ),
    "context": _Guard("_torch.context", lambda s: s.context, "context=False", "torch"),
    # These hooks also deliver what record mode and CUDA graphs find.
    "explain": _Guard("_explain.hooks", lambda s: s.explain or s.checks, "explain=False"),
}
_SCOPE_DEFAULTS = {"checks": _settings.CHECKS, "mode": "strict"}


class _Scope(NamedTuple):
    owner: "guard"
    overrides: dict[str, Any]
    without_install: Settings


_lock = threading.RLock()
_installed: Settings | None = None
_scopes: list[_Scope] = []
_started: dict[str, ModuleType] = {}  # the one record of what is applied
_imported: dict[str, bool] = {}  # the modules that have an import hook, and whether it has fired


def _in_force() -> Settings | None:
    if not _scopes:
        return _installed
    return (_installed or _scopes[-1].without_install)._replace(**_scopes[-1].overrides)


def _apply() -> None:
    _state.settings = settings = _in_force()
    for name, row in _GUARDS.items():
        try:
            if settings is None or not row.wanted(settings):
                _stop(name)
            elif name not in _state.failures and _is_imported(row.waits_for):
                _started[name] = importlib.import_module(f"{__package__}.{row.module}")
                _started[name].start(settings)
        except Exception as error:
            _state.fail(name, error)
            _stop(name)


def _stop(name: str) -> None:
    if module := _started.pop(name, None):
        module.stop()


def _is_imported(name: str | None) -> bool:
    def on_import(module: ModuleType) -> None:
        with _lock:
            _imported[module.__name__] = True
            _apply()

    if name is not None and name not in _imported:
        _imported[name] = False
        wrapt.register_post_import_hook(on_import, name)
    return name is None or _imported[name]


def _from_variables(arguments: dict[str, Any]) -> dict[str, Any]:
    return _settings.from_variables(name for name in Settings._fields if name not in arguments)


def install(**settings: Unpack[Arguments]) -> None:
    """Guard this process. A second call replaces the settings of the first."""
    global _installed
    arguments = _settings.from_arguments(settings)
    chosen = None if _settings.disabled() else Settings(**arguments, **_from_variables(arguments))
    with _lock:
        _installed = chosen
        _apply()


def uninstall() -> None:
    """Undo `install()`. Open `guard()` blocks stay in force, and caches stay where they are."""
    global _installed
    with _lock:
        _installed = None
        _apply()


class guard:
    """Guard a block or a function, by default with every check and in strict mode.

    Other settings come from `install()`. Scopes are process-wide, and the newest open one wins.
    """

    __module__ = "gpuguard"

    def __init__(self, *misplaced: Never, **settings: Unpack[Arguments]) -> None:
        if misplaced:
            raise TypeError("guard takes settings by name. As a decorator, write @gpuguard.guard().")
        self._arguments = _settings.from_arguments(settings)

    def __enter__(self) -> None:
        if _settings.disabled():
            return
        variables = _from_variables(self._arguments)
        defaults = {name: variables.get(name, value) for name, value in _SCOPE_DEFAULTS.items()}
        with _lock:
            _scopes.append(_Scope(self, defaults | self._arguments, Settings(**variables)))
            _apply()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and (hooks := _started.get("explain")):
            hooks.annotate(error)
        with _lock:
            if own := [index for index, scope in enumerate(_scopes) if scope.owner is self]:
                del _scopes[own[-1]]
                _apply()

    def __call__(self, function: Function) -> Function:
        if inspect.isclass(function) or inspect.isasyncgenfunction(function) or not callable(function):
            raise TypeError(f"guard() cannot decorate {function!r}. Use `with gpuguard.guard():` inside it.")

        def call(*args: Any, **kwargs: Any) -> Any:
            if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
                return function(*args, **kwargs)  # a scope cannot be part of a graph
            with self:
                return function(*args, **kwargs)

        call.__prepare_scriptable__ = lambda: function  # type: ignore[attr-defined]

        def generate(*args: Any, **kwargs: Any) -> Any:
            with self:
                return (yield from function(*args, **kwargs))

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait
        return cast(Function, functools.wraps(function)(wrapper))


def _guard_status(name: str, row: _Guard) -> GuardStatus:
    if name in _state.failures:
        return GuardStatus("failed", _state.failures[name])
    if _state.settings is None:
        return GuardStatus("off", "GPUGUARD_DISABLE is set" if _settings.disabled() else "not installed")
    if not row.wanted(_state.settings):
        return GuardStatus("off", row.when_off)
    if name not in _started:
        return GuardStatus("waiting", f"{row.waits_for} has not been imported")
    return cast(GuardStatus, _started[name].status())


def status() -> Status:
    """What each guard is doing and why, and where each cache is."""
    from . import _caches

    with _lock:
        return Status({name: _guard_status(name, row) for name, row in _GUARDS.items()}, _caches.statuses())


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)
