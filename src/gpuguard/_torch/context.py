"""Binds the CUDA context on autograd's thread for device 0, before the first backward needs it.

torch 2.3 and later skip cudaSetDevice there, because a new thread already reports device 0. If
cuBLAS is that thread's first work, it warns that "there was no current CUDA context".
"""

import os
import threading
from typing import Any

import torch
from torch.autograd import Variable

from .. import _state
from .._cuda import driver
from .._settings import Settings
from .._state import GuardStatus
from . import private
from .private import ENGINE_ATTRIBUTE, Engine, backward_id, backward_uses_threads, compiled_autograd_enabled

_PATIENCE_SECONDS = 5
_NEEDED = bool(torch.version.cuda)
_has_primary_context = private.has_primary_context if _NEEDED else None

_lock = threading.Lock()
_engine: Any = getattr(Variable, ENGINE_ATTRIBUTE)
_due = False
_done = False


def _nothing(device: str, requires_grad: bool = False) -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32, device=device, requires_grad=requires_grad)


class _Visit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor) -> torch.Tensor:
        return _nothing("cuda:0")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        if not driver.pointer("cuCtxGetCurrent"):
            driver.call("cuCtxSetCurrent", driver.primary_context(0))


def _visit(errors: list[Exception]) -> None:
    try:
        roots, seeds = (_Visit.apply(_nothing("cpu", requires_grad=True)),), (_nothing("cuda:0"),)
        _engine.run_backward(roots, seeds, False, False, (), allow_unreachable=True, accumulate_grad=True)
    except Exception as error:
        errors.append(error)


def _warm_up() -> None:
    global _done
    # Any backward starts autograd's threads and so forbids backward in a forked child, and a rank
    # on another GPU must not get a context on this one. So wait until both are the user's own doing.
    if not (torch.cuda.is_initialized() and _has_primary_context and _has_primary_context(0)):
        return
    if backward_id() != -1 or not backward_uses_threads() or compiled_autograd_enabled():
        return
    if torch.compiler.is_compiling() or torch.cuda.graphs.is_current_stream_capturing():
        return
    with _lock:
        if _done:
            return
        errors: list[Exception] = []
        # A new thread has none of the caller's state: no no_grad, no jacrev, no modes.
        thread = threading.Thread(target=_visit, args=(errors,), name="gpuguard-warm-up", daemon=True)
        try:
            thread.start()
            thread.join(_PATIENCE_SECONDS)
        except RuntimeError as error:
            errors.append(error)
        _done = True  # only now, or other threads would overtake the warm-up
    stop()
    if errors:
        _state.fail("context", errors[0])


class _Seam(Engine):  # type: ignore[misc]
    """Stands in for the engine until the warm-up is done. Dynamo insists on a subclass."""

    @property
    def run_backward(self) -> Any:  # a property, so that no frame of ours stays on the stack
        if _due:
            _hidden_warm_up()
        return _engine.run_backward


_hidden_warm_up = private.hidden_from_dynamo(_warm_up)
_seam = _Seam()


def start(settings: Settings) -> None:
    global _due, _engine
    if _NEEDED and not _done and not _due:
        if (current := getattr(Variable, ENGINE_ATTRIBUTE)) is not _seam:
            _engine = current
        setattr(Variable, ENGINE_ATTRIBUTE, _seam)
        _due = True


def stop() -> None:
    global _due
    _due = False
    if getattr(Variable, ENGINE_ATTRIBUTE) is _seam:
        setattr(Variable, ENGINE_ATTRIBUTE, _engine)


def status() -> GuardStatus:
    if not _NEEDED:
        return GuardStatus("off", "this build of torch has no CUDA")
    if _done:
        return GuardStatus("active", "the context is bound on autograd's thread")
    return GuardStatus("waiting", "for the first backward after cuda:0 is used")


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)
