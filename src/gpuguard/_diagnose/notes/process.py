"""Gathers what an explanation may use of this process. Nothing here starts CUDA or waits for the GPU."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from ..._cuda import blocking, watchdog
from ..._explain.error_evidence import ProcessFacts
from ..._guard import Guard
from ..._settings import Settings
from ..._explain import cupy_wheels
from ..._explain import python_headers as host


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


def _describe_watchdog() -> str | None:
    watched = watchdog.watched_devices()
    return None if watched is None else watchdog.describe(watched)


def gather_facts(
    settings: Settings | None, chosen: Mapping[str, Any], in_scope: bool, guards: Mapping[str, Guard]
) -> ProcessFacts:
    # The driver reads the variable once, so launches stay blocking after a scope that set it has closed.
    driver_blocks = getattr(guards.get("launch_blocking"), "driver_has_it", False)
    return ProcessFacts(
        settings=settings,
        chosen=chosen,
        in_scope=in_scope,
        failed_guards={name for name, guard in guards.items() if guard.failure},
        environment=dict(os.environ),
        has_torch=sys.modules.get("torch") is not None,
        has_cupy="cupy" in sys.modules or "cupy_backends" in sys.modules,
        on_wsl=host.is_wsl(),
        launch_blocking=driver_blocks or os.environ.get(blocking.VARIABLE) == "1",
        cudnn_enabled=getattr(sys.modules.get("torch.backends.cudnn"), "enabled", True),
        missing_python_header=host.missing_python_header(),
        python_headers_package=host.PYTHON_HEADERS,
        watchdog=_describe_watchdog,
        cupy_wheel_advice=cupy_wheels.advice_for_this_process,
    )
