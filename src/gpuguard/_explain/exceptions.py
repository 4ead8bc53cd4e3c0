"""Finds the known failure in an exception, or in one that led to it."""

import traceback

from . import own_reports
from .events import Failure, Severity
from .log_scan import scan
from .selection import FailureSelector

_MOST_ERRORS = 32  # A chain of exceptions can be a cycle.


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _members(error: BaseException) -> list[BaseException]:
    return list(error.exceptions) if isinstance(error, BaseExceptionGroup) else []


def _failures_in(error: BaseException) -> list[Failure]:
    """Return the known failures in one exception. Its source lines and notes are left out: they may quote anything."""
    files = [f'File "{frame.f_code.co_filename}"' for frame, _ in traceback.walk_tb(error.__traceback__)]
    text = "\n".join([*files, f"{type(error).__module__}.{type(error).__name__}: {_message(error)}"])
    failures = [event for event in scan([text]) if isinstance(event, Failure) and event.known]
    for failure in failures:
        failure.chained = True
        # It was raised, even if its words sound like a warning. Only a report that the message quotes was not.
        if not own_reports.was_printed(failure):
            failure.severity = Severity.FINAL
    return failures


def find_failure(error: BaseException) -> Failure | None:
    """Return the failure that explains an exception, or None if the catalogue does not know it."""
    pending = [error]
    failures: list[Failure] = []
    for _ in range(_MOST_ERRORS):
        if not pending:
            break
        error = pending.pop()
        if any(kind.__module__ == "gpuguard" for kind in type(error).__mro__):  # Its own errors explain themselves.
            continue
        own_failures = _failures_in(error)
        failures = own_failures + failures
        pending += _members(error)
        if error.__cause__ is not None:
            pending.append(error.__cause__)
        # An unrelated error inside an `except` block is not explained by the one that was caught.
        elif error.__context__ is not None and own_failures:
            pending.append(error.__context__)
    selector = FailureSelector()
    for failure in failures:
        selector.add(failure)
    return selector.finish().failure


def is_sticky_error(error: BaseException) -> bool:
    """Return True if the exception shows that the CUDA context is lost."""
    failure = find_failure(error)
    return failure is not None and failure.entry.fatal


def printed_text(error: BaseException) -> str:
    """Return the messages and notes that Python prints for an exception, including those of its chain."""
    pending = [error]
    texts: list[str] = []
    while pending and len(texts) < _MOST_ERRORS:
        error = pending.pop()
        notes = getattr(error, "__notes__", None)
        texts.append("\n".join([_message(error), *(map(str, notes) if isinstance(notes, list) else ())]))
        pending += _members(error)
        earlier = error.__cause__ if error.__suppress_context__ else error.__context__
        if earlier is not None:
            pending.append(earlier)
    return "\n".join(texts)
