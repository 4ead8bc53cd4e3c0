"""Tells whether reading a saved tensor could run an unpack hook, which is the program's code."""

from collections.abc import Callable
from typing import Any

import torch

from .._patch import Patches
from .._torch.private import autograd

_have_been_used = False


def watch(patches: Patches) -> None:
    """An older torch does not show which tensors have a hook. There we can only note that the program uses some."""
    if not autograd.SHOWS_UNPACK_HOOKS:
        patches.wrap(torch.autograd.graph.saved_tensors_hooks, "__enter__", _note_use)


def _note_use(enter: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    global _have_been_used
    _have_been_used = True
    return enter(*args, **kwargs)


def may_be_packed(raw_saved_tensor: Any) -> bool:
    return raw_saved_tensor.unpack_hook is not None if autograd.SHOWS_UNPACK_HOOKS else _have_been_used
