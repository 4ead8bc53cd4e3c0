"""The explain guard, which hooks the places where an error is shown, so that it can be given a note first."""

import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._explain.error_notes import uncaught_error
from .._guard import Guard, GuardStatus
from .._imports import when_imported
from .._patch import Patches
from .._settings import Settings
from .._stderr import write_to_stderr
from .journal import journal

#: The class in each module whose `showtraceback` prints an error without calling `sys.excepthook`.
_CONSOLES = {"IPython.core.interactiveshell": "InteractiveShell", "code": "InteractiveInterpreter"}


class ExplainGuard(Guard):
    def __init__(self, handle_error: Callable[[BaseException], str]) -> None:
        """`handle_error` does the work of `annotate`."""
        self._handle_error = handle_error
        self._patches = Patches()
        self._awaits_consoles = False

    def start(self, settings: Settings) -> None:
        # With explain=False, the hooks are still needed to deliver asynchronous findings.
        if not (settings.explain or settings.checks or settings.watch):
            self.stop()
            return
        for owner, wrapper in ((sys, self._before_excepthook), (threading, self._before_threads_hook)):
            is_default = owner.excepthook is owner.__excepthook__
            self._patches.wrap(owner, "excepthook", wrapper, stay_on_top=True)
            if is_default:
                # Consoles, IDLE and trio compare the two to see whether the program has set a hook of its own.
                self._patches.replace(owner, "__excepthook__", lambda _, owner=owner: owner.excepthook)  # type: ignore[misc]
        journal.at_exit(self._annotate_at_exit)
        for name in _CONSOLES:
            if not self._awaits_consoles or name in sys.modules:
                when_imported(name, self._patch_console)
        self._awaits_consoles = True

    def stop(self) -> None:
        self._patches.restore()
        journal.cancel_at_exit(self._annotate_at_exit)

    def status(self) -> GuardStatus:
        if self.settings and self.settings.explain:
            return GuardStatus("active", "CUDA errors that get through are given a note")
        return GuardStatus("off", "explain=False")

    def annotate(self, error: BaseException | None) -> str:
        """Add gpuguard's note to an error, and return it. A bug is contained, since it would hide the error."""
        if self.settings and isinstance(error, Exception | BaseExceptionGroup):
            with self.contain_internal_errors():
                return self._handle_error(error)
        return ""

    def _before_excepthook(self, original: Any, _: object, args: Any, kwargs: Any) -> object:
        try:
            self.annotate(args[1] if len(args) > 1 else None)
        finally:  # A signal's handler may raise meanwhile, as torch's does when a worker has died.
            result = original(*args, **kwargs)
        return result

    def _before_threads_hook(self, original: Any, _: object, args: Any, kwargs: Any) -> object:
        self.annotate(getattr(args[0], "exc_value", None) if args else None)
        return original(*args, **kwargs)

    def _patch_console(self, module: ModuleType) -> None:
        console = getattr(module, _CONSOLES.get(module.__name__, ""), None)  # The program may have its own code.py.
        if self.settings and console:
            with self.contain_internal_errors():
                self._patches.wrap(console, "showtraceback", self._before_showtraceback)

    def _before_showtraceback(self, original: Any, _: object, args: Any, kwargs: Any) -> object:
        exc_info = args[0] if args else kwargs.get("exc_tuple")
        self.annotate(exc_info[1] if exc_info else sys.exception())
        return original(*args, **kwargs)

    def _annotate_at_exit(self) -> None:
        """Print the note for a program that has replaced `sys.excepthook` with one that does not call ours."""
        if note := self.annotate(uncaught_error()):
            write_to_stderr(note)
