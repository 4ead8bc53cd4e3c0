"""Walks an autograd graph, and names its nodes."""

import heapq
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._torch.private.autograd import AccumulateGrad, creation_number, custom_function_of, output_metadata

#: torch makes a class for each kind of node, and their attributes differ.
Node: TypeAlias = Any
#: One value of the forward pass: the node that made it, and its position among that node's outputs.
Edge: TypeAlias = tuple[Node, int]

_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z\d])(?=[A-Z][a-z])|(?<=GridSampler)")
_BACKWARD_SUFFIX = re.compile(r"Backwards?\d*$")
#: A parameter passes through these on its way into a layer's operator.
WEIGHT_VIEWS = frozenset({"t", "to_copy", "transpose", "permute", "view", "expand", "split", "split_with_sizes"})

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


def latest_first(root: Node) -> Iterator[Node]:
    """Yield the operations that `root` depends on and `root` itself, in the reverse of the forward pass's order."""
    seen = {root}
    waiting = [(0, 0, root)]
    while waiting:
        node = heapq.heappop(waiting)[2]
        yield node
        for source, _ in node.next_functions:
            if source is not None and source not in seen and not is_leaf(source):
                seen.add(source)
                heapq.heappush(waiting, (-creation_number(source), len(seen), source))


def operations_of(root: Node) -> tuple[list[Node], list[Tensor]]:
    """Return the graph's operations in no particular order, which is quicker than `latest_first`, and its leaves."""
    seen = {root, None}
    operations = [root]
    leaves = []
    for node in operations:
        for source, _ in node.next_functions:
            if source in seen:
                continue
            seen.add(source)
            if type(source) is AccumulateGrad:
                leaves.append(source.variable)
            else:
                operations.append(source)
    return operations, leaves


def sorted_latest_first(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=creation_number, reverse=True)


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    """Return the leaf tensors that the nodes take, each once."""
    leaves = {source: None for node in nodes for source, _ in node.next_functions if is_leaf(source)}
    return [leaf.variable for leaf in leaves]


def own_parameter(node: Node) -> Tensor | None:
    """Return a parameter that the operation takes, as `linear` takes its weight."""
    for source, _ in inputs_of(node):
        while not is_leaf(source) and op_name(source) in WEIGHT_VIEWS and inputs_of(source):
            source = inputs_of(source)[0][0]
        if is_leaf(source) and is_parameter(source.variable):
            return source.variable  # type: ignore[no-any-return]
    return None


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)
