"""Binds the CUDA context on autograd's thread for device 0, before the first backward needs it.

torch 2.3 and later skip cudaSetDevice there, because a new thread already reports device 0. If
cuBLAS is that thread's first work, it warns that "there was no current CUDA context".
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch_compat
from .._dispatch.engine import EngineStandIn
from .._guard import Guard, GuardStatus
from .._settings import Settings
from .._torch_compat import backward_uses_threads, compiled_autograd_enabled, in_backward
from . import driver

_PATIENCE_SECONDS = 5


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


def _visit(run_backward: Callable[..., Any], errors: list[Exception]) -> None:
    try:
        roots, seeds = (_Visit.apply(_nothing("cpu", requires_grad=True)),), (_nothing("cuda:0"),)
        run_backward(roots, seeds, False, False, (), allow_unreachable=True, accumulate_grad=True)
    except Exception as error:
        errors.append(error)


class ContextGuard(Guard):
    def __init__(self) -> None:
        self._has_context = _torch_compat.has_primary_context if torch.version.cuda else None
        self._engine = EngineStandIn(self._before_backward)
        self._lock = threading.Lock()
        self._done = False

    def start(self, settings: Settings) -> None:
        if self._has_context and not self._done:
            self._engine.step_in()

    def stop(self) -> None:
        self._engine.step_aside()

    def _before_backward(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        with self.harmless():
            if self._is_time():
                self._warm_up()
        return run_backward

    def _is_time(self) -> bool:
        # Any backward starts autograd's threads and so forbids backward in a forked child, and a rank
        # on another GPU must not get a context on this one. So wait until both are the user's own doing.
        if not (torch.cuda.is_initialized() and self._has_context and self._has_context(0)):
            return False
        if in_backward() or not backward_uses_threads() or compiled_autograd_enabled():
            return False
        return not torch.compiler.is_compiling() and not torch.cuda.graphs.is_current_stream_capturing()

    def _warm_up(self) -> None:
        with self._lock:
            if self._done:
                return
            errors: list[Exception] = []
            # A new thread has none of the caller's state: no no_grad, no jacrev, no modes.
            arguments = self._engine.original.run_backward, errors
            thread = threading.Thread(target=_visit, args=arguments, name="gpuguard-warm-up", daemon=True)
            try:
                thread.start()
                thread.join(_PATIENCE_SECONDS)
            except RuntimeError as error:
                errors.append(error)
            self._done = True  # only now, or other threads would overtake the warm-up
        self.stop()
        if errors:
            self.fail(errors[0])

    def status(self) -> GuardStatus:
        if not self._has_context:
            return GuardStatus("off", "this build of torch has no CUDA")
        if self._done:
            return GuardStatus("active", "the context is bound on autograd's thread")
        return GuardStatus("waiting", "for the first backward after cuda:0 is used")

    def after_fork(self) -> None:
        self._lock = threading.Lock()
