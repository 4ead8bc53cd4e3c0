"""Where a call stands in a training step."""

import sys

import torch
from torch.utils import checkpoint

from ..._torch_compat import is_forward_ad_enabled
from .. import places


def backward_will_come() -> bool:
    """And will get what autograd saves, or run this call again."""
    if torch.is_grad_enabled():
        return True
    if is_forward_ad_enabled():  # a custom Function's forward turns off both kinds of gradient
        return False
    # Any other Function may keep the original for a backward of its own.
    for frame in places.outward(sys._getframe()):
        code = frame.f_code
        if code.co_name == "forward" and code.co_varnames[:1] != ("self",):  # a Function's is a static method
            is_checkpoint = code is checkpoint.CheckpointFunction.forward.__code__
            return is_checkpoint and bool(frame.f_locals["ctx"].next_functions)
    return False


def is_recomputing() -> bool:
    """Asked during backward."""
    return any(frame.f_code.co_filename == checkpoint.__file__ for frame in places.outward(sys._getframe()))
