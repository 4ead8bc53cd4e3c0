"""Looks past torch's own frames, to the code that called torch."""

import os
import sys
from types import FrameType

import torch

from .._guard import PACKAGE
from .frames import FX_GENERATED, outward
from .private.state import PIPELINE_SHAPE_INFERENCE, PIPELINE_STAGE_MODULE

#: torch's folder.
TORCH = os.path.dirname(torch.__file__) + os.sep
#: The file of torch.nn.functional.
FUNCTIONAL = torch.nn.functional.__file__
#: The files of torch's and gpuguard's that `find_callers` has met. A lookup here is quicker than comparing prefixes.
INTERNAL_FILES = {FUNCTIONAL}

_OVERRIDES = ("__torch_function__", "__torch_dispatch__")


def find_callers(frame: FrameType | None) -> tuple[FrameType | None, FrameType | None]:
    """Return the innermost frame outside torch, and the frame of the torch.nn.functional function that it called."""
    functional = None
    while frame is not None:
        code = frame.f_code
        if code.co_filename == FUNCTIONAL:
            functional = frame
        elif code.co_filename.startswith((TORCH, PACKAGE)):
            INTERNAL_FILES.add(code.co_filename)
        elif not code.co_filename.startswith(FX_GENERATED) and code.co_name not in _OVERRIDES:
            break
        frame = frame.f_back
    return frame, functional


def _pipeline_functions() -> list[str]:
    """Return the names of the functions of torch's pipeline stages that this thread is running."""
    if PIPELINE_STAGE_MODULE not in sys.modules:
        return []
    frames = outward(sys._getframe(1))
    return [frame.f_code.co_name for frame in frames if frame.f_globals.get("__name__") == PIPELINE_STAGE_MODULE]


def in_pipeline_stage() -> bool:
    """Return whether one of torch's pipeline stages has called the running code."""
    return bool(_pipeline_functions())


def is_inferring_pipeline_shapes() -> bool:
    """Return whether a pipeline stage is learning its gradients' shapes, from a pass over uninitialized memory."""
    return PIPELINE_SHAPE_INFERENCE in _pipeline_functions()
