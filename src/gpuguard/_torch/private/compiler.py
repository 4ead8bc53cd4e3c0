"""torch's private names for the graphs that torch.compile builds. Importing this imports Inductor."""

import importlib
import re
from typing import Any

import torch

# This file may be imported by a post-import hook, before Python has made compile_fx an attribute of its package.
compile_fx_module = importlib.import_module("torch._inductor.compile_fx")
proxy_tensor_module = importlib.import_module("torch.fx.experimental.proxy_tensor")
_virtualized = importlib.import_module("torch._inductor.virtualized")
HigherOrderOperator = torch._ops.HigherOrderOperator
tree_map_only = torch.utils._pytree.tree_map_only


#: Inductor's entry point, and its module, which is imported at the first compilation.
COMPILE_FUNCTION = "compile_fx"
#: The function of `proxy_tensor_module` that sees each traced operator before it is decomposed.
DECOMPOSE_FUNCTION = "maybe_handle_decomp"
#: The higher-order operators whose bodies become part of the enclosing graph.
INLINED_HIGHER_ORDER_OPERATORS = frozenset(
    {"tag_activation_checkpoint", "wrap_activation_checkpoint", "autograd_function_apply"}
)


def is_compiling_ahead_of_time() -> bool:
    """Return whether AOTInductor is compiling. While the flag is unset, some versions give a truthy placeholder."""
    return _virtualized.V.aot_compilation is True


def comes_from_dynamo(node: Any) -> bool:
    """Return whether Dynamo made this fx node from the user's code."""
    return "example_value" in node.meta


def module_path_of(node: Any) -> str:
    """Return the name in its model of the module in which Dynamo met a node, or ""."""
    sources = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
    # The source of encoder.layers.0 reads L['self']._modules['encoder'].layers[0].
    names = re.findall(r"\w+", sources[-1])[2:] if sources else []
    return ".".join(name for name in names if name != "_modules")
