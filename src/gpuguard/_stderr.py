"""Writes to stderr in such a way that a full, closed or broken one changes nothing for the program."""

import contextlib
import select
import sys
from collections.abc import Callable
from typing import Any

from ._signals import comes_from_signal_handler


def write_to_stderr(text: str) -> None:
    """Write a line at once."""

    def write() -> None:
        sys.stderr.write(text + "\n")
        sys.stderr.flush()

    if not _is_broken_pipe():
        harmlessly(write)


def harmlessly(write: Callable[[], object]) -> None:
    """Call a function that may write to stderr, such as a logger's method, and leave no trace if that fails.

    Catching the error is not enough. The text stays in the stream's buffer, where it makes the last flush fail too,
    and Python then exits with status 120.
    """
    stream = sys.__stderr__
    had_unwritten_text = not _flush(stream)
    _succeeds(write)
    if not _flush(stream) and not had_unwritten_text:
        _drop_unwritten_text(stream)


def _succeeds(action: Callable[[], object]) -> bool:
    try:
        action()
    except Exception as error:
        if comes_from_signal_handler(error):
            raise
        return False
    return True


def _flush(stream: Any) -> bool:
    return stream is not None and _succeeds(stream.flush)


def _drop_unwritten_text(stream: Any) -> None:
    """Flush the buffer into nothing, since Python has no call that empties one."""
    with contextlib.suppress(AttributeError, ValueError):  # It is unbuffered or closed.
        file = stream.buffer.raw
        file.write = len
        try:
            stream.flush()
        finally:
            del file.write


def _is_broken_pipe() -> bool:
    """Writing to one would kill a program that has restored SIGPIPE's default action."""
    if sys.platform != "linux" or sys.stderr is not sys.__stderr__:
        return False
    poll = select.poll()
    poll.register(2, select.POLLERR)
    return any(events & select.POLLERR for _, events in poll.poll(0))
