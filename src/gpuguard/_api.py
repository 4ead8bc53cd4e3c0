"""The public functions that turn gpuguard on and off, or use it directly."""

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
    """Guard this process. It imports neither torch nor CuPy, and works before or after they are imported.

        gpuguard.install()
        gpuguard.install(mode="deferred", tolerate=10)  # a second call replaces the first

    Args:
        checks: The groups of operators to check: "losses" and "embeddings" by default, "gather", "sampling",
            "indexing", or "all".
        watch: Further groups, checked on the GPU only: strictly at a line's first calls, and recorded after that.
            By default "gather" and "sampling", or none if `checks` is given.
        mode: "strict" waits, and raises at the call. "deferred" raises from `backward()`. "record" never waits,
            and names the value after torch's assert has ended the CUDA context.
        tolerate: How many loss calls may have their bad targets ignored, with a warning, before one raises.
        samples: Whether to trace a bad value to its sample in a DataLoader's dataset.
        compiled: Whether to check inside `torch.compile` too. This changes fusion.
        kernel: "fused", or "torch" to check with plain torch operators, which always waits.
        caches: Whether to repair JIT caches that cannot work, or the names of those to repair.
        cache_dir: The first choice for a cache that has to move.
        context: Whether to bind the CUDA context on autograd's thread.
        explain: Whether to add a note to the CUDA errors that get through.
        launch_blocking: Whether to set CUDA_LAUNCH_BLOCKING=1.

    A setting that is not given is read from its variable, such as GPUGUARD_MODE. A bad one raises ValueError.
    """
    session.install(_settings.from_arguments(settings))


def uninstall() -> None:
    """Undo `install()`. Open `guard()` blocks stay in force, and caches stay where they are.

        gpuguard.uninstall()

    In deferred mode it raises OutOfRangeError for a bad value that no `backward()` has reported.
    """
    session.uninstall()


def status() -> Status:
    """What each guard is doing and why, and where each cache is.

    >>> print(gpuguard.status())
    >>> gpuguard.status().guards["checks"].state
    'active'
    """
    return session.status()


def check_targets(targets: Any, num_classes: int, *, ignore_index: int | None = -100, name: object = None) -> None:
    """Raise OutOfRangeError unless each target is in 0..num_classes-1 or equals ignore_index.

        gpuguard.check_targets(mask, 19, ignore_index=255, name=path)

    Args:
        targets: A torch, NumPy or CuPy array of integers. One on a GPU is read in place, after a wait.
        num_classes: At least 1.
        ignore_index: One more value to allow, or None.
        name: What to call the targets in the message, such as their file's path.

    It needs no `install()`, and imports no torch.
    """
    __tracebackhide__ = True
    from ._ranges.targets import find

    if finding := find(targets, num_classes, ignore_index, session.kernel_if_wanted(), session.inbox):
        raise session.inbox.error(finding._replace(name=None if name is None else str(name)), None)


def bind_context(device: Any) -> None:
    """Make a device's primary CUDA context current on this thread, creating it if need be.

        ThreadPoolExecutor(initializer=gpuguard.bind_context, initargs=["cuda:1"])

    Args:
        device: An index, a string such as "cuda:1", or a torch.device.
    """
    from ._cuda import devices

    devices.bind_context(device)


class guard:
    """Guard a block or a function, by default with every check and in strict mode.

        with gpuguard.guard(checks="losses"):
            train_step()

        @gpuguard.guard()
        def evaluate(): ...

    Args:
        **settings: Those of `install()`, from which the ones not given come, but for `checks`, `mode` and `tolerate`.

    Scopes are process-wide, and the newest open one wins.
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
