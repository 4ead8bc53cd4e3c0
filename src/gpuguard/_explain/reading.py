"""Turns an exception or a text into what the scanner reads."""

import traceback

from .._errors import OutOfRangeError
from .scan import CHUNK_BYTES, Match, first_failure

_MOST_ERRORS = 32  # chains can be cycles


def _scan(text: str | bytes) -> Match | None:
    parts = (text[start : start + CHUNK_BYTES] for start in range(0, len(text), CHUNK_BYTES))
    return first_failure(part.encode(errors="replace") if isinstance(part, str) else part for part in parts)


def _text(error: BaseException) -> str:
    """Like a traceback, but without source lines or notes, which may quote anything."""
    try:
        message = str(error)
    except Exception:
        message = ""
    files = [f'File "{frame.f_code.co_filename}"' for frame, _ in traceback.walk_tb(error.__traceback__)]
    return "\n".join([*files, f"{type(error).__module__}.{type(error).__name__}: {message}"])


def _match_error(error: BaseException) -> Match | None:
    pending, texts = [error], list[str]()
    while pending and len(texts) < _MOST_ERRORS:
        error = pending.pop()
        if isinstance(error, OutOfRangeError):  # it explains itself
            continue
        texts.insert(0, _text(error))
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions
        # An unrelated error inside an `except` block is not explained by the one that was caught.
        if error.__cause__:
            pending.append(error.__cause__)
        elif error.__context__ and _scan(texts[0]):
            pending.append(error.__context__)
    return _scan("\n".join(texts))


def match(source: BaseException | str | bytes) -> Match | None:
    return _match_error(source) if isinstance(source, BaseException) else _scan(source)
