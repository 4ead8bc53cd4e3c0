"""The base class of every guard, how a guard contains its own bugs, and how it warns."""

import contextlib
import logging
import os
import sys
import warnings
from dataclasses import dataclass
from types import TracebackType
from typing import Literal

from ._errors import GuardWarning
from ._settings import Settings
from ._signals import comes_from_signal_handler
from ._stderr import harmlessly
from ._text import printable

#: gpuguard's folder.
PACKAGE = os.path.dirname(__file__) + os.sep
BUG = "This is a bug in gpuguard, and not in your program."
#: The name of any thread of ours that only polls host memory, and never calls torch.
WATCHER_THREAD = "gpuguard-watcher"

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
    #: Why it has failed. `status()` shows this in place of the guard's own answer.
    failure: str | None = None

    def start(self, settings: Settings) -> None:
        """Turn on. It is called again whenever the settings change. If it raises, the guard is stopped for good."""

    def stop(self) -> None:
        """Turn off. It must cope with a `start` that failed halfway."""

    def status(self) -> GuardStatus:
        """Return what the guard is doing. It is asked only while the guard is wanted and has not failed."""
        raise NotImplementedError

    def start_over(self) -> None:
        """Forget what has been reported, at `install()` and `uninstall()`. A scope may open at every step."""

    def after_fork(self) -> None:
        """Reset whatever a forked child cannot use, such as locks, threads and CUDA's state. It runs in the child."""

    def mark_failed(self, cause: object, consequence: str = "The job goes on without it.") -> None:
        """Warn once, and show the failure in `status()`."""
        if isinstance(cause, BaseException) and comes_from_signal_handler(cause):
            raise cause
        if self.failure is None:
            text = f"{type(cause).__name__}: {cause}" if isinstance(cause, BaseException) else str(cause)
            self.failure = printable(text)
            warn_once(f"gpuguard's {self.name} guard failed ({self.failure}). {consequence}")

    def report_bug(self, error: Exception) -> None:
        """Warn of an exception that nothing expected. The guard stays on, since its next task may go well."""
        self.mark_failed(error, f"{BUG} The job goes on.")
        harmlessly(lambda: log.debug("The %s guard raised", self.name, exc_info=error))

    def contain_internal_errors(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that hands any Exception to `report_bug`, and keeps it from the program."""
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        self.report_bug(error)
        return True


def hide_own_frames(error: BaseException, package: str = PACKAGE) -> None:
    """Cut gpuguard's frames from the start of a traceback, just before a bare `raise` passes the error to the program.

    `package` is bound early, because a hook may call this while Python shuts down and has emptied this module.
    """
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith(package):
        entry = entry.tb_next
    error.__traceback__ = entry


def warn(message: str) -> None:
    """Warn at the line that called gpuguard. This never raises, because a guard must not kill the job."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    place = (frame.f_code.co_filename, frame.f_lineno)
    module = frame.f_globals.get("__name__", "<string>")

    def issue() -> None:
        try:
            warnings.warn_explicit(message, GuardWarning, *place, module)
        except GuardWarning as warning:  # The program has made warnings errors.
            warnings.showwarning(warning, GuardWarning, *place)

    harmlessly(issue)


def warn_once(message: str) -> None:
    """Warn, unless this process has already given the same warning."""
    if message not in _warned:
        _warned.add(message)
        warn(message)
