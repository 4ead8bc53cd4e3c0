"""torch's private names for autograd's engine, its graph, and the modules that made it."""

import inspect
import sys
from typing import Any

import torch

_C: Any = torch._C  # Its stubs leave many of these out.

Engine = _C._ImperativeEngine
AccumulateGrad = _C._functions.AccumulateGrad
running_node = _C._current_autograd_node
node_hooks_module = _C._autograd
norms_of = _C._VariableFunctions._foreach_norm

#: The attribute of torch.autograd.Variable in which torch looks up the engine at every backward.
ENGINE_ATTRIBUTE = "_execution_engine"
#: The method that runs every nn.Module's forward. Its only variables are the module and its arguments.
MODULE_CALL = "_wrapped_call_impl"
#: A node shows what it saved as attributes. The raw form of a tensor is read without running an unpack hook.
SAVED_PREFIX = "_saved_"
RAW_SAVED_PREFIX = "_raw_saved_"
#: The functions behind torch.autograd.graph.node_creation_hook, which older versions of torch lack.
PUSH_NODE_HOOK = "_push_node_creation_hook"
POP_NODE_HOOK = "_pop_node_creation_hook"
#: A non-reentrant checkpoint calls this method of its frame as soon as it has recomputed its tensors.
AFTER_RECOMPUTE = "check_recomputed_tensors_match"
#: Its frames check a distribution's arguments. They call the tensor `value`, and the argument's name `param`.
DISTRIBUTION_MODULE = "torch.distributions.distribution"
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
    return torch.compiler.is_compiling() or _C._is_tracing() or _C._are_functorch_transforms_active()  # type: ignore[no-any-return]


def edges_of(node: Any) -> Any:
    """Return `node.next_functions`, and see to it that torch can still free a deep graph.

    torch frees a graph in a loop, but recurses into each node that Python has ever seen, and some 50,000 of those in a
    row overflow the stack. Once a node's metadata refers to the nodes before it, Python's containers free them, and
    those limit their own depth. The node keeps them alive anyway.
    """
    edges = node.metadata["gpuguard.edges"] = node.next_functions
    return edges


def is_from_dynamo(code: Any) -> bool:
    """Return whether Dynamo has written this code, to call a compiled graph in place of a function's own."""
    return any(name.startswith("__compiled_fn") for name in code.co_names)


def scale_tensor_of(scaler: object) -> Any:
    return getattr(scaler, "_scale", None)


def creation_number(node: Any) -> int:
    """Return a number that grows with each autograd node that a thread makes."""
    return int(node._sequence_nr())


def output_metadata(node: Any) -> Any:
    """Return the shape and dtype of each of the operation's outputs. torch 2.4 does not show them."""
    return getattr(node, "_input_metadata", ())


def custom_function_of(node: Any) -> Any:
    """Return the torch.autograd.Function that made the node, or None for one of torch's operators."""
    return getattr(type(node), "_forward_cls", None)


def schema_of(overload: Any) -> Any:
    return overload._schema


def checkpoint_frame(raw_saved_tensor: Any) -> Any:
    """Return the non-reentrant checkpoint that has packed a saved tensor, or None if it is not known to be one."""
    holder = getattr(sys.modules.get("torch.utils.checkpoint"), "_Holder", None)
    if not SHOWS_UNPACK_HOOKS or type(raw_saved_tensor.data) is not holder:
        return None
    return inspect.getclosurevars(raw_saved_tensor.unpack_hook).nonlocals.get("frame")


def checkpoint_handles(frame: Any) -> list[dict[Any, Any]]:
    """Return the dictionaries that keep a checkpoint's recomputed tensors alive. Unpacking one clears its entry."""
    holders = (reference() for reference in frame.weak_holders)
    return [holder.handles for holder in holders if holder is not None]


def members_of(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a module's children, and its parameters and buffers, without calling a method that it may override."""
    attributes = object.__getattribute__(module, "__dict__").copy()
    # A scripted module keeps them in objects of its own, and one that is still being built has none.
    tables = {name: table for name, table in attributes.items() if issubclass(type(table), dict)}
    return dict(tables.get("_modules", {})), {**tables.get("_parameters", {}), **tables.get("_buffers", {})}


def fsdp_parameter_classes() -> list[type]:
    """Return the class in which FSDP2 keeps both forms of a parameter, if the program has imported it."""
    homes = ("torch.distributed.fsdp._fully_shard._fsdp_param", "torch.distributed._composable.fsdp._fsdp_param")
    return [sys.modules[home].FSDPParam for home in homes if hasattr(sys.modules.get(home), "FSDPParam")]


def fsdp_parameter_forms(record: Any) -> tuple[Any, Any]:
    """Return the whole parameter that forward uses, and the shard that the module holds between steps."""
    return getattr(record, "_unsharded_param", None), getattr(record, "sharded_param", None)
