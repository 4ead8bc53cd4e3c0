"""The fused kernel. This package takes pointers, and knows no tensors."""

import threading
from typing import TYPE_CHECKING

from .._guard import BUG, Guard, GuardStatus

if TYPE_CHECKING:
    from .launcher import Launcher


class Kernel(Guard):
    """It is loaded by the first check on each device, and stays loaded, since a captured graph may launch it."""

    def __init__(self) -> None:
        #: The devices on which the kernel has passed its test. Empty once it has given up.
        self.launchers: dict[int, Launcher] = {}
        self._lock = threading.RLock()

    def load(self, device: int) -> "Launcher":
        """Not while this thread captures a graph."""
        from . import known_answers
        from .launcher import Launcher

        with self._lock:
            if device not in self.launchers:
                loaded = Launcher(device)
                known_answers.verify(loaded)
                self.launchers[device] = loaded
            return self.launchers[device]

    def give_up(self, cause: object) -> None:
        """The cause is a bug of ours, unless it is the machine's refusal or a wrong answer."""
        from .._cuda.driver import DriverError
        from .launcher import KernelError

        is_bug = isinstance(cause, Exception) and not isinstance(
            cause, DriverError | KernelError | ImportError | OSError
        )
        self.fail(cause, f"{BUG} " * is_bug + "Plain torch operators will check instead, which is slower.")
        self.launchers.clear()

    def status(self) -> GuardStatus:
        if not self.launchers:
            return GuardStatus("waiting", "no CUDA tensor has been checked")
        return GuardStatus("active", "passed its test on " + ", ".join(f"cuda:{n}" for n in sorted(self.launchers)))

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self.launchers.clear()
