"""`install`, `uninstall`, `guard` and `status`."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, Never, TypeVar, cast

from typing_extensions import Unpack

from . import _settings
from ._session import session
from ._settings import Arguments
from ._status import Status

Function = TypeVar("Function", bound=Callable[..., Any])


def install(**settings: Unpack[Arguments]) -> None:
    """Guard this process. A second call replaces the settings of the first."""
    session.install(_settings.from_arguments(settings))


def uninstall() -> None:
    """Undo `install()`. Open `guard()` blocks stay in force, and caches stay where they are."""
    session.uninstall()


def status() -> Status:
    """What each guard is doing and why, and where each cache is."""
    return session.status()


def check_targets(targets: Any, num_classes: int, *, ignore_index: int | None = -100, name: object = None) -> None:
    """Raise OutOfRangeError unless each target is in 0..num_classes-1 or equals ignore_index."""
    __tracebackhide__ = True
    from ._checks.targets import find

    if finding := find(targets, num_classes, ignore_index, session.kernel_if_wanted(), session.inbox):
        raise session.inbox.error(finding._replace(name=None if name is None else str(name)), None)


def bind_context(device: Any) -> None:
    """Make a device's primary CUDA context current on this thread, creating it if need be.

    `device` is an index, a string such as "cuda:1", or a torch.device.
    """
    from ._cuda import devices

    devices.bind_context(device)


class guard:
    """Guard a block or a function, by default with every check and in strict mode.

    Other settings come from `install()`. Scopes are process-wide, and the newest open one wins.
    """

    __module__ = "gpuguard"

    def __init__(self, *misplaced: Never, **settings: Unpack[Arguments]) -> None:
        if misplaced:
            raise TypeError("guard takes settings by name. As a decorator, write @gpuguard.guard().")
        self._arguments = _settings.from_arguments(settings)
        _settings.Settings.of(self._arguments)

    def __enter__(self) -> None:
        session.open(self, self._arguments)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        session.close(self, error)

    def __call__(self, function: Function) -> Function:
        if inspect.isclass(function) or inspect.isasyncgenfunction(function) or not callable(function):
            raise TypeError(f"guard() cannot decorate {function!r}. Use `with gpuguard.guard():` inside it.")

        def call(*args: Any, **kwargs: Any) -> Any:
            if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
                return function(*args, **kwargs)  # Dynamo cannot trace the lock and the patches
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
