"""Runs a call's checks as its policy says: with the fused kernel where it can, and with plain torch where it must."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._cuda import driver
from .._cuda.devices import is_capturing, syncs_allowed
from .._errors import OutOfRangeError
from .._findings.out_of_range import CallInfo, OutOfRangeFinding
from .._guard import warn_once
from .._kernel.launcher import Capturing, Launcher
from .._kernel.layout import KernelResult
from .._torch import clock
from .._torch.private.cuda import raw_stream_getter
from .._torch.private.state import DisableTorchFunction, gradients_are_off
from . import reference
from .call import NOT_CUDA, Call
from .operands import operands_of
from .policy import Policy
from .range_check import RangeCheck
from .reporter import Evidence, finding_from_result
from .shared_state import SharedState

_SKIPPED_IN_CAPTURE = (
    "gpuguard skipped a check while a CUDA graph was captured, so that graph's replays are unchecked. Only the fused "
    "kernel can be captured, and only after its first use on the device: run one step before you capture."
)


Detection = tuple[OutOfRangeFinding, Evidence]


def _is_clean(check: RangeCheck, device: int) -> bool:
    if reference.is_clean(check):
        return True
    if device == NOT_CUDA or not check.array.is_cpu or not check.array.is_pinned():
        return False
    # A non-blocking copy may still be filling this index. torch would read it on the stream, after that copy.
    with syncs_allowed(torch.device("cuda", device)):
        torch.cuda.current_stream(device).synchronize()
    return reference.is_clean(check)


class Checker:
    """Its methods return errors instead of raising them, so that callers can tell those from gpuguard's own bugs."""

    def __init__(self, shared: SharedState, use_kernel: bool) -> None:
        self.shared = shared
        self._kernel = shared.kernel if use_kernel else None
        #: The kernel guard's own dictionary, which it empties if the kernel is disabled.
        self.launchers = shared.kernel.launchers if use_kernel else {}

    @functools.cached_property
    def _current_stream(self) -> Callable[[int], int]:
        """It is looked up at its first use, since only a CUDA build of torch has it."""
        return raw_stream_getter()

    def launcher(self, device: int) -> Launcher | None:
        """Return the device's launcher, or None if the fused kernel cannot be used for this call."""
        launcher = self.launchers.get(device)
        if launcher:
            return launcher if launcher.is_usable() else None
        if device == NOT_CUDA or self._kernel is None or self._kernel.failure or is_capturing(device):
            return None
        try:
            if torch.version.hip:
                raise ImportError("it is CUDA code, and this is a ROCm build of torch")
            self._current_stream(device)  # If torch lacks this function, the kernel is of no use.
            return None if driver.foreign_context(device) else self._kernel.load(device)
        except Exception as error:
            self.disable_kernel(error)
            return None

    def disable_kernel(self, error: Exception) -> None:
        """Fall back to plain torch for good. A sticky error is the program's and not the kernel's, so it is raised."""
        if isinstance(error, driver.DriverError) and error.is_sticky:
            raise error
        if self._kernel:
            self._kernel.disable(error)

    def check(self, call: Call, policy: Policy) -> OutOfRangeError | None:
        """Check a call, and return the error to raise in place of running it, if that is known by now."""
        if policy.syncs(call.site.calls, call.locator.asserts):
            return self.check_now(call, policy)
        # In `logits[torch.arange(n), labels]`, one index is on the CPU. Checking that at once needs no sync.
        on_host = [check for check in call.ranges if check.array.is_cpu]
        on_device = [check for check in call.ranges if not check.array.is_cpu]
        was_recorded = call.locator.asserts and self._record(call._replace(ranges=on_device))
        if was_recorded or policy.is_watched:
            return self.check_now(call._replace(ranges=on_host), policy) if on_host else None
        return self.check_now(call, policy)

    def check_now(self, call: Call, policy: Policy) -> OutOfRangeError | None:
        """Check with a sync, whatever the policy's action. A graph capture forbids that, so there it records."""
        try:
            finding = self.find(call)
        except Capturing:
            if not self._record(call) and not policy.is_watched:
                warn_once(_SKIPPED_IN_CAPTURE)
            return None
        return self.shared.reporter.error(finding, call.outcome_if_raised) if finding else None

    def find(self, call: Call) -> OutOfRangeFinding | None:
        """Detect, and return any finding with its diagnosis."""
        detection = self.detect(call)
        if detection is None:
            return None
        with DisableTorchFunction():
            return self.shared.reporter.diagnose(*detection)

    def detect(self, call: Call) -> Detection | None:
        """Sync, and return the call's first bad value, if it has one. Raise Capturing if nothing may sync."""
        result = None
        launcher = self.launcher(call.device)
        if launcher:
            try:
                operands = operands_of(call.ranges, call.device)
                if operands:
                    result = launcher.check(self._current_stream(call.device), operands)
                if operands is not None and result is None:
                    return None
            except Capturing:
                raise
            except Exception as error:
                self.disable_kernel(error)
        if call.device != NOT_CUDA and is_capturing(call.device):
            raise Capturing
        with DisableTorchFunction():
            return self._detect_with_torch(call, result)

    def _record(self, call: Call) -> bool:
        """Launch the check without a sync. Return False if the fused kernel cannot do it."""
        launcher = self.launcher(call.device)
        if launcher is None:
            return False
        self.shared.async_findings.start_polling(launcher)
        shapes = call.locator.shapes(call.ranges)
        try:
            operands = operands_of(call.ranges, call.device, shapes)
            if operands:
                stream = self._current_stream(call.device)
                call.site.note_launch(launcher.record(stream, operands, call.site.number), stream, gradients_are_off())
        except Exception as error:
            self.disable_kernel(error)
            return False
        return operands is not None

    def _detect_with_torch(self, call: Call, result: KernelResult | None) -> Detection | None:
        """Look for a bad value with plain torch, and gather the facts about it.

        If the kernel has given a result, this confirms it. A bug in here then costs only detail.
        """
        try:
            dense = (check for check in call.ranges if check.array.layout is torch.strided)
            failed = next((check for check in dense if not _is_clean(check, call.device)), None)
            finding, values = self._examine(call, failed) if failed else (None, None)
        except Exception as error:
            if result is None:
                raise
            self.shared.reporter.guard.report_bug(error)
            return finding_from_result(result, call.site.call, call.device), Evidence()
        if failed is None or finding is None:
            if result and self._kernel:
                self._kernel.disable("it reported a bad value where torch finds none")
            return None
        # A DataLoader's worker runs ahead of the training loop, and its clock stands still.
        step = clock.backward_passes + 1 if clock.is_running and not torch.utils.data.get_worker_info() else None
        finding = finding._replace(step=step, gradients_are_off=gradients_are_off())
        return call.site.count_finding(finding), Evidence(values, failed.array)

    def _examine(self, call: Call, check: RangeCheck) -> tuple[OutOfRangeFinding | None, Tensor]:
        """Return the finding for a check that has failed, and its values on the host."""
        device = check.array.device
        check = reference.on_host(check)
        info = CallInfo(call.locator.name)
        tensors = ""
        with self.shared.reporter.guard.contain_internal_errors():
            info, check, tensors = call.locator.describe(check, call.args)
        finding = reference.examine(check, info)
        if finding and tensors:
            finding = finding._replace(tensors=f"{tensors}, {device}")
        return finding, check.array
