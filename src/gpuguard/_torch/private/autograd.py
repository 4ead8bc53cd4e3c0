"""torch's private names for autograd's engine, its graph, and the modules that made it."""

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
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


def checkpoint_frame(packed: object, hook_variables: Callable[[], dict[str, Any]]) -> Any:
    """Return the non-reentrant checkpoint that left `packed` in a tensor's place, or None if something else did."""
    holder = getattr(sys.modules.get("torch.utils.checkpoint"), "_Holder", None)
    return hook_variables().get("frame") if type(packed) is holder else None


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


def inductor_graph(function: Any) -> tuple[str, slice] | None:
    """Return the text of a compiled function's forward graph, and which of its results are saved for backward."""
    text = getattr(inspect.unwrap(function.compiled_fw), "inductor_post_grad_graph_str", None)
    return (text, function.metadata.tensors_saved_for_backwards_slice) if text else None


def backward_graph_inputs(function: Any) -> list[Any]:
    """Return the FX nodes that stand for a compiled function's saved tensors. A cached function has none."""
    module = getattr(getattr(function, "_lazy_backward_info", None), "bw_module", None)
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"] if module is not None else []
    return inputs[function.num_symints_saved_for_bw :]


def dynamo_graphs() -> list[list[Any]]:
    """Return the FX nodes of each graph that Dynamo has traced in this process and handed to AOTAutograd.

    Dynamo keeps a compiled function among its caller's globals, and AOTAutograd lends it the graph module's methods.
    """
    graph_module = sys.modules["torch.fx"].GraphModule

    def nodes_of(module: Any) -> list[Any]:
        # The bodies of checkpoint() and cond() are children.
        children = [child for child in members_of(module)[0].values() if isinstance(child, graph_module)]
        return [*module.graph.nodes, *(node for child in children for node in nodes_of(child))]

    owners = [
        getattr(getattr(function, "zero_grad", None), "__self__", None)
        for module in sys.modules.copy().values()
        if type(module) is ModuleType  # A subclass may import something as soon as it is touched.
        for name, function in vars(module).copy().items()
        if type(name) is str and name.startswith("__compiled_fn_")
    ]
    return [nodes_of(owner) for owner in owners if isinstance(owner, graph_module)]
