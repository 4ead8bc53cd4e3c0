"""The explain guard: adds one note to the user's own exception, on its way to being shown."""

import atexit
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from .._explain import MARK, Session, this_process
from .._guard import Guard, GuardStatus
from .._imports import when_imported, wrap
from .._settings import Settings

#: Says what else is known of an error, or None. Its text starts with "gpuguard: ".
NoteMaker = Callable[[BaseException], str | None]


class _Hook:
    """Annotates, then calls the hook that was there before. If buried under another, it stays and is inert."""

    def __init__(self, annotate: Callable[[BaseException | None], str], previous: Callable[..., Any]) -> None:
        functools.update_wrapper(self, previous, updated=())
        self.annotate, self.previous = annotate, previous

    def __call__(self, *args: Any) -> Any:
        self.annotate(args[1] if len(args) > 1 else args[0].exc_value)
        return self.previous(*args)


def _not_yet_said(parts: list[str], error: BaseException) -> list[str]:
    """An error that this one follows from may have its note already, and so may a worker's, inside the message."""
    from .._explain import exceptions as errors

    said = errors.already_said(error)
    return [part for part in parts if part.partition("\n")[0] not in said]


class ExplainGuard(Guard):
    def __init__(self, session: Session, note_makers: Sequence[NoteMaker] = ()) -> None:
        self._session = this_process.session = session
        self._note_makers = note_makers
        self._hooked_for_good = False

    def start(self, settings: Settings) -> None:
        # With explain=False, the hooks still deliver the findings that come late.
        if not (settings.explain or settings.checks or settings.watch):
            return self.stop()
        for owner in (sys, threading):
            if not isinstance(owner.excepthook, _Hook):
                owner.excepthook = _Hook(self.annotate, owner.excepthook)  # type: ignore[attr-defined]
        if not self._hooked_for_good:
            self._hooked_for_good = True
            when_imported("IPython.core.interactiveshell", self._hook_ipython)
            atexit.register(self._at_exit)
        return None

    def stop(self) -> None:
        for owner in (sys, threading):
            if isinstance(owner.excepthook, _Hook):
                owner.excepthook = owner.excepthook.previous  # type: ignore[attr-defined]

    def status(self) -> GuardStatus:
        if self.settings and self.settings.explain:
            return GuardStatus("active", "CUDA errors that get through are given a note")
        return GuardStatus("off", "explain=False")

    def annotate(self, error: BaseException | None) -> str:
        """Returns the note if it added one. It never raises: that would hide the user's error."""
        if not isinstance(error, Exception | BaseExceptionGroup) or not (settings := self.settings):
            return ""
        notes = getattr(error, "__notes__", [])
        if not isinstance(notes, list) or any(isinstance(note, str) and note.startswith(MARK) for note in notes):
            return ""
        parts: list[str] = []
        with self._harmless():
            for part in self._from_catalogue(error, settings):
                parts.append(part)  # one by one, so that a later fault loses no finding
        for make in self._note_makers if settings.explain else ():
            with self._harmless():
                parts.append(make(error) or "")
        with self._harmless():
            parts = _not_yet_said(parts, error) if any(parts) else []
        if note := "\n".join(filter(None, parts)):
            with contextlib.suppress(AttributeError):  # a frozen dataclass takes no note
                error.add_note(note)
        return note

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            self.fault(fault)

    def _from_catalogue(self, error: BaseException, settings: Settings) -> Iterator[str]:
        from .._explain import exceptions as errors
        from .._explain import render as words
        from .._explain.catalogue.asserts import ASSERT
        from .._explain.catalogue.entry import Rank

        match = errors.match(error)
        if match is None or match.report:
            return
        entry = match.entry
        reports = self._session.late_reports(entry.fatal) if entry.late else []
        yield from (text for text, _ in reports)
        # The finding says all that can be said of the assert, and of whatever the assert broke.
        follows_an_assert = entry.name == ASSERT.name or entry.rank is Rank.SYMPTOM
        if settings.explain and not (follows_an_assert and any(sure for _, sure in reports)):
            yield str(words.explanation(match))

    def _hook_ipython(self, module: ModuleType) -> None:
        """IPython never calls sys.excepthook, and set_custom_exc holds only one handler."""

        def before_showing(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
            given = args[0] if args else kwargs.get("exc_tuple")
            self.annotate(given[1] if given else sys.exception())
            return wrapped(*args, **kwargs)

        try:
            wrap(module, "InteractiveShell.showtraceback", before_showing)
        except AttributeError as error:
            self.fail(error, "It adds no notes in this version of IPython.")

    def _at_exit(self) -> None:
        """For a program that has replaced sys.excepthook with one that does not call ours."""
        if not hasattr(sys, "ps1") and (note := self.annotate(getattr(sys, "last_value", None))):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stderr.write(note + "\n")
