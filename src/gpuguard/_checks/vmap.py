"""The hook that checks class targets under torch.vmap, where nll_loss never reaches the eager hook.

vmap's rule for nll_loss replaces it with a gather. So this hook sits just above that rule, at a dispatch key that is
only active inside vmap, and costs other programs nothing.
"""

import dataclasses
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from .._errors import OutOfRangeError
from .._guard import hide_own_frames
from .._torch.hooks import Hook, Threads
from .._torch.operators import Operator
from .._torch.private.dispatcher import keys_after, redispatcher
from .._torch.private.state import (
    DisableTorchFunction,
    functorch,
    in_backward,
    without_dispatch_modes,
    without_functorch,
)
from .eager import OperatorCheck
from .range_check import Arguments

DECOMPOSED_BY_VMAP = ("aten::nll_loss_forward", "aten::nll_loss2d_forward")


def _unwrap(tensor: Tensor) -> Tensor | None:
    """Return the real CUDA tensor inside torch.func's wrappers, with each mapped dimension first, if there is one."""
    if functorch.is_batchedtensor(tensor):
        inner = functorch.get_unwrapped(tensor)
        values = _unwrap(inner)
        if values is None:
            return None
        outer_dims = values.dim() - inner.dim()
        return values.movedim(outer_dims + functorch.maybe_get_bdim(tensor), outer_dims)
    if functorch.is_gradtrackingtensor(tensor):
        return _unwrap(functorch.get_unwrapped(tensor))
    is_real = type(tensor) is Tensor and not functorch.is_functorch_wrapped_tensor(tensor)
    return tensor if is_real and tensor.is_cuda else None


def _check_targets(check: OperatorCheck, frame: FrameType | None, args: Arguments) -> OutOfRangeError | None:
    with check.guard.contain_internal_errors(), DisableTorchFunction(), without_dispatch_modes(), without_functorch():
        ranges = check.rule.ranges(args, {})
        targets = _unwrap(ranges[0].array) if ranges else None
        if targets is not None:
            ranges = [dataclasses.replace(ranges[0], array=targets)]
            call = check.locator.locate(frame, ranges, args, targets.get_device())
            call.site.calls += 1
            return check.checker().check(call, check.policy)
    return None


class VmapHook(Hook):
    def make_kernel(self, op: Operator, dispatch_key: Any, threads: Threads) -> Callable[..., Any]:
        redispatch = redispatcher(op.overload)
        lower_keys = keys_after(dispatch_key)

        def mapped_operator(keys: Any, *args: Any) -> Any:
            thread = threads.state
            was_inside_hook = thread.inside_hook
            finding_error = None
            try:
                if self.checks and not was_inside_hook and not in_backward():
                    thread.inside_hook = args[1].is_cuda  # Then the gather that follows needs no check of its own.
                    finding_error = _check_targets(self.checks[0], sys._getframe().f_back, args)
                if finding_error:
                    raise finding_error
                return redispatch(keys & lower_keys, *args)
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                thread.inside_hook = was_inside_hook
                finding_error = None  # An error and its traceback would form a cycle that keeps tensors alive.

        return mapped_operator
