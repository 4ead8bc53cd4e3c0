"""State of the guards that are still modules."""

from ._guard import PACKAGE, CacheStatus, GuardStatus, log, warn_once
from ._imports import torch_has_started_cuda
from ._settings import Settings

__all__ = ["PACKAGE", "CacheStatus", "GuardStatus", "log", "torch_has_started_cuda", "warn_once"]

settings: Settings | None = None
failures: dict[str, str] = {}


def fail(guard: str, cause: object, consequence: str = "The job goes on without it.") -> None:
    if guard not in failures:
        reason = f"{type(cause).__name__}: {cause}" if isinstance(cause, BaseException) else str(cause)
        failures[guard] = reason
        warn_once(f"gpuguard's {guard} guard failed ({reason}). {consequence}")
