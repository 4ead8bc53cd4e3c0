"""Finds the known failure in an exception, or in one that led to it."""

import traceback

from . import log_lines
from .error_notes import Note, has_note
from .failure import Failure
from .log_scan import scan

_MOST_ERRORS = 32  # A chain of exceptions can be a cycle.


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _behind(error: BaseException, earlier: BaseException | None) -> list[BaseException]:
    """Return the members of a group, from the last, and then the earlier error if there is one."""
    members = reversed(error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    return [link for link in (*members, earlier) if link is not None]


def _failures_in(error: BaseException) -> list[Failure]:
    """Return the known failures in one exception. Its source lines and notes are left out: they may quote anything."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ImportError) and error.path:  # The message may name only the library that this file needs.
        files.append(error.path)
    frames = "".join(f'File "{file}"\n' for file in files)
    name = f"{type(error).__module__}.{type(error).__name__}".removeprefix("builtins.")
    text = f"Traceback (most recent call last):\n{frames}{name}: {_message(error)}"
    return [failure for failure in scan([text]) if failure.known]


def _weight(failure: Failure) -> tuple[object, ...]:
    return failure.entry.kind, failure.entry.fatal, bool(failure.report), failure.entry.printed


def _is_gpuguards(error: BaseException) -> bool:
    return any(str(kind.__module__).partition(".")[0] == "gpuguard" for kind in type(error).__mro__)


def find_failure(error: BaseException) -> Failure | None:
    """Return the failure that explains an exception, or None if the catalogue does not know it."""
    errors = [error]
    failures: list[Failure] = []
    for link in errors:
        if not _is_gpuguards(link):  # Its own errors explain themselves.
            own_failures = _failures_in(link)
            failures = own_failures + failures
            # An unrelated error inside an `except` block is not explained by the one that was caught.
            earlier = link.__context__ if link.__cause__ is None and own_failures else link.__cause__
            errors += _behind(link, earlier)[: _MOST_ERRORS - len(errors)]
    return max(failures, key=_weight, default=None)


def only_lost_its_peer(error: BaseException) -> bool:
    """Return True for what a rank raises when another rank has died."""
    failure = find_failure(error)
    if failure:
        return failure.entry.between_ranks
    text = f"{type(error).__name__}: {_message(error)}"
    return isinstance(error, RuntimeError) and bool(log_lines.LOST_PEER.search(text))  # An OSError is a download's.


def has_been_noted(error: BaseException, kind: type[Note]) -> bool:
    """Return True if the error, or one that Python prints with it, is gpuguard's own or has such a note."""
    errors = [error]
    for link in errors:
        earlier = link.__cause__ if link.__suppress_context__ else link.__context__
        errors += _behind(link, earlier)[: _MOST_ERRORS - len(errors)]
    return any(_is_gpuguards(link) or has_note(link, kind) for link in errors)
