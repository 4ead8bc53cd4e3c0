"""What is kept of a deferred call until its check has been collected, and the finding that is made from that."""

import weakref
from collections.abc import Hashable
from dataclasses import replace
from types import CodeType, FrameType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..._kernel.launcher import LaunchState
from ..._kernel.layout import KernelResult
from ..._torch import clock, frames
from ..._torch.modules import name_innermost
from ..._torch.private.autograd import MODULE_CALL
from ..._torch.ranks import rank
from ..._torch.torch_frames import INTERNAL_FILES
from .. import reference
from ..reporter import finding_from_result

if TYPE_CHECKING:
    from .deferred_launch import DeferredLaunch


class DeferredCall:
    """It holds the indices and their copies, and no other tensor, so that it keeps no activation alive."""

    #: Set if torch refused the call, as for a wrong shape. Its finding is then irrelevant.
    is_discarded = False
    #: When its finding was first seen on the host.
    seen_at: float | None = None

    def __init__(
        self, launch: "DeferredLaunch", state: LaunchState, arrays: list[tuple[Tensor, Tensor]], frame: FrameType | None
    ) -> None:
        self.launch = launch
        self.state = state
        #: Each original with its sanitized copy.
        self.arrays = arrays
        launch.site.calls += 1
        self._step = clock.backward_passes + 1

        # The stack will be gone when the finding arrives, so note the running modules and the user's line. Every
        # deferred call pays for this, so outside any module it stops at the first function that is not a forward.
        modules: list[weakref.ref[torch.nn.Module]] = []
        caller: tuple[CodeType, int] | None = None
        while frame is not None:
            code = frame.f_code
            if code.co_name == MODULE_CALL:
                modules.append(weakref.ref(frame.f_locals["self"]))
            elif code.co_filename not in INTERNAL_FILES and frames.is_users(code.co_filename):
                caller = caller or (code, frame.f_lasti)
                if not modules and code.co_name != "forward":
                    break
            frame = frame.f_back
        self._modules = modules
        self._caller = caller

    def journal_key(self, result: KernelResult) -> Hashable:
        return ("deferred", self.launch.launcher.device, result.launch)

    def finding(self, result: KernelResult) -> OutOfRangeFinding:
        """Return what the kernel's result alone says. It makes no CUDA call."""
        module = name_innermost([module for weak in self._modules if (module := weak()) is not None])
        caller = frames.line_at(*self._caller) if self._caller else None
        call = self.launch.site.call._replace(caller=caller, module=module, rank=rank())
        return finding_from_result(result, call, self.launch.launcher.device)._replace(step=self._step)

    def examine(self, result: KernelResult) -> tuple[OutOfRangeFinding, Tensor | None]:
        """Return the whole finding, and the checked values on the host.

        If the program has written to its tensor since the call, return only what the kernel's result says, and None.
        """
        finding = self.finding(result)
        index = [check.kind.number for check in self.launch.ranges].index(result.tag)
        check = self.launch.ranges[index]
        original, copy = (
            reference.on_host(replace(check, array=each.reshape(result.shape))) for each in self.arrays[index]
        )
        is_unchanged = original.array[result.position].item() == result.value
        if is_unchanged and original.kind is not kinds.OFFSET:  # Bad offsets are replaced as a whole.
            is_unchanged = torch.equal(reference.sanitized(original), copy.array.long())
        whole = reference.examine(original, finding.call) if is_unchanged else None
        return (whole._replace(tensors=finding.tensors, step=self._step), original.array) if whole else (finding, None)
