"""The launch_blocking guard. The driver reads the variable once, when CUDA starts."""

import os

from .._guard import Guard, GuardStatus
from .._settings import Settings
from . import driver

VARIABLE = "CUDA_LAUNCH_BLOCKING"


class BlockingGuard(Guard):
    def __init__(self) -> None:
        self._replaced: list[str | None] = []  # the earlier value, while ours is set
        #: Whether the driver read the variable while ours was set.
        self.driver_has_it = False

    def start(self, settings: Settings) -> None:
        if self.driver_has_it or os.environ.get(VARIABLE) == "1":
            return
        if driver.started():
            # Setting it now would only make torch leave out its remark that errors are reported late.
            self.fail(
                "it is too late, because CUDA has started",
                "Call gpuguard.install() before anything uses CUDA, even torch.cuda.is_available().",
            )
            return
        self._replaced.append(os.environ.get(VARIABLE))
        os.environ[VARIABLE] = "1"

    def stop(self) -> None:
        if self._replaced:
            earlier, self.driver_has_it = self._replaced.pop(), driver.started()
            os.environ.pop(VARIABLE, None)
            if earlier is not None:
                os.environ[VARIABLE] = earlier

    def status(self) -> GuardStatus:
        return GuardStatus("active", f"{VARIABLE}=1")
