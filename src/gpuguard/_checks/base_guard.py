"""What the guards that run range checks have in common."""

from .._cuda.driver import DriverError
from .._explain import sticky
from .._guard import Guard
from .._settings import Settings
from .._torch.hooks import Hooks
from .checker import Checker
from .shared_state import SharedState


def is_sticky_error(error: Exception) -> bool:
    """Return whether an error, the driver's or torch's, only says that the program had already lost its context."""
    return error.is_sticky if isinstance(error, DriverError) else sticky.is_sticky_error(error)


class RangeGuard(Guard):
    def __init__(self, shared: SharedState, hooks: Hooks) -> None:
        self.shared = shared
        self.hooks = hooks

    def make_checker(self, settings: Settings) -> Checker:
        return Checker(self.shared, use_kernel=settings.kernel == "fused")

    def has_kernel(self, settings: Settings) -> bool:
        return settings.kernel == "fused" and not self.shared.kernel.failure

    def report_bug(self, error: Exception) -> None:
        """An earlier assert of the program's may surface in a check. That is no bug, and torch is about to raise it."""
        if not is_sticky_error(error):
            super().report_bug(error)
