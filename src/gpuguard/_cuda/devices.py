"""Whole devices, through torch: binding a context to a thread, graph capture, and syncs."""

import contextlib
import operator
from collections.abc import Iterator
from typing import SupportsIndex

import torch

from .._text import printable
from .._torch.private.state import has_primary_context
from . import driver


def is_capturing(device: int) -> bool:
    """Return whether this thread is capturing a CUDA graph on the device, in which case nothing may sync."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def syncs_allowed(device: torch.device) -> Iterator[None]:
    """Let gpuguard sync without tripping `set_sync_debug_mode` or breaking another thread's graph capture."""
    with contextlib.ExitStack() as undo:
        if device.type == "cuda":
            if not torch.version.hip:
                undo.enter_context(driver.relaxed_capture_mode())
            debug_mode = torch.cuda.get_sync_debug_mode()
            if debug_mode:
                torch.cuda.set_sync_debug_mode(0)
                undo.callback(torch.cuda.set_sync_debug_mode, debug_mode)
        yield


def _index_of(device: object) -> int | None:
    """Return a device's index, or None for plain "cuda"."""
    if isinstance(device, str | torch.device):
        kind, _, number = str(device).partition(":")
        if kind != "cuda" or (number and not number.isdecimal()):
            raise ValueError(f"bind_context needs a CUDA device such as 'cuda:0', not {printable(repr(device))}.")
        return int(number) if number else None
    if isinstance(device, bool) or not isinstance(device, SupportsIndex):
        raise TypeError(f"device must be an index, a string or a torch.device, not {printable(type(device).__name__)}.")
    return operator.index(device)


def bind_context(device: object) -> None:
    """Make a device's primary context current on this thread."""
    index = _index_of(device)
    if not torch.cuda.is_available():
        raise RuntimeError("bind_context needs a GPU, and torch finds none. `gpuguard doctor` may say why.")
    if index is None:
        index = torch.cuda.current_device()
    count = torch.cuda.device_count()
    if index not in range(count):
        raise ValueError(f"There is no CUDA device {index}: this process sees devices 0..{count - 1}.")
    if torch.version.hip:
        torch.cuda.set_device(index)
    else:
        driver.call("cuCtxSetCurrent", driver.primary_context(index))


def synchronize_used() -> None:
    """Sync each device that has a context, so that torch raises any asynchronous error. CUDA must have started."""
    for device in range(torch.cuda.device_count()):
        if has_primary_context(device) and not is_capturing(device):
            torch.cuda.synchronize(device)
