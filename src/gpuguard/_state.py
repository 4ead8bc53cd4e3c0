"""What every layer may know: the settings in force, which guards have failed, and how to say so."""

import logging
import os
import sys
import warnings
from dataclasses import dataclass
from typing import Literal

from ._errors import GuardWarning
from ._settings import Settings

PACKAGE = os.path.dirname(__file__) + os.sep

log = logging.getLogger("gpuguard")

#: The settings in force, or None while gpuguard is off. Only `_scopes` assigns it.
settings: Settings | None = None

#: Why each failed guard failed, by the guard's name.
failures: dict[str, str] = {}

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


def torch_has_started_cuda() -> bool:
    """Imports no torch."""
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())


def warn_once(message: str) -> None:
    """Warn at the user's line. This never raises, because a guard must not kill the job."""
    if message in _warned:
        return
    _warned.add(message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(message, GuardWarning, stacklevel=level)
    except GuardWarning as warning:  # -W error
        warnings.showwarning(warning, GuardWarning, frame.f_code.co_filename, frame.f_lineno)


def fail(guard: str, cause: object, consequence: str = "The job goes on without it.") -> None:
    """Mark a guard as failed in `status()`, with one warning."""
    if guard not in failures:
        reason = f"{type(cause).__name__}: {cause}" if isinstance(cause, BaseException) else str(cause)
        failures[guard] = reason
        warn_once(f"gpuguard's {guard} guard failed ({reason}). {consequence}")
