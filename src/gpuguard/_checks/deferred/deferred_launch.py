"""The launch that checks a call's indices and makes their sanitized copies with no sync, and its pending calls."""

import dataclasses
import sys
import weakref
from collections.abc import Hashable, Sequence
from types import CodeType, FrameType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..._kernel.launcher import Capturing, ForeignContext, Launcher, LaunchState
from ..._kernel.layout import KernelResult, Operand
from ..._torch import clock, frames
from ..._torch.modules import name_innermost
from ..._torch.private.autograd import MODULE_CALL
from ..._torch.ranks import rank
from ..._torch.torch_frames import INTERNAL_FILES
from .. import reference
from ..call import Arguments, Call, RangeCheck
from ..checker import operands_of
from ..launch_cache import CachedLaunch
from ..reporter import Evidence, finding_from_result
from ..rules import Rule

if TYPE_CHECKING:
    from .pending import PendingChecks

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_LABEL_SMOOTHING = 5  # The position of that argument in cross_entropy_loss. It is left out if it is 0.


def _copy_dtype(check: RangeCheck, args: Arguments) -> torch.dtype | None:
    """Return the dtype of an array's sanitized copy, or None if no copy could take its place."""
    dtype: torch.dtype = check.array.dtype
    if check.high < 0:  # No value is valid, so there is none to replace a bad one with.
        return None
    if dtype in (torch.int64, torch.int32):
        return dtype
    if check.ignored is None:
        return torch.int32
    # Label smoothing compares uint8 targets with ignore_index modulo 256, so it ignores class 156 for -100. A wider
    # copy would change its result.
    wrapped = check.ignored % 256
    if len(args) > _LABEL_SMOOTHING and wrapped != check.ignored and wrapped <= check.high:
        return None
    return torch.int64


