"""torch's private names for staying out of Dynamo's way. Importing this does not import torch."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
COMPILE_MODULE = "torch._inductor.compile_fx"


def is_dynamo_tracing() -> bool:
    """Return whether Dynamo is tracing the caller. It imports neither Dynamo nor torch."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def compiled_graphs_ran() -> bool:
    """Return whether Inductor has compiled a graph in this process. It does not import torch."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return COMPILE_MODULE in sys.modules and bool(counters.get("stats", {}).get("unique_graphs"))


def can_check_compiled_code() -> bool:
    """Return False on a torch before 2.6, which has no setting to keep checked graphs apart in its compile caches."""
    return "torch.compiler" not in sys.modules or importlib.util.find_spec("torch.compiler.config") is not None


def compiled_autograd_enabled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def skipped_by_dynamo(function: Function) -> Function:
    """Keep torch.compile from compiling a function, but not the functions that it calls."""
    eval_frame = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(eval_frame, "set_code_exec_strategy"):
        strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        eval_frame.skip_code(function.__code__)
    return function


def hidden_from_dynamo(function: Function) -> Function:
    """Keep torch.compile from compiling a function and all that it calls, without importing Dynamo."""
    eval_frame = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(eval_frame, "set_code_exec_strategy"):
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
        return function

    # Before torch 2.7, skipping a function does not skip its callees, so Dynamo is turned off around it.
    set_eval_frame = eval_frame.set_eval_frame

    @functools.wraps(function)
    def without_dynamo(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        callback = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(callback)

    eval_frame.skip_code(without_dynamo.__code__)  # type: ignore[attr-defined]
    return cast(Function, without_dynamo)
