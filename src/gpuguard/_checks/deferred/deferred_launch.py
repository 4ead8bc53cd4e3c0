"""The launch that checks a call's indices and makes their sanitized copies at once, with no sync."""

import dataclasses
from collections.abc import Sequence
from types import FrameType

import torch
from torch import Tensor

from ..._kernel.launcher import Capturing, ForeignContext, Launcher
from ..._kernel.layout import Operand
from ..._torch import clock
from ..call import Call
from ..launch_cache import CachedLaunch
from ..operands import operands_of
from ..range_check import Arguments, RangeCheck
from ..reporter import Evidence
from ..rules import Rule
from . import training
from .deferred_call import DeferredCall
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


class DeferredLaunch(CachedLaunch):
    def __init__(
        self,
        rule: Rule,
        launcher: Launcher,
        call: Call,
        operands: Sequence[Operand],
        copy_dtypes: list[torch.dtype],
        pending: PendingChecks,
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
    def for_call(cls, rule: Rule, pending: PendingChecks, launcher: Launcher, call: Call) -> "DeferredLaunch | None":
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
        return training.looks_like_training(args[0], frame)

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
