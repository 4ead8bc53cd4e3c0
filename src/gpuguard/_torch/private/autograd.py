"""torch's private names for autograd's engine, and for the little of its graph that a healthy step touches."""

from typing import Any

import torch

_C: Any = torch._C  # Its stubs leave many of these out.

Engine = _C._ImperativeEngine
AccumulateGrad = _C._functions.AccumulateGrad

#: The attribute of torch.autograd.Variable in which torch looks up the engine at every backward.
ENGINE_ATTRIBUTE = "_execution_engine"
#: The method that runs every nn.Module's forward. Its only variables are the module and its arguments.
MODULE_CALL = "_wrapped_call_impl"
#: A node shows what it saved as attributes. The raw form of a tensor is read without running an unpack hook.
SAVED_PREFIX = "_saved_"
RAW_SAVED_PREFIX = "_raw_saved_"
#: Whether the raw form of a saved tensor shows its hook, which it does not in older versions of torch.
SHOWS_UNPACK_HOOKS = hasattr(_C._autograd.SavedTensor, "unpack_hook")
#: Every GradScaler, FSDP's too, calls the first of these at its first `scale` and the second at each `update`.
SCALER_METHODS = ("_lazy_init_scale_growth_tracker", "_check_scale_growth_tracker")


def pending_backward(caller: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Return the arguments that a frame is about to pass to the engine, or None unless it is torch's own function."""
    if caller.f_code.co_name != "_engine_run_backward" or caller.f_globals.get("__name__") != "torch.autograd.graph":
        return None
    variables = caller.f_locals
    try:
        return (variables["t_outputs"], *variables["args"]), variables["kwargs"]
    except KeyError:
        return None


def is_being_traced() -> bool:
    """Return whether a compiler or a torch.func transform is running this code on tensors that hold no values."""
    if _C._len_torch_dispatch_stack() and _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None:
        return True
    return torch.compiler.is_compiling() or _C._is_tracing() or _C._are_functorch_transforms_active()


def edges_of(node: Any) -> Any:
    """Return `node.next_functions`, and see to it that torch can still free a deep graph.

    torch frees a graph in a loop, but recurses into each node that Python has ever seen, and some 50,000 of those in a
    row overflow the stack. Once a node's metadata refers to the nodes before it, Python's containers free them, and
    those limit their own depth. The node keeps them alive anyway.
    """
    edges = node.metadata["gpuguard.edges"] = node.next_functions
    return edges


def has_python_key(tensor: torch.Tensor) -> bool:
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def scale_tensor_of(scaler: object) -> Any:
    return getattr(scaler, "_scale", None)
