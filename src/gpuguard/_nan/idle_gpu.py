"""Waits for all of a GPU's streams after a bad loss, without any risk of a deadlock between ranks.

There are two reasons to wait. A loss that was made on another stream may have been read before it was written. And the
search launches new kernels and allocates, either of which may wait for the whole GPU. That would never end if a receive
were running there whose sender first needs this rank's backward pass.
"""

import time

import torch

from .._cuda import driver
from .._cuda.devices import syncs_allowed
from .._signals import comes_from_signal_handler
from .._torch.ranks import is_one_of_several
from .._torch.torch_frames import in_pipeline_stage

SECONDS_TO_WAIT = 2.0

_EVENT_WITHOUT_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_NOT_READY = 600  # CUDA_ERROR_NOT_READY


def becomes_idle(device: torch.device) -> bool:
    """Return True once the device has finished all its work, or False if it may be waiting for another rank."""
    if device.type != "cuda":
        return True
    try:
        if is_one_of_several():
            if can_poll_all_streams():
                return poll_all_streams(device.index)
            if in_pipeline_stage():
                return False
        with syncs_allowed(device):
            torch.cuda.synchronize(device)
    except RuntimeError as error:  # The context is lost, or another thread is capturing a graph.
        if comes_from_signal_handler(error):
            raise
        return False
    return True


def can_poll_all_streams() -> bool:
    """ROCm has no such call, and nor has an older driver."""
    return not torch.version.hip and hasattr(driver.library(), "cuCtxRecordEvent")


def poll_all_streams(device: int) -> bool:
    """Return whether all that the device has been given so far finishes in time."""
    context = driver.primary_context(device)
    with driver.inside(context):
        event = driver.pointer("cuEventCreate", _EVENT_WITHOUT_TIMING)
        try:
            driver.call("cuCtxRecordEvent", context, event)
            deadline = time.monotonic() + SECONDS_TO_WAIT
            while (code := driver.library().cuEventQuery(event)) == _NOT_READY and time.monotonic() < deadline:
                time.sleep(0.001)
            return not code
        finally:
            driver.library().cuEventDestroy_v2(event)
