"""The launch_blocking guard, which sets CUDA_LAUNCH_BLOCKING. The driver reads it only once, when CUDA starts."""

import os

from .._guard import Guard, GuardStatus
from .._settings import Settings
from . import driver

VARIABLE = "CUDA_LAUNCH_BLOCKING"


class BlockingGuard(Guard):
    def __init__(self) -> None:
        self._has_set_it = False
        self._earlier_value: str | None = None
        #: Whether the driver started while the variable was set by us. If so, launches block for good.
        self.driver_has_it = False

    def start(self, settings: Settings) -> None:
        if self.driver_has_it or os.environ.get(VARIABLE) == "1":
            return
        if driver.started():
            # Setting the variable at this point would only make torch stop saying that its errors are asynchronous.
            self.mark_failed(
                "it is too late, because CUDA has started",
                "Call gpuguard.install() before anything uses CUDA, even torch.cuda.is_available().",
            )
            return
        self._has_set_it = True
        self._earlier_value = os.environ.get(VARIABLE)
        os.environ[VARIABLE] = "1"

    def stop(self) -> None:
        if not self._has_set_it:
            return
        self._has_set_it = False
        self.driver_has_it = driver.started()
        if self._earlier_value is None:
            os.environ.pop(VARIABLE, None)
        else:
            os.environ[VARIABLE] = self._earlier_value

    def status(self) -> GuardStatus:
        return GuardStatus("active", f"{VARIABLE}=1")
