"""The ways to run a check: wait for it, record it, or defer it. Which one is used is up to the mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _torch_compat
from .._cuda import driver
from .._cuda.devices import is_capturing
from .._kernel import layout
from .._kernel.launcher import Capturing, Launcher
from .._kernel.layout import Description, Region, Report
from .._kernel.loader import Kernel
from .._report.kinds import ROLES
from .._report.out_of_range import Finding, Site
from .._torch_compat import DisableTorchFunction
from . import reference
from . import surroundings as evidence
from .async_findings import CallSite, Inbox, from_report
from .range_check import Bound, Bounds, Shapes

_FORMATS = {getattr(torch, name): element for name, element in layout.FORMATS.items()}


class Origin(Protocol):
    """Whatever knows where a check came from."""

    name: str
    group: str
    #: Whether torch's CUDA kernel asserts on a bad value.
    asserts: bool

    def shapes(self, bounds: Bounds) -> Shapes | None:
        """None if torch has reshaped nothing."""

    def describe(self, bound: Bound, args: Sequence[Any]) -> tuple[Site, Bound, str]:
        """The call, the bound as the user passed it, and the text that lists the call's tensors."""


@functools.lru_cache(maxsize=1024)
def _describe(role: int, dtype: torch.dtype, shape: Sequence[int], *rest: Any) -> Description | None:
    element = _FORMATS.get(dtype)
    return layout.describe(ROLES[role], element, shape, *rest) if element and len(shape) <= layout.MAX_RANK else None


def regions_of(
    bounds: Bounds, device: int, shapes: Shapes | None = None, copy_types: Sequence[torch.dtype] = ()
) -> list[Region] | None:
    """None unless every array is plain memory on the operator's own device."""
    regions = []
    for index, bound in enumerate(bounds):
        tensor = bound.array
        try:
            address, shape, strides = tensor.data_ptr(), tensor.shape, None
            if not tensor.is_contiguous():
                strides = tensor.stride()
            elif shapes:
                shape = shapes[index] or shape
        except RuntimeError:  # sparse or nested
            return None
        copy_width = copy_types[index].itemsize if copy_types else 0
        facts = _describe(
            bound.role.number, tensor.dtype, shape, strides, bound.low, bound.high, bound.ignored, copy_width
        )
        if facts is None or tensor.get_device() != device:
            return None
        if facts.blocks:
            if not address or address % facts.width:
                return None
            regions.append((address, 0, facts))
    return regions if len(regions) <= layout.MAX_OPERANDS else None


class Checker:
    """Uses the fused kernel where it can, and plain torch where it must. A `device` of -1 is not a CUDA one."""

    def __init__(self, kernel: Kernel | None, inbox: Inbox) -> None:
        self.kernel, self.inbox = kernel, inbox
        self.launchers = kernel.launchers if kernel else {}

    @functools.cached_property
    def stream(self) -> Callable[[int], int]:
        """Only a CUDA build of torch has it."""
        return _torch_compat.raw_stream  # type: ignore[no-any-return]

    def launcher(self, device: int) -> Launcher | None:
        if launcher := self.launchers.get(device):
            return launcher
        if device < 0 or self.kernel is None or self.kernel.failure or is_capturing(device):
            return None
        try:
            if torch.version.hip:
                raise ImportError("it is CUDA code, and this is a ROCm build of torch")
            self.stream(device)
            return self.kernel.load(device)
        except Exception as error:
            self.blame(error)
            return None

    def blame(self, error: Exception) -> None:
        """Give the kernel up, unless the program had already lost its context or broken its capture."""
        if isinstance(error, driver.DriverError) and error.is_inherited:
            raise error
        if self.kernel:
            self.kernel.give_up(error)

    def wait(
        self, origin: Origin, site: CallSite | None, bounds: Bounds, args: Sequence[Any], device: int
    ) -> Finding | None:
        """Raises Capturing if nothing may wait."""
        report = None
        if launcher := self.launcher(device):
            try:
                regions = regions_of(bounds, device)
                if regions is not None and not (regions and (report := launcher.check(self.stream(device), regions))):
                    return None
            except Capturing:
                raise
            except Exception as error:
                self.blame(error)
        if device >= 0 and is_capturing(device):
            raise Capturing
        return self.diagnose(origin, site, bounds, args, report)

    def record(self, origin: Origin, site: CallSite, bounds: Bounds, device: int) -> bool:
        """Launch, and leave any finding to the inbox. Returns False if the kernel cannot do it."""
        if not (launcher := self.launcher(device)):
            return False
        self.inbox.watch(launcher)
        shapes = origin.shapes(bounds)
        try:
            if regions := regions_of(bounds, device, shapes):
                slot = launcher.launch(self.stream(device), regions, ring=launcher.ring, site=site.number)
                site.latest_launch = slot.launch
                launcher.idle.append(slot)
        except Exception as error:
            self.blame(error)
            return False
        return regions is not None

    def diagnose(
        self, origin: Origin, site: CallSite | None, bounds: Bounds, args: Sequence[Any], report: Report | None = None
    ) -> Finding | None:
        """With plain torch, which also confirms the kernel's report. A fault here costs only detail."""
        with DisableTorchFunction():
            try:
                bad = next((b for b in bounds if b.array.layout is torch.strided and not reference.is_clean(b)), None)
                finding = self._examine(origin, bad, args) if bad else None
            except Exception as fault:
                if report is None:
                    raise
                self.inbox.guard.fault(fault)
                return from_report(report, site.site if site else Site(origin.name), bounds[0].array.get_device())
            if finding is None:
                if report and self.kernel:
                    self.kernel.give_up("it reported a bad value where torch finds none")
                return None
        found, values = finding
        if site:
            found = found._replace(clean_calls=site.clean_calls)
            site.findings += 1
        with self.inbox.guard.harmless(), DisableTorchFunction():
            found = evidence.gathered(found)
        return self.inbox.traced(found, values)

    def _examine(self, origin: Origin, bound: Bound, args: Sequence[Any]) -> tuple[Finding, Tensor] | None:
        site, tensors, device = Site(origin.name), "", bound.array.device
        bound = reference.on_host(bound)
        with self.inbox.guard.harmless():
            site, bound, tensors = origin.describe(bound, args)
        found = reference.examine(bound, site)
        return found and (found._replace(tensors=f"{tensors}, {device}" if tensors else ""), bound.array)
