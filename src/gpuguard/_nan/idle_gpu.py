"""Waits for all of a GPU's streams after a bad loss, where that can neither hang a rank nor break a graph capture.

There are two reasons to wait. A loss that was made on another stream may have been read before it was written. And the
search launches new kernels and allocates, either of which may wait for the whole GPU. That would never end if a receive
were running there whose sender first needs this rank's backward pass.
"""

import time
from collections.abc import Callable
from typing import Any

import torch

from .._cuda import driver
from .._cuda.devices import syncs_allowed
from .._patch import Patches
from .._signals import ignoring
from .._torch.ranks import is_one_of_several

SECONDS_TO_WAIT = 2.0

_EVENT_WITHOUT_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_NOT_READY = 600  # CUDA_ERROR_NOT_READY

#: The ids of the CUDA graphs that any thread is capturing.
_captures: set[int] = set()


def watch_captures(patches: Patches) -> None:
    """A wait for the whole GPU invalidates every capture on it, and CUDA cannot be asked whether there is one."""
    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", _begin_capture)
    patches.wrap(torch.cuda.CUDAGraph, "capture_end", _end_capture)


def _begin_capture(begin: Callable[..., None], graph: object, args: Any, kwargs: Any) -> None:
    _captures.add(id(graph))
    try:
        begin(*args, **kwargs)
    except BaseException:
        _captures.discard(id(graph))
        raise


def _end_capture(end: Callable[..., None], graph: object, args: Any, kwargs: Any) -> None:
    try:
        end(*args, **kwargs)
    finally:
        _captures.discard(id(graph))


def becomes_idle(device: torch.device) -> bool:
    """Return True once the device has finished all its work, or False if it is not safe to wait for that."""
    if device.type != "cuda":
        return True
    if _captures:
        return False
    with ignoring(RuntimeError):  # The context is lost.
        if is_one_of_several():
            return can_poll_all_streams() and poll_all_streams(device.index)
        with syncs_allowed(device):
            torch.cuda.synchronize(device)
        return True
    return False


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
