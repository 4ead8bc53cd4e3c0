"""Walks an autograd graph, and names its nodes."""

import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._torch.private.autograd import AccumulateGrad, edges_of
from .._torch.private.graph import creation_number, custom_function_of, output_metadata

#: torch makes a class for each kind of node, and their attributes differ.
Node: TypeAlias = Any
#: One value of the forward pass: the node that made it, and its position among that node's outputs.
Edge: TypeAlias = tuple[Node, int]

_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z\d])(?=[A-Z][a-z])|(?<=GridSampler)")
_BACKWARD_SUFFIX = re.compile(r"Backwards?\d*$")
#: A parameter passes through these on its way into a layer's operator.
WEIGHT_VIEWS = frozenset({"t", "to_copy", "transpose", "permute", "view", "expand", "split", "split_with_sizes"})
_MOST_WEIGHT_VIEWS = 8

#: A walk ends after so many operations. A large model has a fifth of that, and a long unrolled loop any number.
MOST_NODES = 50_000

_ops_by_class: dict[type, str] = {}


def op_name(node: Node) -> str:
    """Return torch's name for the node's operator, such as "masked_fill", or the class of a custom Function."""
    op = _ops_by_class.get(type(node))
    if op is not None:
        return op
    function = custom_function_of(node)
    if function is not None:
        return f"{function.__name__}.apply"
    name = _BACKWARD_SUFFIX.sub("", node.name().rpartition("::")[2].rstrip(">"))
    op = _WORD_BOUNDARY.sub("_", name).lower()
    if type(node).__name__ != "CppFunction":  # All the nodes of C++ extensions share that class.
        _ops_by_class[type(node)] = op
    return op


def is_leaf(node: Node) -> bool:
    return type(node) is AccumulateGrad


def inputs_of(node: Node) -> list[Edge]:
    """Return the node's operands that need a gradient."""
    return [edge for edge in node.next_functions if edge[0] is not None]


def has_constant_operand(node: Node) -> bool:
    """Return True if an operand needs no gradient, as data, a mask or a number does not."""
    return any(source is None for source, _ in node.next_functions)


def shape_of(edge: Edge) -> tuple[int, ...] | None:
    """Return the value's shape, or None for a nested tensor and where torch does not say."""
    outputs = output_metadata(edge[0])
    if not outputs or outputs[edge[1]].is_nested_tensor:
        return None
    return tuple(outputs[edge[1]].shape)


def dtype_of(node: Node) -> torch.dtype | None:
    """Return the dtype of the node's first output, or None where torch does not say."""
    outputs = output_metadata(node)
    return outputs[0].dtype if outputs else None


def walk(root: Node, most_nodes: int | None = None) -> list[Node]:
    """Return `root` and the operations that it depends on, the nearest first. Nothing may touch any beyond them."""
    most_nodes = most_nodes or MOST_NODES
    seen = {root, None}
    nodes = [root]
    for node in nodes:
        for source, _ in edges_of(node):
            if source not in seen and type(source) is not AccumulateGrad and len(nodes) < most_nodes:
                seen.add(source)
                nodes.append(source)
    return nodes


def latest_first(nodes: Iterable[Node]) -> list[Node]:
    """Return the operations in the reverse of the forward pass's order."""
    return sorted(nodes, key=creation_number, reverse=True)


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    """Return the leaf tensors that the nodes take, each once."""
    leaves = {source: None for node in nodes for source, _ in node.next_functions if is_leaf(source)}
    return [leaf.variable for leaf in leaves]


def own_parameter(node: Node) -> Tensor | None:
    """Return a parameter that the operation takes, as `linear` takes its weight."""
    for source, _ in inputs_of(node):
        for _ in range(_MOST_WEIGHT_VIEWS):
            if is_leaf(source) or op_name(source) not in WEIGHT_VIEWS or not inputs_of(source):
                break
            source = inputs_of(source)[0][0]
        if is_leaf(source) and is_parameter(source.variable):
            return source.variable  # type: ignore[no-any-return]
    return None


def is_compiled(node: Node) -> bool:
    """Return True for the one node that stands for all of a function that torch.compile made."""
    return op_name(node) == "CompiledFunction.apply"


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)
