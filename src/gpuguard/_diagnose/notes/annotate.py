"""The explain guard, which adds one note to the user's own exception just before it is shown."""

import atexit
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..._explain.markers import PREFIX
from ..._guard import Guard, GuardStatus
from ..._imports import when_imported
from ..._patch import Patches
from ..._settings import Settings

if TYPE_CHECKING:
    from .process import SessionView

#: Returns what else is known of an error, starting with "gpuguard: ", or None.
NoteMaker = Callable[[BaseException], str | None]
#: Returns what was unusual about the latest batches, in plain sentences, or None.
LeadFinder = Callable[[], str | None]

_IPYTHON = "IPython.core.interactiveshell"
#: The failures that a bad value in a batch can cause.
_CAUSED_BY_DATA = ("device-side assert", "illegal memory access")


class ExplainGuard(Guard):
    """Hooks the places where an error is shown: `sys.excepthook`, `threading.excepthook` and IPython.

    The catalogue is imported when the first error arrives, which keeps `install()` fast.
    """

    def __init__(
        self, session: "SessionView", note_makers: Sequence[NoteMaker] = (), find_lead: LeadFinder | None = None
    ) -> None:
        self._session = session
        self._note_makers = note_makers
        self._find_lead = find_lead
        self._patches = Patches()
        self._started_before = False

    def start(self, settings: Settings) -> None:
        # With explain=False, the hooks are still needed to deliver asynchronous findings.
        if not (settings.explain or settings.checks or settings.watch):
            self.stop()
            return
        for owner in (sys, threading):
            self._patches.replace(owner, "excepthook", self._wrap_excepthook, stay_on_top=True)
        if not self._started_before:
            self._started_before = True
            atexit.register(self._annotate_at_exit)
            when_imported(_IPYTHON, self._patch_ipython)
        elif _IPYTHON in sys.modules:
            self._patch_ipython(sys.modules[_IPYTHON])

    def stop(self) -> None:
        self._patches.restore()

    def status(self) -> GuardStatus:
        if self.settings and self.settings.explain:
            return GuardStatus("active", "CUDA errors that get through are given a note")
        return GuardStatus("off", "explain=False")

    def annotate(self, error: BaseException | None, *, goes_to_stderr: bool = False) -> str:
        """Add gpuguard's note to an error, and return it. This never raises, since that would hide the error.

        `goes_to_stderr` says that the error is about to be printed where asynchronous findings have been.
        """
        settings = self.settings
        if settings is None or not isinstance(error, Exception | BaseExceptionGroup):
            return ""
        notes = getattr(error, "__notes__", [])
        if not isinstance(notes, list) or any(isinstance(note, str) and note.startswith(PREFIX) for note in notes):
            return ""
        parts: list[str] = []
        with self.contain_internal_errors():
            # The parts are taken one by one, so that a bug in a later part loses no finding.
            for part in self._findings_and_explanation(error, settings, goes_to_stderr):
                parts.append(part)
        for make_note in self._note_makers if settings.explain else ():
            with self.contain_internal_errors():
                parts.append(make_note(error) or "")
        with self.contain_internal_errors():
            parts = _not_yet_printed(parts, error)
        note = "\n".join(parts)
        if note:
            with contextlib.suppress(AttributeError):  # An exception that is a frozen dataclass takes no note.
                error.add_note(note)
        return note

    def _findings_and_explanation(
        self, error: BaseException, settings: Settings, goes_to_stderr: bool
    ) -> Iterator[str]:
        from ..._explain import exceptions
        from ..._explain.catalogue.asserts import ASSERT
        from ..._explain.catalogue.entry import Kind
        from ..._explain.selection import Selection
        from .advise import explain_selection

        failure = exceptions.find_failure(error)
        if failure is None or failure.report:
            return
        entry = failure.entry
        # Under tolerate, a second report would read as a second value that was not tolerated.
        brief = goes_to_stderr and settings.tolerate > 0
        findings = self._session.late_reports(entry.fatal, brief) if entry.asynchronous else []
        yield from (text for text, _ in findings)
        has_its_finding = any(is_the_cause for _, is_the_cause in findings)
        # A finding says all that can be said of the assert, and of whatever the assert broke.
        if not settings.explain or (has_its_finding and (entry.name == ASSERT.name or entry.kind is Kind.SYMPTOM)):
            return
        lead = self._lead() if entry.name in _CAUSED_BY_DATA and not has_its_finding else ""
        yield str(explain_selection(Selection(failure, lead=lead), self._session))

    def _lead(self) -> str:
        lead = None
        if self._find_lead:
            with self.contain_internal_errors():
                lead = self._find_lead()
        return " ".join((lead or "").splitlines())

    def _wrap_excepthook(self, original: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(original, updated=())
        def excepthook(*args: Any) -> object:
            # sys passes the type, the value and the traceback, and threading passes one object with all three.
            self.annotate(args[1] if len(args) > 1 else args[0].exc_value, goes_to_stderr=True)
            return original(*args)

        return excepthook

    def _patch_ipython(self, module: ModuleType) -> None:
        """Wrap `showtraceback`. IPython never calls `sys.excepthook`, and `set_custom_exc` holds only one handler."""

        def wrap(original: Callable[..., object]) -> Callable[..., object]:
            @functools.wraps(original)
            def showtraceback(shell: object, *args: Any, **kwargs: Any) -> object:
                exc_info = args[0] if args else kwargs.get("exc_tuple")
                self.annotate(exc_info[1] if exc_info else sys.exception())
                return original(shell, *args, **kwargs)

            return showtraceback

        if self.settings:
            with self.contain_internal_errors():
                self._patches.replace(module.InteractiveShell, "showtraceback", wrap)

    def _annotate_at_exit(self) -> None:
        """Print the note for a program that has replaced `sys.excepthook` with one that does not call ours."""
        if hasattr(sys, "ps1"):  # In an interactive session, the last error did not end the program.
            return
        note = self.annotate(getattr(sys, "last_value", None), goes_to_stderr=True)
        if note:
            with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be gone or closed.
                sys.stderr.write(note + "\n")


def _not_yet_printed(parts: list[str], error: BaseException) -> list[str]:
    """Leave out the parts that Python will print anyway, on a chained error or inside a worker's message."""
    from ..._explain import exceptions

    printed = exceptions.printed_text(error) if any(parts) else ""
    return [part for part in parts if part and part.partition("\n")[0] not in printed]