def _looks_like_training(operand: Tensor, frame: FrameType) -> bool:
    """Guess whether a backward will follow a call with these logits or this table, where no earlier step tells."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.current_process().daemon:
        return False  # A Pool kills its workers as soon as it has their results.
    if not torch.is_grad_enabled():
        return True  # This is the first run of a reentrant checkpoint.
    modules = [outer.f_locals["self"] for outer in frames.outward(frame) if outer.f_code.co_name == MODULE_CALL]
    if modules and not any(module.training for module in modules):
        return False
    # A frozen table may be part of a model that is trained, as with LoRA.
    parameters = torch.nn.Module.parameters(modules[-1]) if modules else ()
    return operand.requires_grad or any(parameter.requires_grad for parameter in parameters)


class DeferredLaunch(CachedLaunch):
    def __init__(
        self,
        rule: Rule,
        launcher: Launcher,
        call: Call,
        operands: Sequence[Operand],
        copy_dtypes: list[torch.dtype],
        pending: "PendingChecks",
    ) -> None:
        super().__init__(rule, launcher, call, operands, syncs=False)
        self._pending = pending
        #: The ranges, without their arrays.
        self.ranges = [dataclasses.replace(check, array=None) for check in call.ranges]
        originals = [check.array for check in call.ranges]
        # A checkpoint compares the dtypes that its two runs save, so a wider copy differs even if all values are good.
        pending.has_changed_arguments |= [array.dtype for array in originals] != copy_dtypes
        # For each array, its copy's dtype, or None if `empty_like` gives the right layout. That is quicker.
        self._copies = [
            (arg_index, None if dtype is array.dtype and array.is_contiguous() else dtype)
            for arg_index, array, dtype in zip(rule.array_args, originals, copy_dtypes, strict=True)
        ]

    @classmethod
    def for_call(cls, rule: Rule, pending: "PendingChecks", launcher: Launcher, call: Call) -> "DeferredLaunch | None":
        """Return the launch for calls like this one, or None if the kernel cannot copy their arrays."""
        copy_dtypes = [dtype for check in call.ranges if (dtype := _copy_dtype(check, call.args))]
        if len(copy_dtypes) != len(call.ranges):
            return None
        operands = operands_of(call.ranges, launcher.device, copy_dtypes)
        if not operands or len(operands) != len(call.ranges):
            return None
        return cls(rule, launcher, call, operands, copy_dtypes, pending)

    def expects_backward(self, frame: FrameType, args: Arguments) -> bool:
        """Count this call, and return whether a backward is likely to follow it and raise its finding.

        If not, as in a server or a frozen model that runs without no_grad, the call must be checked at once.
        """
        pending = self._pending
        site = self.site
        if site.step != clock.backward_passes:
            site.step = clock.backward_passes
            site.calls_in_last_step = site.calls_in_step
            site.calls_in_step = 0
        site.calls_in_step += 1
        if site.calls_in_step <= site.calls_in_last_step and not pending.is_full:
            return True
        # A line that has replaced a value, and is called again with no backward in between, may never see one.
        has_replaced = site.calls_in_step > 1 and any(call.launch.site is site for _, call in pending.peek_failed())
        if has_replaced or pending.is_full:
            pending.report_overdue(Evidence())
            return False
        return _looks_like_training(args[0], frame)

    def launch_and_copy(self, frame: FrameType, args: Arguments, is_recomputation: bool) -> Arguments | None:
        """Return the arguments with the copies that the launch fills, or None if the call cannot be deferred.

        A checkpoint's recomputation gets the same copies as its first run did, but reports nothing a second time.
        """
        if type(args[0]) not in _PLAIN_TYPES:
            return None
        sanitized_args = list(args)
        arrays = []
        for arg_index, dtype in self._copies:
            original = args[arg_index]
            if type(original) is not Tensor:
                return None
            try:
                copy = original.new_empty(original.shape, dtype=dtype) if dtype else torch.empty_like(original)
            except torch.cuda.OutOfMemoryError:
                return None
            sanitized_args[arg_index] = copy
            arrays.append((original, copy))

        launcher = self.launcher
        stream = self.current_stream()
        free_states = launcher.free_states if is_recomputation else self.used_states
        if is_recomputation:
            state = launcher.pack(self.operands, launcher.discard_buffer(stream))
        else:
            try:
                state = self.states.pop()
            except IndexError:
                state = launcher.pack(self.operands)
        words = state.argument_words
        for arg_index, word in self.address_words:
            words[word] = args[arg_index].data_ptr()
            words[word + 1] = sanitized_args[arg_index].data_ptr()
        try:
            launcher.run(state, stream, False)
        except (Capturing, ForeignContext):
            free_states.append(state)
            return None

        if is_recomputation:
            free_states.append(state)
        else:
            self._pending.add(DeferredCall(self, state, arrays, frame), stream)
        return sanitized_args


class DeferredCall:
    """It holds the indices and their copies, and no other tensor, so that it keeps no activation alive."""

    #: Set if torch refused the call, as for a wrong shape. Its finding is then irrelevant.
    is_discarded = False
    #: When its finding was first seen on the host.
    seen_at: float | None = None

    def __init__(
        self, launch: DeferredLaunch, state: LaunchState, arrays: list[tuple[Tensor, Tensor]], frame: FrameType | None
    ) -> None:
        self.launch = launch
        self.state = state
        #: Each original with its sanitized copy.
        self.arrays = arrays
        self.number = launch.site.calls = launch.site.calls + 1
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
            reference.on_host(dataclasses.replace(check, array=each.reshape(result.shape)))
            for each in self.arrays[index]
        )
        is_unchanged = original.array[result.position].item() == result.value
        if is_unchanged and original.kind is not kinds.OFFSET:  # Bad offsets are replaced as a whole.
            is_unchanged = torch.equal(reference.sanitized(original), copy.array.long())
        whole = reference.examine(original, finding.call) if is_unchanged else None
        if whole is None:
            return finding._replace(no_target_left=copy.array.unique().tolist() == [check.ignored]), None
        return whole._replace(tensors=finding.tensors, step=self._step), original.array
