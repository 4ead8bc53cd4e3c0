"""torch's private names for reading an autograd graph, and the modules that made it."""

import inspect
import sys
from typing import Any

import torch

from . import autograd

_C: Any = torch._C  # Its stubs leave many of these out.

running_node = _C._current_autograd_node
node_hooks_module = _C._autograd
norms_of = _C._VariableFunctions._foreach_norm

#: The functions behind torch.autograd.graph.node_creation_hook, which older versions of torch lack.
PUSH_NODE_HOOK = "_push_node_creation_hook"
POP_NODE_HOOK = "_pop_node_creation_hook"
#: A non-reentrant checkpoint calls this method of its frame as soon as it has recomputed its tensors.
AFTER_RECOMPUTE = "check_recomputed_tensors_match"
#: Its frames check a distribution's arguments. They call the tensor `value`, and the argument's name `param`.
DISTRIBUTION_MODULE = "torch.distributions.distribution"


def is_from_dynamo(code: Any) -> bool:
    """Return whether Dynamo has written this code, to call a compiled graph in place of a function's own."""
    return any(name.startswith("__compiled_fn") for name in code.co_names)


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
    if not autograd.SHOWS_UNPACK_HOOKS or type(raw_saved_tensor.data) is not holder:
        return None
    return inspect.getclosurevars(raw_saved_tensor.unpack_hook).nonlocals.get("frame")


def checkpoint_handles(frame: Any) -> list[dict[Any, Any]]:
    """Return the dictionaries that keep a checkpoint's recomputed tensors alive. Unpacking one clears its entry."""
    holders = (reference() for reference in frame.weak_holders)
    return [holder.handles for holder in holders if holder is not None]


def members_of(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a module's children and its parameters, without calling a method that it may override."""
    attributes = object.__getattribute__(module, "__dict__").copy()
    # A scripted module keeps them in objects of its own, and one that is still being built has none.
    tables = {name: table for name, table in attributes.items() if issubclass(type(table), dict)}
    return dict(tables.get("_modules", {})), dict(tables.get("_parameters", {}))


def fsdp_parameter_classes() -> list[type]:
    """Return the class in which FSDP2 keeps both forms of a parameter, if the program has imported it."""
    homes = ("torch.distributed.fsdp._fully_shard._fsdp_param", "torch.distributed._composable.fsdp._fsdp_param")
    return [sys.modules[home].FSDPParam for home in homes if hasattr(sys.modules.get(home), "FSDPParam")]


def fsdp_parameter_forms(record: Any) -> tuple[Any, Any]:
    """Return the whole parameter that forward uses, and the shard that the module holds between steps."""
    return getattr(record, "_unsharded_param", None), getattr(record, "sharded_param", None)
