"""Lets gpuguard run operators of its own without the user's program noticing."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from .private.state import DisableTorchFunction, set_grad_enabled, without_autocast, without_dispatch_modes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def runs_unobserved(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Hide a function's operators from the program's modes and subclasses, and from autocast and autograd.

    It is a decorator, because Ctrl-C can arrive inside a context manager that is written in Python, as `torch.no_grad`
    is, and would then leave autograd off. These switches are all written in C++.
    """

    @functools.wraps(function)
    def unobserved_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        was_enabled = torch.is_grad_enabled()
        with DisableTorchFunction(), without_dispatch_modes(), without_autocast():
            try:
                set_grad_enabled(False)
                return function(*args, **kwargs)
            finally:
                set_grad_enabled(was_enabled)

    return unobserved_function
