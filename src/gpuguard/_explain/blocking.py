"""The launch_blocking guard. The driver reads the variable once, when CUDA starts."""

import os
import sys

from .. import _state
from .._cuda import driver
from .._settings import Settings
from .._state import GuardStatus

_NAME = "CUDA_LAUNCH_BLOCKING"

_replaced: list[str | None] = []  # the earlier value, while ours is set
_driver_has_it = False


def is_set() -> bool:
    return _driver_has_it or os.environ.get(_NAME) == "1"


def mistakes() -> list[str]:
    """Attempts to set the variable that have no effect."""
    attempts = {
        "a Python variable": hasattr(sys.modules.get("__main__"), _NAME),
        "an argument of the program": any(argument.startswith(_NAME) for argument in sys.argv[1:]),
    }
    return [
        f"{_NAME} is {what} here, which has no effect: it must be an environment variable."
        for what, tried in attempts.items()
        if tried and not is_set()
    ]


def start(settings: Settings) -> None:
    if is_set():
        return
    if driver.started():
        # Setting it now would only make torch leave out its remark that errors are reported late.
        _state.fail(
            "launch_blocking",
            "it is too late, because CUDA has started",
            "Call gpuguard.install() before anything uses CUDA, even torch.cuda.is_available().",
        )
        return
    _replaced.append(os.environ.get(_NAME))
    os.environ[_NAME] = "1"


def stop() -> None:
    global _driver_has_it
    if _replaced:
        earlier, _driver_has_it = _replaced.pop(), driver.started()
        os.environ.pop(_NAME, None)
        if earlier is not None:
            os.environ[_NAME] = earlier


def status() -> GuardStatus:
    return GuardStatus("active", f"{_NAME}=1")
