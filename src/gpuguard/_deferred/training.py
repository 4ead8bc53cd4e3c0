"""Where a call stands in a training step."""

import sys
from types import FrameType

import torch

from .._torch_compat import is_forward_ad_enabled
from .._where import frames as places


def _is_checkpoints(frame: FrameType) -> bool:
    """By name, because importing that module takes a second on torch 2.4."""
    return frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def gradients_are_off() -> bool:
    """At the program's wish. A custom Function's forward turns off both kinds of gradient, and no_grad only one."""
    return not torch.is_grad_enabled() and (is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def backward_will_come() -> bool:
    """And will get what autograd saves, or run this call again."""
    if torch.is_grad_enabled():
        return True
    if gradients_are_off():
        return False
    for frame in places.outward(sys._getframe()):
        code = frame.f_code
        if code.co_name == "forward" and code.co_varnames[:1] != ("self",):  # a Function's is a static method
            if not _is_checkpoints(frame):  # any other Function may keep the original for a backward of its own
                return False
            if frame.f_locals["ctx"].next_functions:  # a nested checkpoint has none
                return True
    return False


def is_recomputing() -> bool:
    """Asked during backward."""
    return any(map(_is_checkpoints, places.outward(sys._getframe())))
