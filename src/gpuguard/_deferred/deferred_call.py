"""Deferred calls: the launch that validates and copies, and what is kept until the GPU answers."""

import dataclasses
import weakref
from types import FrameType

import torch
from torch import Tensor

from .._kernel.launcher import Capturing, Launcher
from .._kernel.layout import Report
from .._ranges import locator as callsite
from .._ranges import reference
from .._ranges.async_findings import CallSite, from_report
from .._ranges.checker import regions_of
from .._ranges.launch_cache import Plan
from .._ranges.policy import Arguments, Mode
from .._ranges.range_check import Bound, Bounds, Shapes
from .._ranges.rules import Rule
from .._report import kinds as roles
from .._report.out_of_range import Finding, Site
from .._torch_compat import MODULE_CALL
from .._where import frames as places

_PLAIN = (Tensor, torch.nn.Parameter)


def _copy_type(bound: Bound, args: Arguments) -> torch.dtype | None:
    """None where no copy could stand in for the original."""
    dtype: torch.dtype = bound.array.dtype
    if bound.high < 0:
        return None
    if dtype in (torch.int64, torch.int32):
        return dtype
    if bound.ignored is None:
        return torch.int32
    # Label smoothing takes a uint8 target of 156 for the ignored -100, and must go on doing so.
    return None if len(args) > 5 and bound.ignored != bound.ignored % 256 <= bound.high else torch.int64


def deferring_plan(
    rule: Rule, mode: Mode, launcher: Launcher, site: CallSite, bounds: Bounds, shapes: Shapes | None, args: Arguments
) -> "DeferringPlan | None":
    types = [dtype for bound in bounds if (dtype := _copy_type(bound, args))]
    regions = len(types) == len(bounds) and regions_of(bounds, launcher.device, shapes, types)
    if not regions or len(regions) != len(bounds):
        return None
    plan = DeferringPlan(rule, launcher, site, regions, waits=False)
    plan.mode, plan.bounds = mode, [dataclasses.replace(bound, array=None) for bound in bounds]
    plan.first_shape = args[0].shape
    plan.copying = [
        (place, None if dtype is bound.array.dtype and bound.array.is_contiguous() else dtype)
        for place, bound, dtype in zip(rule.arrays, bounds, types, strict=True)
    ]
    # A checkpoint compares the dtypes that its two runs save.
    mode.inbox.has_mended |= any(dtype is not bound.array.dtype for dtype, bound in zip(types, bounds, strict=True))
    return plan


class DeferringPlan(Plan):
    mode: Mode
    #: Without their arrays.
    bounds: Bounds
    #: Each array's place among the arguments, and its copy's dtype unless that is laid out as the array is.
    copying: list[tuple[int, torch.dtype | None]]
    #: Of the logits or the table.
    first_shape: torch.Size

    def mended(self, frame: FrameType, args: Arguments, again: bool) -> Arguments | None:
        """The arguments, with the copies that this launch fills. A checkpoint's second run reports nothing."""
        launcher, stream, mended, arrays = self.launcher, self.stream(), [*args], []
        for place, dtype in self.copying:
            array = args[place]
            if type(array) is not Tensor or type(args[0]) not in _PLAIN:
                return None
            try:
                mended[place] = array.new_empty(array.shape, dtype=dtype) if dtype else torch.empty_like(array)
            except torch.cuda.OutOfMemoryError:
                return None
            arrays.append((array, mended[place]))
        try:
            slot = launcher.pack(self.regions, launcher.bin(stream)) if again else self.slots.pop()
        except IndexError:
            slot = launcher.pack(self.regions)
        for place, word in self.places:
            slot.argument_words[word] = args[place].data_ptr()
            slot.argument_words[word + 1] = mended[place].data_ptr()
        try:
            launcher.run(slot, stream, False)
        except Capturing:
            self.slots.append(slot)
            raise
        if again:
            launcher.idle.append(slot)
        else:
            self.mode.inbox.backlog.add(launcher, stream, slot, DeferredCall(self, frame, arrays, args[0].dtype))
        return mended


class DeferredCall:
    """It holds the indices and their copies, and no other tensor."""

    __slots__ = ("arrays", "caller", "calls", "first_dtype", "modules", "plan", "withdrawn")

    def __init__(
        self,
        plan: DeferringPlan,
        frame: FrameType | None,
        arrays: list[tuple[Tensor, Tensor]],
        first_dtype: torch.dtype,
    ) -> None:
        self.plan, self.arrays, self.first_dtype = plan, arrays, first_dtype
        self.calls, self.withdrawn, self.caller = plan.site.calls, False, None
        plan.site.calls += 1
        self.modules: list[weakref.ref[torch.nn.Module]] = []
        # A module is named by its owner. Without one, the stack is read only as far as the user's forward goes.
        while frame is not None:
            code = frame.f_code
            if code.co_name == MODULE_CALL:
                self.modules.append(weakref.ref(frame.f_locals["self"]))
            elif code.co_filename not in callsite.INTERNAL_FILES and places.is_users(code.co_filename):
                self.caller = self.caller or (code, frame.f_lasti)
                if code.co_name != "forward" and not self.modules:
                    break
            frame = frame.f_back

    def _site(self) -> Site:
        running = [module for module in (each() for each in self.modules) if module is not None]
        caller = self.caller and places.place_in(*self.caller)
        return self.plan.site.site._replace(caller=caller, module=callsite.module_name(running), rank=callsite.rank())

    def as_reported(self, report: Report) -> Finding:
        found = from_report(report, self._site(), self.plan.launcher.device)
        is_target = report.role is roles.TARGET
        first = callsite.describe_tensor("input" if is_target else "weight", self.first_dtype, self.plan.first_shape)
        own, _, device = found.tensors.rpartition(", ")
        tensors = ", ".join([first, own, device] if is_target else [own, first, device])
        return found._replace(tensors=tensors, clean_calls=max(0, self.calls - self.plan.site.findings))

    def diagnosed(self, report: Report) -> tuple[Finding, Tensor | None]:
        """The finding, and the values on the host. If the buffer has been refilled, only the report is left."""
        found, index = self.as_reported(report), [bound.role for bound in self.plan.bounds].index(report.role)
        bound = self._on_host(index)
        bound.array = values = bound.array.reshape(report.shape)
        unchanged = values[report.position].item() == report.value
        if unchanged and bound.role is not roles.OFFSET:
            unchanged = torch.equal(
                reference.mended(bound), self._on_host(index, copy=True).array.long().reshape(report.shape)
            )
        if unchanged and (whole := reference.examine(bound, found.site)):
            return whole._replace(tensors=found.tensors, clean_calls=found.clean_calls), values
        return found, None

    def any_target_left(self) -> bool:
        copy = self._on_host(0, copy=True)
        return bool((copy.array != (copy.ignored or 0)).any())

    def _on_host(self, index: int, copy: bool = False) -> Bound:
        return reference.on_host(dataclasses.replace(self.plan.bounds[index], array=self.arrays[index][copy]))
