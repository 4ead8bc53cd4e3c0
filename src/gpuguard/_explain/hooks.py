"""The explain guard: adds one note to the user's own exception, on its way to being shown."""

import atexit
import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from .. import _state
from .._checks import recorded
from .._guard import Guard
from .._settings import Settings
from .._state import GuardStatus
from . import MARK


def _note(error: BaseException, settings: Settings) -> str:
    from . import catalogue, reading, words

    match = reading.match(error)
    if match is None or match.entry in catalogue.REPORTS:
        return ""
    parts = recorded.poll() if match.entry.late else []
    # The finding says all that can be said of the assert, and of whatever the assert broke.
    solved = parts and (match.entry.name == catalogue.ASSERT.name or match.entry.rank is catalogue.Rank.SYMPTOM)
    if settings.explain and not solved:
        parts.append(str(words.explanation(match, in_this_process=True)))
    return "\n".join(parts)


def annotate(error: BaseException | None) -> str:
    """Returns the note if it added one. It never raises: that would hide the user's error."""
    with contextlib.suppress(Exception):
        if not isinstance(error, Exception | BaseExceptionGroup) or not (settings := _state.settings):
            return ""
        noted = any(str(note).startswith(MARK) for note in getattr(error, "__notes__", ()))
        if not noted and (note := _note(error, settings)):
            error.add_note(note)
            return note
    return ""


class _Hook:
    """Annotates, then calls the hook that was there before. If buried under another, it stays and is inert."""

    def __init__(self, previous: Callable[..., Any]) -> None:
        functools.update_wrapper(self, previous, updated=())
        self.previous = previous

    def __call__(self, *args: Any) -> Any:
        annotate(args[1] if len(args) > 1 else args[0].exc_value)
        return self.previous(*args)


def _before_ipython_shows(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    given = args[0] if args else kwargs.get("exc_tuple")
    annotate(given[1] if given else sys.exception())
    return wrapped(*args, **kwargs)


def _hook_ipython(module: ModuleType) -> None:
    """IPython never calls sys.excepthook, and set_custom_exc holds only one handler."""
    try:
        wrapt.wrap_function_wrapper(module, "InteractiveShell.showtraceback", _before_ipython_shows)
    except AttributeError as error:
        _state.warn_once(f"gpuguard cannot add its notes in this version of IPython ({error}).")


def _at_exit() -> None:
    """For a program that has replaced sys.excepthook with one that does not call ours."""
    if not hasattr(sys, "ps1") and (note := annotate(getattr(sys, "last_value", None))):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(note + "\n")


@functools.cache
def _hook_for_good() -> None:
    wrapt.register_post_import_hook(_hook_ipython, "IPython.core.interactiveshell")
    atexit.register(_at_exit)


def start(settings: Settings) -> None:
    _hook_for_good()
    if not isinstance(sys.excepthook, _Hook):
        sys.excepthook = _Hook(sys.excepthook)
    if not isinstance(threading.excepthook, _Hook):
        threading.excepthook = _Hook(threading.excepthook)


def stop() -> None:
    if isinstance(sys.excepthook, _Hook):
        sys.excepthook = sys.excepthook.previous
    if isinstance(threading.excepthook, _Hook):
        threading.excepthook = threading.excepthook.previous


def status() -> GuardStatus:
    if _state.settings and _state.settings.explain:
        return GuardStatus("active", "CUDA errors that get through are given a note")
    return GuardStatus("off", "explain=False")


class ExplainGuard(Guard):
    start, stop, status, annotate = map(staticmethod, (start, stop, status, annotate))

    def __init__(self, session: Any) -> None:
        self._session = session
