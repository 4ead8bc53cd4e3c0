"""Every private name of torch's that gpuguard uses.

A name is looked up when a guard imports it, so one that has gone stops that guard and no other.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_NAMES = {
    # The dispatcher
    "DispatchKey": "_C:DispatchKey",
    "DispatchKeySet": "_C:DispatchKeySet",
    "DisableTorchFunction": "_C:DisableTorchFunction",
    "without_dispatch_modes": "_C:_DisableTorchDispatch",
    "all_operator_names": "_C:_dispatch_get_all_op_names",
    "has_kernel": "_C:_dispatch_has_kernel_for_dispatch_key",
    "keys_after": "_C:_dispatch_keyset_full_after",
    # Unlike torch.library.Library, it has no finalizer that unregisters at exit, under running threads.
    "dispatch_library": "_C:_dispatch_library",
    # Autograd
    "Engine": "_C:_ImperativeEngine",
    "backward_id": "_C:_current_graph_task_id",
    "is_forward_ad_enabled": "_C:_is_fwd_grad_enabled",
    "backward_uses_threads": "_C:_is_multithreading_enabled",
    # CUDA builds only. current_stream().cuda_stream takes 50 times as long as raw_stream.
    "has_primary_context": "_C:_cuda_hasPrimaryContext",
    "raw_stream": "_C:_cuda_getCurrentRawStream",
    "when_cuda_starts": "cuda:_lazy_call",
    # torch.compile, once it is imported
    "HigherOrderOperator": "_ops:HigherOrderOperator",
    "compile_fx_module": "_inductor.compile_fx:",
    "inductor_state": "_inductor.virtualized:V",
    "proxy_tensor_module": "fx.experimental.proxy_tensor:",
    "tree_map_only": "utils._pytree:tree_map_only",
}

#: Where torch looks up the autograd engine, at every backward.
ENGINE_ATTRIBUTE = "_execution_engine"
#: Defines the chunked linear_cross_entropy operators, in torch 2.13 and later.
CHUNKED_LOSS_MODULE = "torch.nn.modules.linear_cross_entropy"
#: Runs every nn.Module's forward. Its locals are only the module and its arguments.
MODULE_CALL = "_wrapped_call_impl"


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(name)
    try:
        return pkgutil.resolve_name(f"torch.{_NAMES[name]}")
    except (AttributeError, ImportError):
        raise ImportError(f"torch {torch.__version__} has no torch.{_NAMES[name]}") from None


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def redispatcher(op: Any) -> Callable[..., Any]:
    """`op.redispatch` without its Python frame, which is a tenth of an interception's cost."""
    return getattr(op._handle, "redispatch_boxed", None) or op.redispatch  # type: ignore[no-any-return]


def keyset_identity() -> Callable[[Any], object]:
    """A hashable stand-in for a set of dispatch keys. torch 2.4 has no raw_repr."""
    return getattr(torch._C.DispatchKeySet, "raw_repr", repr)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def compiled_autograd_enabled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def skipped_by_dynamo(function: Function) -> Function:
    """Keep torch.compile from compiling the function, but not its callees."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))
    return function


def hidden_from_dynamo(function: Function) -> Function:
    """Keep torch.compile from compiling the function and its callees, without importing Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    set_eval_frame = frames.set_eval_frame

    @functools.wraps(function)
    def outer(*args: Any, **kwargs: Any) -> Any:  # before torch 2.7, a skip does not cover callees
        __tracebackhide__ = True
        prior = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(prior)

    frames.skip_code(outer.__code__)  # type: ignore[attr-defined]
    return cast(Function, outer)
