"""Runs a call's checks as its policy says: with the fused kernel where it can, and with plain torch where it must."""

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._cuda import driver
from .._cuda.devices import is_capturing, syncs_allowed
from .._errors import OutOfRangeError
from .._findings import outcomes
from .._findings.kinds import KINDS
from .._findings.out_of_range import OutOfRangeFinding
from .._guard import warn_once
from .._kernel import layout
from .._kernel.launcher import Capturing, Launcher
from .._kernel.layout import Description, KernelResult, Operand
from .._signals import pass_on_signal
from .._torch import clock
from .._torch.private.state import DisableTorchFunction, gradients_are_off, raw_stream_getter
from . import reference
from .call import NOT_CUDA, Call, RangeCheck, Ranges
from .locator import Locator, describe_running
from .policy import Policy
from .reporter import Evidence, finding_from_result

if TYPE_CHECKING:
    from .shared import SharedState

_SKIPPED_IN_CAPTURE = (
    "gpuguard skipped a check while a CUDA graph was captured, so that graph's replays are unchecked. Only the fused "
    "kernel can be captured, and only after its first use on the device: run one step before you capture."
)
_ELEMENT_TYPES = {getattr(torch, name): element for name, element in layout.ELEMENT_TYPES.items()}


@functools.lru_cache(maxsize=1024)
def _describe(kind_number: int, dtype: torch.dtype, shape: Sequence[int], *rest: Any) -> Description | None:
    element = _ELEMENT_TYPES.get(dtype)
    if element is None or len(shape) > layout.MAX_RANK:
        return None
    return layout.describe(KINDS[kind_number].test, kind_number, element, shape, *rest)


def operands_of(ranges: Ranges, device: int, copy_dtypes: Sequence[torch.dtype] = ()) -> list[Operand] | None:
    """Return an operand for each array that is not empty, or None if the kernel cannot read them all on this device.

    With `copy_dtypes`, the caller fills in the copies' addresses.
    """
    operands = []
    for index, check in enumerate(ranges):
        tensor = check.array
        try:
            address = tensor.data_ptr()
            strides = None if tensor.is_contiguous() else tensor.stride()
            shape = tensor.shape if strides or check.shape is None else check.shape
        except RuntimeError as error:  # It is sparse or nested.
            pass_on_signal(error)
            return None
        copy_width = copy_dtypes[index].itemsize if copy_dtypes else 0
        description = _describe(
            check.kind.number, tensor.dtype, shape, strides, check.low, check.high, check.ignored, copy_width
        )
        if description is None or tensor.get_device() != device:
            return None
        if description.blocks:
            if not address or address % description.element_width:
                return None
            operands.append(Operand(address, 0, description))
    return operands if len(operands) <= layout.MAX_OPERANDS else None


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

    def __init__(self, shared: "SharedState", use_kernel: bool) -> None:
        self.shared = shared
        self._kernel = shared.kernel if use_kernel else None
        #: The kernel guard's own dictionary, which it empties if the kernel is disabled.
        self.launchers = shared.kernel.launchers if use_kernel else {}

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
            raw_stream_getter()  # If torch lacks this function, the kernel is of no use.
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
        if policy.syncs(call.site.calls, call.site.asserts):
            return self.check_now(call, policy)
        # In `logits[torch.arange(n), labels]`, one index is on the CPU. Checking that at once needs no sync.
        on_host = [check for check in call.ranges if check.array.is_cpu]
        on_device = [check for check in call.ranges if not check.array.is_cpu]
        was_recorded = call.site.asserts and self._record(call._replace(ranges=on_device))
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
        outcome = outcomes.NOT_RUN if call.device == NOT_CUDA else outcomes.NOT_RUN_ON_GPU
        return self.shared.reporter.error(finding, outcome) if finding else None

    def find_in_targets(self, name: str, check: RangeCheck, targets: Tensor) -> OutOfRangeFinding | None:
        """Do as `find`, for a function of this name that is no operator."""
        device = targets.get_device() if targets.is_cuda else NOT_CUDA
        call = Locator(self.shared.sites, name).locate(sys._getframe(1), [check], [targets], device)
        call.site.calls += 1
        return self.find(call)

    def find(self, call: Call) -> OutOfRangeFinding | None:
        """Sync, and return the call's first bad value with its diagnosis. Raise Capturing if nothing may sync."""
        result = None
        launcher = self.launcher(call.device)
        if launcher:
            try:
                operands = operands_of(call.ranges, call.device)
                if operands:
                    result = launcher.check(raw_stream_getter()(call.device), operands)
                if operands is not None and result is None:
                    return None
            except Capturing:
                raise
            except Exception as error:
                self.disable_kernel(error)
        if call.device != NOT_CUDA and is_capturing(call.device):
            raise Capturing
        with DisableTorchFunction():
            return self._find_with_torch(call, result)

    def _record(self, call: Call) -> bool:
        """Launch the check without a sync. Return False if the fused kernel cannot do it."""
        launcher = self.launcher(call.device)
        if launcher is None:
            return False
        self.shared.async_findings.start_polling(launcher)
        try:
            operands = operands_of(call.ranges, call.device)
            if operands:
                stream = raw_stream_getter()(call.device)
                call.site.note_launch(launcher.record(stream, operands, call.site.number), stream, gradients_are_off())
        except Exception as error:
            self.disable_kernel(error)
            return False
        return operands is not None

    def _find_with_torch(self, call: Call, result: KernelResult | None) -> OutOfRangeFinding | None:
        """If the kernel has given a result, this confirms it. A bug in here then costs only detail."""
        reporter = self.shared.reporter
        try:
            dense = (check for check in call.ranges if check.array.layout is torch.strided)
            failed = next((check for check in dense if not _is_clean(check, call.device)), None)
            on_host = reference.on_host(failed).as_passed() if failed else None
            finding = reference.examine(on_host, call.site.call) if on_host else None
        except Exception as error:
            if result is None:
                raise
            reporter.guard.report_bug(error)
            return reporter.diagnose(finding_from_result(result, call.site.call, call.device), Evidence())
        if failed is None or on_host is None or finding is None:
            if result and self._kernel:
                self._kernel.disable("it reported a bad value where torch finds none")
            return None
        with reporter.guard.contain_internal_errors():
            info, tensors = describe_running(call, on_host)
            finding = finding._replace(call=info, tensors=tensors and f"{tensors}, {failed.array.device}")
        # A DataLoader's worker runs ahead of the training loop, and its clock stands still.
        step = clock.backward_passes + 1 if clock.is_running and not torch.utils.data.get_worker_info() else None
        finding = finding._replace(step=step, gradients_are_off=gradients_are_off())
        return reporter.diagnose(call.site.count_finding(finding), Evidence(on_host.array, failed.array))
