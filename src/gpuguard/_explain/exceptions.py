"""Finds the failure in an exception and in those that led to it."""

import traceback

from .._errors import OutOfRangeError
from .log_scan import matches
from .selection import Match, Verdict

_MOST_ERRORS = 32  # chains can be cycles


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _text(error: BaseException) -> str:
    """Like a traceback, but without source lines or notes, which may quote anything."""
    files = [f'File "{frame.f_code.co_filename}"' for frame, _ in traceback.walk_tb(error.__traceback__)]
    return "\n".join([*files, f"{type(error).__module__}.{type(error).__name__}: {_message(error)}"])


def _members(error: BaseException) -> list[BaseException]:
    return list(error.exceptions) if isinstance(error, BaseExceptionGroup) else []


def match(error: BaseException) -> Match | None:
    pending, found = [error], list[list[Match]]()
    while pending and len(found) < _MOST_ERRORS:
        error = pending.pop()
        if isinstance(error, OutOfRangeError):  # it explains itself
            continue
        found.append(list(matches(_text(error))))
        pending += _members(error)
        # An unrelated error inside an `except` block is not explained by the one that was caught.
        if error.__cause__ is not None:
            pending.append(error.__cause__)
        elif error.__context__ is not None and found[-1]:
            pending.append(error.__context__)
    verdict = Verdict()
    for each in (each for of_one_error in reversed(found) for each in of_one_error):
        verdict.failure(each)
    return verdict.end()


def already_said(error: BaseException) -> str:
    """The messages and notes that Python prints along with this error."""
    pending, texts = [error], list[str]()
    while pending and len(texts) < _MOST_ERRORS:
        error = pending.pop()
        notes = getattr(error, "__notes__", None)
        texts.append("\n".join([_message(error), *(map(str, notes) if isinstance(notes, list) else ())]))
        pending += _members(error)
        if (earlier := error.__cause__ if error.__suppress_context__ else error.__context__) is not None:
            pending.append(earlier)
    return "\n".join(texts)
