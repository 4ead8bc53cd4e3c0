"""Works out where a call stands in a training step."""

import sys
from types import FrameType

import torch

from ..._torch.frames import outward
from ..._torch.private.autograd import MODULE_CALL
from ..._torch.private.state import gradients_are_off


def _is_checkpoint_frame(frame: FrameType) -> bool:
    """It compares the module's name, because importing that module takes a second on torch 2.4."""
    return frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def backward_would_use_copy() -> bool:
    """Return True if a backward pass can follow this call and will use our sanitized copy.

    That holds when grad is enabled, and inside a reentrant checkpoint, which reruns the call. It does not hold in any
    other autograd.Function, whose backward may have saved the original indices.
    """
    if torch.is_grad_enabled():
        return True
    if gradients_are_off():
        return False
    for frame in outward(sys._getframe()):
        code = frame.f_code
        # A Function's forward is a static method, unlike a module's.
        if code.co_name == "forward" and code.co_varnames[:1] != ("self",):
            if not _is_checkpoint_frame(frame):
                return False
            # A checkpoint inside another is in no graph, so the outer one decides.
            if frame.f_locals["ctx"].next_functions:
                return True
    return False


def looks_like_training(operand: torch.Tensor, frame: FrameType) -> bool:
    """Guess whether a backward will follow a call with these logits or this table, where no earlier step tells."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.current_process().daemon:
        return False  # A Pool kills its workers as soon as it has their results.
    if not torch.is_grad_enabled():
        return True  # This is the first run of a reentrant checkpoint.
    modules = [outer.f_locals["self"] for outer in outward(frame) if outer.f_code.co_name == MODULE_CALL]
    if modules and not any(module.training for module in modules):
        return False
    # A frozen table may be part of a model that is trained, as with LoRA.
    parameters = torch.nn.Module.parameters(modules[-1]) if modules else ()
    return operand.requires_grad or any(parameter.requires_grad for parameter in parameters)


def is_recomputing() -> bool:
    """During backward, return whether a checkpoint is running its forward again."""
    return any(map(_is_checkpoint_frame, outward(sys._getframe())))
