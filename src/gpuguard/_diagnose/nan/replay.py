"""Runs one operation of the forward pass again, from its node, to get a value that nothing saved."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._nan.finiteness import is_plain
from ..._nan.graph_nodes import Node, dtype_of, op_name, shape_of
from ..._nan.op_kinds import REPLAYABLE, RESHAPES, has_unsaved_constant
from ..._nan.saved_tensors import Saved, has_saved_option, saved_option
from ..._signals import ignoring
from ..._torch.private.graph import schema_of

#: Tensor arguments for which a node has no edge, since they can have no gradient.
_WITHOUT_EDGE = frozenset({"condition", "mask", "index", "indices"})
#: Arguments that are not saved, and a value that is close enough. The last two belong to masked_fill and rsub.
_STAND_INS = {"eps": 1e-5, "value": 0, "other": 0}


def replay(node: Node, saved: Saved, operands: Sequence[Tensor | None]) -> Sequence[Tensor] | None:
    """Return the operation's outputs, or None if it cannot safely be run again.

    Args:
        operands: One for each of the node's edges, or None where its value is unknown.
    """
    known = [tensor for tensor in (*operands, *saved.tensors.values()) if tensor is not None]
    if not known or not saved.is_complete or not all(map(is_plain, known)):
        return None
    with ignoring(LookupError, RuntimeError, TypeError, ValueError):  # We misread the node, or memory is short.
        return _run(node, saved, operands)
    return None


def _run(node: Node, saved: Saved, operands: Sequence[Tensor | None]) -> Sequence[Tensor] | None:
    op = op_name(node)
    shape = shape_of((node, 0))
    dtype = dtype_of(node)
    if op in RESHAPES or op in ("to_copy", "expand", "native_dropout"):
        value = operands[0]
        if value is None or shape is None:
            return None
        if op == "native_dropout":
            return [value * saved.tensors["result1"] / (1 - saved_option(node, "p"))]
        return [value.expand(shape) if op == "expand" else value.reshape(shape).to(dtype)]
    if op == "slice" and operands[0] is not None and shape is not None:
        # On Windows the saved end has 32 bits, so "to the end" reads as -1. The result's shape settles it.
        dim, start, step = (saved_option(node, name) for name in ("dim", "start", "step"))
        return [torch.ops.aten.slice(operands[0], dim, start, None, step).narrow(dim, 0, shape[dim])]
    if op not in REPLAYABLE or (op == "slice" and saved_option(node, "end") == -1):
        return None
    if op in ("std", "var") and saved.tensors["self"].numel() <= math.prod(shape or ()):
        return None  # torch would print its warning about the variance of one value a second time.
    for overload in _overloads(op):
        with ignoring(LookupError, RuntimeError):  # It was another overload.
            result = overload(**_bind(schema_of(overload), node, saved, operands))
            # A tuple holds one result and its statistics or indices. A list, as from split, holds several results.
            outputs = result if isinstance(result, list) else [result[0] if isinstance(result, tuple) else result]
            if shape is None:
                return outputs
            if outputs[0].shape == shape:
                return [output.to(dtype) for output in outputs]
    return None


@functools.cache
def _overloads(op: str) -> list[Any]:
    """Return the overloads that write to no argument. The longest come first, so that all that is saved is used."""
    packet = getattr(torch.ops.aten, op, None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    usable = [overload for overload in overloads if not schema_of(overload).is_mutable]
    return sorted(usable, key=lambda overload: -len(schema_of(overload).arguments))


@functools.cache
def argument_names(op: str) -> frozenset[str]:
    """Return the names of an operator's arguments, or none if it is unknown. A node often shortens that name."""
    names = (op, f"_{op}", f"{op}_forward", f"_{op}_forward")
    schemas = [schema_of(overload) for name in names for overload in _overloads(name)]
    return frozenset(argument.name for schema in schemas for argument in schema.arguments)


def _bind(schema: Any, node: Node, saved: Saved, operands: Sequence[Tensor | None]) -> dict[str, Any]:
    """Return the overload's arguments, or raise LookupError. A node's edges follow its tensor arguments' order."""
    edges = list(zip(node.next_functions, operands, strict=True))
    arguments: dict[str, Any] = {}
    for argument in schema.arguments:
        name = argument.name
        kind = str(argument.type)
        if kind == "List[Tensor]":
            arguments[name] = [_required(operand) for _, operand in edges]
            edges.clear()
        elif kind == "List[Optional[Tensor]]":
            arguments[name] = _indices(saved)
        elif kind in ("Tensor", "Optional[Tensor]"):
            value = saved.tensors.get(name)
            if edges and name not in _WITHOUT_EDGE:
                (source, _), operand = edges.pop(0)
                if value is None and source is not None:
                    value = _required(operand)
                elif value is None and has_unsaved_constant(node):
                    value = _required(next((known for known in operands if known is not None), None)).new_zeros(())
            arguments[name] = _required(value) if kind == "Tensor" else value
        elif has_saved_option(node, name):
            arguments[name] = saved_option(node, name)
        elif name in _STAND_INS or not argument.has_default_value():
            arguments[name] = _STAND_INS[name]
    if edges:
        raise LookupError("the node has more operands than this overload")
    return arguments


def _indices(saved: Saved) -> list[Tensor | None]:
    """Return the indices of `x[:, i]`, in which an axis that is taken whole has None."""
    by_axis = {int(name[len("indices[") : -1]): index for name, index in saved.tensors.items()}
    return [by_axis.get(axis) for axis in range(max(by_axis) + 1)]


def _required(value: Tensor | None) -> Tensor:
    if value is None:
        raise LookupError("an operand is unknown")
    return value
