"""Hands torch's CUDA tensors to the fused kernel."""

import contextlib
import functools
from ctypes import c_void_p
from typing import Any, Literal

import torch

from .. import _cuda
from .._checks import recorded
from .._cuda import driver
from .._cuda.launcher import KernelError
from .._cuda.layout import FORMATS, MAX_OPERANDS, MAX_RANK, Region, describe
from . import late
from .private import raw_stream
from .reference import is_capturing
from .rules import Operands

Verdict = Literal["pass", "suspect", "capturing", "unfit"]

_FORMATS = {getattr(torch, name): element for name, element in FORMATS.items()}


@functools.lru_cache(maxsize=256)
def _describe(dtype: torch.dtype, shape: torch.Size, *rest: Any) -> tuple[bytes, int, int] | None:
    element = _FORMATS.get(dtype)
    return (*describe(element, shape, *rest), element.width) if element and len(shape) <= MAX_RANK else None


def _regions(operands: Operands, device: int) -> list[Region] | None:
    """The allow-list before every launch: plain memory on the operator's own device."""
    regions: list[Region] = []
    for role, tensor, low, high, ignored in operands:
        try:
            address, strides = tensor.data_ptr(), None if tensor.is_contiguous() else tensor.stride()
            described = _describe(tensor.dtype, tensor.shape, strides, low, high, ignored, role.number)
        except RuntimeError:  # sparse or nested
            return None
        if described is None or tensor.get_device() != device:
            return None
        description, count, width = described
        if count:
            if not address or address % width:
                return None
            regions.append((address, description, count))
    return regions if len(regions) <= MAX_OPERANDS else None


def screen(operands: Operands, device: int, token: int | None = None, fatal: bool = True) -> Verdict:
    """Launch the kernel. Given a call site's token, do not wait, and have any finding recorded."""
    regions = _regions(operands, device)
    if not regions:
        return "unfit" if regions is None else "pass"
    stream = raw_stream(device)
    try:
        launcher = _cuda.launchers.get(device)
        if launcher is None:
            if is_capturing(device):
                return "unfit"
            launcher = _cuda.load(device, stream)
        if token is None:
            clean = launcher.launch(stream, regions)
            return "pass" if clean else "capturing" if clean is None else "suspect"
        mailbox = launcher.mailboxes[fatal]
        if mailbox not in late.watched:
            late.watch(mailbox, device, fatal)
        launcher.launch(stream, regions, mailbox, token)
        return "pass"
    except (OSError, driver.DriverError, KernelError) as error:
        failure = error
    recorded.poll()
    if is_capturing(device):
        return "pass"  # the capture was broken already, as torch is about to say
    torch.cuda.synchronize(device)  # an earlier fault is the user's error, and torch words it
    _cuda.give_up(failure)
    return "unfit"


def withdraw(device: int) -> None:
    """torch refused a call on the host, so no assert follows and a finding of that call is moot."""
    launcher = _cuda.launchers.get(device)
    with contextlib.suppress(RuntimeError), recorded.paused():
        if launcher and not is_capturing(device):
            with driver.inside(launcher.context):
                stream, mailbox = raw_stream(device), launcher.mailboxes[True]
                driver.call("cuStreamSynchronize", c_void_p(stream))
                if mailbox.read():
                    driver.call("cuCtxSynchronize")  # fails if it is another stream's, whose assert did come
                    mailbox.clear(stream)
