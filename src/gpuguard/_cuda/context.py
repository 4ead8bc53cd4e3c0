"""The context guard, which binds the CUDA context on autograd's thread for device 0 before a backward needs it.

torch 2.3 and later skip cudaSetDevice on that thread, because a new thread already reports device 0. If cuBLAS is the
thread's first work, it then warns that "there was no current CUDA context". So just before the program's first
backward, the guard runs an empty one of its own, whose only step is to bind the context.
"""

import threading
from typing import Any

import torch

from .._guard import Guard, GuardStatus
from .._settings import Settings
from .._torch.engine import SharedEngine
from .._torch.private.dynamo import compiled_autograd_enabled
from .._torch.private.state import backward_uses_threads, has_primary_context, in_backward
from . import driver

_TIMEOUT_SECONDS = 5


class ContextGuard(Guard):
    def __init__(self, engine: SharedEngine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._is_done = False

    def start(self, settings: Settings) -> None:
        if torch.version.cuda and not self._is_done:
            self._engine.add(self)

    def stop(self) -> None:
        self._engine.remove(self)

    def is_interested(self) -> bool:
        """Bind the context if it is time. Return False, since nothing remains to be done around the user's pass."""
        with self.contain_internal_errors():
            if self._can_bind_now():
                self._bind()
        return False

    def before_backward(self, backward: object) -> None:
        pass

    def _can_bind_now(self) -> bool:
        # A rank on another GPU must not be given a context on this one, so the program must have used cuda:0 itself.
        if not (torch.cuda.is_initialized() and has_primary_context(0)):
            return False
        # Starting autograd's threads forbids backward in forked children, so the user's pass must start them too.
        if in_backward() or not backward_uses_threads() or compiled_autograd_enabled():
            return False
        return not torch.compiler.is_compiling() and not torch.cuda.graphs.is_current_stream_capturing()

    def _bind(self) -> None:
        errors: list[Exception] = []
        with self._lock:  # Other threads wait here, or their backward could overtake ours.
            if self._is_done:
                return
            # A new thread has none of the caller's state, such as no_grad, a torch.func transform or a mode.
            thread = threading.Thread(
                target=_run_backward, args=[self._engine.original, errors], name="gpuguard-warm-up", daemon=True
            )
            try:
                thread.start()
                thread.join(_TIMEOUT_SECONDS)
            except RuntimeError as error:
                errors.append(error)
            self._is_done = True
        self.stop()
        if errors:
            self.mark_failed(errors[0])

    def status(self) -> GuardStatus:
        if not torch.version.cuda:
            return GuardStatus("off", "this build of torch has no CUDA")
        if self._is_done:
            return GuardStatus("active", "the context is bound on autograd's thread")
        return GuardStatus("waiting", "for the first backward after cuda:0 is used")

    def after_fork(self) -> None:
        self._lock = threading.Lock()


def _empty_tensor(device: str, requires_grad: bool = False) -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32, device=device, requires_grad=requires_grad)


class _BindContext(torch.autograd.Function):
    """Its output is on cuda:0, so autograd runs its backward on that device's thread."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return _empty_tensor("cuda:0")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        if not driver.pointer("cuCtxGetCurrent"):
            driver.call("cuCtxSetCurrent", driver.primary_context(0))


def _run_backward(engine: Any, errors: list[Exception]) -> None:
    """Run the pass on torch's own engine. It runs on a thread of its own, so an error goes to the list."""
    try:
        root = _BindContext.apply(_empty_tensor("cpu", requires_grad=True))
        engine.run_backward(
            (root,), (_empty_tensor("cuda:0"),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    except Exception as error:
        errors.append(error)
