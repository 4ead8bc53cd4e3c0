"""The kernel guard, which loads the fused kernel on each device and stops using it if it ever fails."""

import threading
from types import ModuleType
from typing import TYPE_CHECKING

from .._guard import BUG, Guard, GuardStatus

if TYPE_CHECKING:
    from .launcher import Launcher

_FALLBACK = "The checks go on without it, which is slower."


class KernelGuard(Guard):
    """A device's first check loads the kernel. It is never unloaded, since a captured CUDA graph may launch it.

    The launcher is imported only then, which keeps `install()` fast.
    """

    def __init__(self) -> None:
        #: By device, for those on which the kernel has passed its test. It is emptied if the kernel is disabled.
        self.launchers: dict[int, Launcher] = {}
        self._lock = threading.RLock()

    def load(self, device: int) -> "Launcher":
        """Return the device's launcher, loading and testing the kernel if need be. A graph capture forbids that."""
        from .launcher import Launcher, verify

        with self._lock:
            if device not in self.launchers:
                launcher = Launcher(device)
                verify(launcher)
                self.launchers[device] = launcher
            return self.launchers[device]

    def disable(self, cause: object) -> None:
        """Stop using the kernel on every device, and warn."""
        from .._cuda.driver import DriverError
        from .launcher import KernelError

        is_renamed_in_torch = isinstance(cause, AttributeError) and isinstance(cause.obj, ModuleType)
        is_the_machines = is_renamed_in_torch or isinstance(cause, DriverError | KernelError | ImportError | OSError)
        is_our_bug = isinstance(cause, Exception) and not is_the_machines
        self.mark_failed(cause, f"{BUG} {_FALLBACK}" if is_our_bug else _FALLBACK)
        self.launchers.clear()

    def status(self) -> GuardStatus:
        if not self.launchers:
            return GuardStatus("waiting", "no CUDA tensor has been checked")
        devices = ", ".join(f"cuda:{device}" for device in sorted(self.launchers))
        return GuardStatus("active", f"passed its test on {devices}")

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self.launchers.clear()
