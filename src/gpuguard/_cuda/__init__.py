"""The fused kernel and the driver beneath it. This layer takes pointers and knows no tensors."""

import os
import threading
from typing import TYPE_CHECKING

from .. import _state
from .._settings import Settings
from .._state import GuardStatus

if TYPE_CHECKING:
    from .launcher import Launcher

#: The devices on which the kernel is loaded and has passed its test.
launchers: "dict[int, Launcher]" = {}
_lock = threading.RLock()


def load(device: int, stream: int) -> "Launcher":
    """Load and test the kernel at first use. The stream must not be capturing."""
    from . import known_answers
    from .launcher import Launcher

    with _lock:
        if device not in launchers:
            loaded = Launcher(device, stream)
            known_answers.verify(loaded, stream)
            launchers[device] = loaded
        return launchers[device]


def give_up(cause: object) -> None:
    _state.fail("kernel", cause, "Plain torch operators will check instead, which is slower.")


def start(settings: Settings) -> None:
    """The kernel is loaded by the first check on each device."""


def stop() -> None:
    """It stays loaded, since a captured graph may still launch it."""


def status() -> GuardStatus:
    if not launchers:
        return GuardStatus("waiting", "no CUDA tensor has been checked")
    return GuardStatus("active", "passed its test on " + ", ".join(f"cuda:{n}" for n in sorted(launchers)))


def _forget() -> None:
    """A forked child inherits neither the contexts nor the mapped memory."""
    global _lock
    _lock = threading.RLock()
    launchers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
