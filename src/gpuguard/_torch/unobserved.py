"""Lets gpuguard run operators of its own without the user's program noticing."""

import contextlib
from collections.abc import Iterator

import torch

from .private.state import DisableTorchFunction, without_autocast, without_dispatch_modes


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our operators from the program's modes, subclasses and default device, from autocast and from autograd."""
    with DisableTorchFunction(), without_dispatch_modes(), without_autocast(), torch.no_grad():
        yield
