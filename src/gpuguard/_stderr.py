"""Writes to stderr in such a way that a full, closed or broken one changes nothing for the program."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ._signals import pass_on_signal


def write_to_stderr(text: str) -> None:
    """Write a line at once."""

    def write() -> None:
        sys.stderr.write(text + "\n")
        sys.stderr.flush()

    harmlessly(write)


def harmlessly(write: Callable[[], object]) -> None:
    """Call a function that may write to stderr, such as a logger's method, and leave no trace if that fails.

    Catching the error is not enough. The text stays in the stream's buffer, where it makes the last flush fail too,
    and Python then exits with status 120.
    """
    stream = sys.__stderr__
    with _without_sigpipe():
        had_unwritten_text = not _flush(stream)
        _succeeds(write)
        if not _flush(stream) and not had_unwritten_text:
            _drop_unwritten_text(stream)


def _succeeds(action: Callable[[], object]) -> bool:
    try:
        action()
    except Exception as error:
        pass_on_signal(error)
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


@contextlib.contextmanager
def _without_sigpipe() -> Iterator[None]:
    """Python ignores SIGPIPE. If the program has restored it, writing to a broken pipe would kill the process."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGPIPE) is signal.SIG_IGN:
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        yield
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
