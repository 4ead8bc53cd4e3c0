"""Whole devices: binding a context to a thread, and finding out whether the contexts are alive."""

import operator
from typing import Any, SupportsIndex

import torch

from .. import _torch_compat
from . import driver


def is_capturing(device: int) -> bool:
    """If so, nothing may wait for the device."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def bind_context(device: Any) -> None:
    if isinstance(device, bool) or not isinstance(device, str | torch.device | SupportsIndex):
        raise TypeError(f"device must be an index, a string or a torch.device, not {type(device).__name__}.")
    if isinstance(device, str | torch.device):
        kind, _, number = str(device).partition(":")
        if kind != "cuda" or (number and not number.isdecimal()):
            raise ValueError(f"bind_context needs a CUDA device such as 'cuda:0', not {device!r}.")
        device = int(number) if number else None
    if not torch.cuda.is_available():
        raise RuntimeError("bind_context needs a GPU, and torch finds none. `gpuguard doctor` may say why.")
    index = torch.cuda.current_device() if device is None else operator.index(device)
    if index not in range(count := torch.cuda.device_count()):
        raise ValueError(f"There is no CUDA device {index}: this process sees devices 0..{count - 1}.")
    if torch.version.hip:
        torch.cuda.set_device(index)
    else:
        driver.call("cuCtxSetCurrent", driver.primary_context(index))


def synchronize_used() -> None:
    """Raise any fault that is on its way. CUDA must have started. Creates no context."""
    for device in range(torch.cuda.device_count()):
        if _torch_compat.has_primary_context(device) and not is_capturing(device):
            torch.cuda.synchronize(device)
