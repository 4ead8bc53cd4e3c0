"""Gathers what an explanation may use of this process. Nothing here starts CUDA or waits for the GPU."""

import os
import sys
from collections.abc import Mapping
from typing import Any, Protocol

from ..._cuda import blocking, watchdog
from ..._explain.catalogue.entry import Entry
from ..._explain.error_evidence import ProcessFacts
from ..._guard import Guard
from ..._settings import Settings
from . import host


class SessionView(Protocol):
    """What a note needs to know of gpuguard's session."""

    @property
    def settings(self) -> Settings | None: ...

    @property
    def chosen(self) -> Mapping[str, Any]:
        """The settings that an argument, a variable or a scope gave."""

    @property
    def in_scope(self) -> bool:
        """Whether a `guard()` block is open."""

    @property
    def guards(self) -> Mapping[str, Guard]: ...

    def late_reports(self, context_lost: bool, brief: bool = False) -> list[tuple[str, bool]]:
        """Return the findings that may lie behind an asynchronous error, each with whether it surely is the cause."""


def has_failed(session: SessionView, guard_name: str) -> bool:
    guard = session.guards.get(guard_name)
    return bool(guard and guard.failure)


def launches_are_blocking(session: SessionView) -> bool:
    # The driver reads the variable once, so launches stay blocking after a scope that set it has closed.
    driver_has_it = getattr(session.guards.get("launch_blocking"), "driver_has_it", False)
    return driver_has_it or os.environ.get(blocking.VARIABLE) == "1"


def misplaced_launch_blocking() -> list[str]:
    """Return a sentence for each attempt to set CUDA_LAUNCH_BLOCKING that has no effect."""
    name = blocking.VARIABLE
    if os.environ.get(name) == "1":
        return []
    attempts = {
        "a Python variable": hasattr(sys.modules.get("__main__"), name),
        "an argument of the program": any(argument.startswith(name) for argument in sys.argv[1:]),
    }
    return [
        f"{name} is {attempt} here, which has no effect: it must be an environment variable."
        for attempt, was_made in attempts.items()
        if was_made
    ]


def gather_facts(session: SessionView, entry: Entry) -> ProcessFacts:
    """Return the facts for an explanation. The driver is asked only if this entry's advice needs it."""
    watched = watchdog.watched_devices() if entry.mentions_watchdog else None
    return ProcessFacts(
        settings=session.settings,
        environment=dict(os.environ),
        on_wsl=host.is_wsl(),
        launch_blocking=launches_are_blocking(session),
        cudnn_enabled=getattr(sys.modules.get("torch.backends.cudnn"), "enabled", True),
        missing_python_header=host.missing_python_header(),
        python_headers_package=host.PYTHON_HEADERS,
        watchdog=None if watched is None else watchdog.describe(watched),
    )
