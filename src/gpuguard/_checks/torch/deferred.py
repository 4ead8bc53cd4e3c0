"""What is kept of a deferred call until the GPU answers. It holds the indices, and no other tensor."""

import dataclasses
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._torch_compat import MODULE_CALL
from .. import places, roles
from ..bound import Bound, Bounds
from ..finding import Finding, Site
from ..inbox import CallSite, from_report
from ..kernel.layout import Report
from . import callsite, reference

if TYPE_CHECKING:
    from .modes import Mode


class DeferredCall:
    __slots__ = ("bounds", "caller", "clean_calls", "copies", "first", "mode", "modules", "site", "withdrawn")

    def __init__(
        self,
        mode: "Mode",
        site: CallSite,
        frame: FrameType | None,
        bounds: Bounds,
        copies: Sequence[Tensor],
        first: Any,
    ) -> None:
        self.mode, self.site, self.bounds, self.copies = mode, site, bounds, copies
        self.first = first.dtype, first.shape  # of the logits or the table
        self.clean_calls, self.withdrawn = site.calls - site.findings - 1, False
        self.caller, self.modules = None, list[weakref.ref[torch.nn.Module]]()
        # The stack is read only as far as the model's own frames go.
        while frame is not None:
            code = frame.f_code
            if code.co_name == MODULE_CALL:
                self.modules.append(weakref.ref(frame.f_locals["self"]))
            elif places.is_users(code.co_filename):
                self.caller = self.caller or (code, frame.f_lasti)
                if code.co_name != "forward":
                    break
            frame = frame.f_back

    def _site(self) -> Site:
        running = [module for module in (each() for each in self.modules) if module is not None]
        caller = self.caller and places.place_in(*self.caller)
        return self.site.site._replace(caller=caller, module=callsite.module_name(running), rank=callsite.rank())

    def as_reported(self, report: Report) -> Finding:
        found = from_report(report, self._site(), self.copies[0].get_device())
        is_target = report.role is roles.TARGET
        first = callsite.describe_tensor("input" if is_target else "weight", *self.first)
        own, _, device = found.tensors.rpartition(", ")
        tensors = ", ".join([first, own, device] if is_target else [own, first, device])
        return found._replace(tensors=tensors, clean_calls=self.clean_calls)

    def diagnosed(self, report: Report) -> tuple[Finding, Tensor | None]:
        """The finding, and the values on the host. If the buffer has been refilled, only the report is left."""
        found, index = self.as_reported(report), [bound.role for bound in self.bounds].index(report.role)
        bound = reference.on_host(self.bounds[index])
        bound.array = values = bound.array.reshape(report.shape)
        unchanged = values[report.position].item() == report.value
        if unchanged and bound.role is not roles.OFFSET:
            unchanged = torch.equal(reference.mended(bound), self._copy(index).array.long().reshape(report.shape))
        if unchanged and (whole := reference.examine(bound, found.site)):
            return whole._replace(tensors=found.tensors, clean_calls=self.clean_calls), values
        return found, None

    def any_target_left(self) -> bool:
        copy = self._copy(0)
        return bool((copy.array != (copy.ignored or 0)).any())

    def _copy(self, index: int) -> Bound:
        return reference.on_host(dataclasses.replace(self.bounds[index], array=self.copies[index]))
