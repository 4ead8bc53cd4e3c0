"""What every guard is, and how it says that it has failed."""

import contextlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ._errors import GuardWarning
from ._settings import Settings

PACKAGE = os.path.dirname(__file__) + os.sep
BUG = "This is a bug in gpuguard, and not in your program."

log = logging.getLogger("gpuguard")
_warned: set[str] = set()


@dataclass(frozen=True)
class GuardStatus:
    state: Literal["active", "waiting", "off", "failed"]
    reason: str


@dataclass(frozen=True)
class CacheStatus:
    state: str
    path: str | None
    reason: str


class Guard:
    """One protection. It owns its patches and its failure, and the session turns it on and off."""

    #: Its name in `status()`.
    name: str
    #: The settings in force, or None while it is off. The session assigns them before `start` and `stop`.
    settings: Settings | None = None
    #: Why it failed. `status()` shows this in place of the guard's own answer.
    failure: str | None = None

    def start(self, settings: Settings) -> None:
        """Called again whenever the settings change. If it raises, the guard is stopped for good."""

    def stop(self) -> None:
        """Must cope with a `start` that failed halfway."""

    def status(self) -> GuardStatus:
        raise NotImplementedError

    def after_fork(self) -> None:
        """Called in the child, which inherits neither threads nor CUDA contexts."""

    def fail(self, cause: object, consequence: str = "The job goes on without it.") -> None:
        """Warn once, and show in `status()`."""
        if isinstance(cause, BaseException) and _is_from_a_signal(cause):
            raise cause
        if self.failure is None:
            self.failure = f"{type(cause).__name__}: {cause}" if isinstance(cause, BaseException) else str(cause)
            warn_once(f"gpuguard's {self.name} guard failed ({self.failure}). {consequence}")

    def fault(self, error: Exception) -> None:
        """An exception that nothing expected. The guard stays on, since its next job may go well."""
        log.debug("The %s guard raised", self.name, exc_info=error)
        self.fail(error, f"{BUG} The job goes on.")

    @contextlib.contextmanager
    def harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault(error)


def _is_from_a_signal(error: BaseException) -> bool:
    """The program's signal handler may raise while gpuguard runs. It is given the frame that it interrupts."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_back and not frame.f_code.co_filename.startswith(PACKAGE):
            given = [each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])]
            if any(value is frame.f_back for value in given):
                return True
    return False


def warn(message: str) -> None:
    """Warn at the user's line. This never raises, because a guard must not kill the job."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(message, GuardWarning, stacklevel=level)
    except GuardWarning as warning:  # -W error
        warnings.showwarning(warning, GuardWarning, frame.f_code.co_filename, frame.f_lineno)


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warn(message)
