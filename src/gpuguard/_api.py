"""The public functions that turn gpuguard on and off, or use it directly."""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any, Never, TypeVar, cast

from typing_extensions import Unpack

from . import _settings
from ._explain.explanation import Explanation
from ._findings.finding import Finding
from ._findings.journal import journal
from ._session import session
from ._settings import Arguments
from ._status import Status
from ._text import printable
from ._torch.private.dynamo import is_dynamo_tracing
from ._wiring import guards

Function = TypeVar("Function", bound=Callable[..., Any])


def install(**settings: Unpack[Arguments]) -> None:
    """Guard this process. It imports neither torch nor CuPy, and works before or after they are imported.

        gpuguard.install()
        gpuguard.install(mode="deferred", tolerate=10)  # A second call replaces the first.

    A setting that is not given is read from its variable, such as GPUGUARD_MODE. A bad one raises ValueError.
    """
    session.install(_settings.from_arguments(settings))


install.__doc__ = f"{inspect.getdoc(install)}\n\n{_settings.documentation()}"


def uninstall() -> None:
    """Undo `install()`. Open `guard()` blocks stay in force, and caches stay where they are.

        gpuguard.uninstall()

    In deferred mode it raises OutOfRangeError for a bad value that no `backward()` has reported.
    """
    session.uninstall()


def status() -> Status:
    """Return what each guard is doing and why, which groups of operators are covered, and where each cache is.

    >>> print(gpuguard.status())
    >>> gpuguard.status().guards["checks"].state
    'active'
    >>> gpuguard.status().groups["gather"]
    'watched'
    """
    return session.status()


def findings() -> list[Finding]:
    """Return what this process and its loaders' workers have found, oldest first. It needs no `install()`.

        bad_files = {finding.source for finding in gpuguard.findings() if finding.source}

    The list holds the first 5,000 findings and the latest 5,000. If there were more, it warns, and the list's attribute
    `dropped` says how many it lacks.
    """
    return journal.findings()


def check_targets(targets: Any, num_classes: int, *, ignore_index: int | None = -100, name: object = None) -> None:
    """Raise OutOfRangeError unless each target is in 0..num_classes-1 or equals ignore_index.

        gpuguard.check_targets(mask, 19, ignore_index=255, name=path)

    Args:
        targets: A torch, NumPy or CuPy array of integers. One on a GPU is read in place, with a sync.
        num_classes: At least 1.
        ignore_index: One more value to allow, or None.
        name: What to call the targets in the message, such as their file's path.

    It needs no `install()`, and imports no torch.
    """
    __tracebackhide__ = True
    from ._checks.targets import find_bad_target

    if session.settings:
        uses_kernel = session.settings.kernel == "fused"
    else:
        uses_kernel = not _settings.disabled() and _settings.from_variables(["kernel"]).get("kernel") != "torch"
    shared = session.shared(guards.shared_state)
    if finding := find_bad_target(targets, num_classes, ignore_index, shared, uses_kernel):
        raise shared.reporter.error(finding._replace(name=None if name is None else str(name)), None)


def bind_context(device: Any) -> None:
    """Make a device's primary CUDA context current on this thread, creating it if need be.

        ThreadPoolExecutor(initializer=gpuguard.bind_context, initargs=["cuda:1"])

    Args:
        device: An index, a string such as "cuda:1", or a torch.device.
    """
    # Importing torch starts the guards, which must not find a module of ours half imported.
    importlib.import_module("torch")
    from ._cuda import devices

    devices.bind_context(device)


def explain(error_or_text: BaseException | str | bytes) -> Explanation | None:
    """Explain a CUDA error, or the failure that ended a job. Return None if gpuguard knows no failure there.

        explanation = gpuguard.explain(error)
        if explanation and explanation.fatal:
            sys.exit(str(explanation))

    Args:
        error_or_text: An exception, or a log as text or bytes. The advice on an exception takes this process's
            settings and environment into account.
    """
    from ._diagnose.notes import advise

    return advise.explain_error_or_log(error_or_text, session)


class guard:
    """Guard a block or a function, by default with every check and in strict mode.

        with gpuguard.guard(checks="losses"):
            train_step()

        @gpuguard.guard()
        def evaluate(): ...

    Args:
        **settings: Any setting of `install()`. Inside the block the defaults are `checks="all"`, `mode="strict"` and
            `tolerate=0`, whatever was installed. The other settings keep their installed values.

    A scope applies to the whole process, and the newest open one wins.
    """

    __module__ = "gpuguard"

    def __init__(self, *misplaced: Never, **settings: Unpack[Arguments]) -> None:
        if misplaced:
            raise TypeError("guard takes settings by name. As a decorator, write @gpuguard.guard().")
        self._arguments = _settings.from_arguments(settings)
        _settings.Settings.of(self._arguments)  # A bad combination raises here, and not at a later call.

    def __enter__(self) -> None:
        session.open(self, self._arguments)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        session.close(self, error)

    def __call__(self, function: Function) -> Function:
        if isinstance(function, staticmethod):  # A plain function in its place would be given `self`.
            return cast(Function, staticmethod(self(function.__func__)))
        if inspect.isclass(function) or inspect.isasyncgenfunction(function) or not callable(function):
            raise TypeError(
                f"guard() cannot decorate {printable(repr(function))}. Use `with gpuguard.guard():` inside it."
            )

        def guarded_function(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_tracing():  # Dynamo cannot trace the session's lock and patches.
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        # TorchScript cannot compile the wrapper, and calls this for the function to compile instead.
        guarded_function.__prepare_scriptable__ = lambda: function  # type: ignore[attr-defined]

        def guarded_generator(*args: Any, **kwargs: Any) -> Any:
            with self:
                return (yield from function(*args, **kwargs))

        async def guarded_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper: Callable[..., Any] = guarded_function
        if inspect.isgeneratorfunction(function):
            wrapper = guarded_generator
        elif inspect.iscoroutinefunction(function):
            wrapper = guarded_coroutine
        return cast(Function, functools.wraps(function)(wrapper))
