"""The values of a forward pass, as far as its autograd graph holds them or they can be computed again."""

import functools
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._nan.finiteness import Level, RowSums, is_plain, level_of, row_sums_of
from ..._nan.graph_nodes import Edge, Node, dtype_of, inputs_of, is_leaf, latest_first, op_name, shape_of, walk
from ..._nan.op_kinds import REPLAYABLE, RESHAPES, has_unsaved_constant
from ..._nan.saved_tensors import Checkpoint, Saved, has_saved_option, read_saved, saved_option
from ..._signals import ignoring
from ..._torch.private.graph import schema_of

#: How long a search may work in all.
TIME_LIMIT_SECONDS = 5.0
#: How much memory recomputed values may hold at once. On a GPU it is also at most a quarter of what is free.
MEMORY_LIMIT_BYTES = 512 << 20

#: Operands in which an infinity means "masked" or "no limit".
_MAY_BE_INFINITE = frozenset({"attn_mask", "attn_bias", "min", "max"})
#: Tensor arguments for which a node has no edge, since they can have no gradient.
_WITHOUT_EDGE = frozenset({"condition", "mask", "index", "indices"})
#: Arguments that are not saved, and a value that is close enough. The last two belong to masked_fill and rsub.
_STAND_INS = {"eps": 1e-5, "value": 0, "other": 0}


class LimitReached(Exception):
    """The search is out of time, or has come to an operation that is too far from the loss."""


class ForwardValues:
    """Knows how bad each value in one graph is. It reads a tensor only when asked about it."""

    def __init__(self, output: Tensor) -> None:
        self.root: Edge = (output.grad_fn, output.output_nr)
        #: The operations, latest first. In a huge graph the earliest are missing.
        self.nodes: list[Node] = []
        #: The operations whose tensors a checkpoint has yet to recompute.
        self.checkpoints: dict[Node, Checkpoint] = {}
        #: The operations that were run again with 0 in place of a constant that was not saved, or on such a result.
        self.inexact: set[Node] = set()
        #: How bad each operation's result was when it was run again, or None if that was tried and failed.
        self.replayed_levels: dict[Node, Level | None] = {}
        #: The operations that saved something which we have not been able to read.
        self.hidden: set[Node] = set()
        self._levels: dict[Edge, Level | None] = {}
        self._row_sums: dict[Edge, RowSums | None] = {}
        self._bad_constants: dict[Node, dict[str, Level]] = {}
        self._holders: dict[Edge, tuple[Node, str]] = {}
        self._saved: dict[Node, Saved] = {}
        self._output: Tensor | None = output
        self._device = output.device
        self._seconds_left = TIME_LIMIT_SECONDS
        self._deadline = time.monotonic() + TIME_LIMIT_SECONDS
        for node in latest_first(walk(output.grad_fn)):
            self.nodes.append(node)
            self._note(node, read_saved(node))
            if time.monotonic() > self._deadline - TIME_LIMIT_SECONDS / 2:
                break
        self.in_reach = set(self.nodes)

    def _note(self, node: Node, saved: Saved) -> None:
        self._saved[node] = saved
        if not saved.is_complete:
            self.hidden.add(node)
        if saved.checkpoint is not None:
            self.checkpoints[node] = saved.checkpoint
        for name, tensor in saved.tensors.items():
            if tensor.grad_fn is not None:
                self._holders[tensor.grad_fn, tensor.output_nr] = node, name

    # The clock, and the tensors that are held while it runs.

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise LimitReached

    def pause(self) -> None:
        """Stop the clock, and let go of every tensor so that backward can free them as it goes."""
        self._seconds_left = self._deadline - time.monotonic()
        self._saved.clear()
        self._output = None

    def resume(self) -> None:
        self._deadline = time.monotonic() + self._seconds_left

    def add_recomputed(self, checkpoint: Checkpoint) -> None:
        """Take in the tensors that a checkpoint has just recomputed."""
        members = [node for node, owner in self.checkpoints.items() if owner is checkpoint]
        for node in members:
            self.hidden.remove(node)
            self._bad_constants.pop(node, None)
            self._note(node, read_saved(node, recomputed=True))
            del self.checkpoints[node]
        self.read_now(members)

    def read_now(self, nodes: Iterable[Node]) -> None:
        """Read all that the nodes have saved, because backward may free it before we ask."""
        for node in nodes:
            self.bad_constants(node)
            for tensor in self.saved(node).tensors.values():
                if tensor.grad_fn is not None:
                    self.level((tensor.grad_fn, tensor.output_nr))

    # What the graph holds.

    def saved(self, node: Node) -> Saved:
        if node not in self._saved:
            self._saved[node] = read_saved(node)
        return self._saved[node]

    def value(self, edge: Edge) -> Tensor | None:
        if is_leaf(edge[0]):
            return edge[0].variable  # type: ignore[no-any-return]
        if edge == self.root:
            return self._output
        if edge not in self._holders:
            return None
        holder, name = self._holders[edge]
        return self.saved(holder).tensors.get(name)

    def level(self, edge: Edge) -> Level | None:
        """Return how bad the value is, or None if that is unknown."""
        # An unknown level is read again, because FSDP frees a parameter and may gather it again during backward.
        if self._levels.get(edge) is None and (value := self.value(edge)) is not None:
            self.check_time()
            self._levels[edge] = level_of(value)
        return self._levels.get(edge)

    def row_sums(self, edge: Edge, recomputed: Tensor | None = None) -> RowSums | None:
        """Return a value's sums on the CPU. They are kept, since the value itself may soon be freed."""
        if edge not in self._row_sums:
            value = self.value(edge) if recomputed is None else recomputed
            sums = None if value is None else row_sums_of(value)
            self._row_sums[edge] = sums and sums._replace(values=sums.values.cpu())
        return self._row_sums[edge]

    def bad_constants(self, node: Node) -> dict[str, Level]:
        """Return the node's saved operands that need no gradient and are not finite, by name."""
        if node not in self._bad_constants:
            self.check_time()
            self._bad_constants[node] = {}
            for name, tensor in self.saved(node).tensors.items():
                level = None if tensor.requires_grad or not _is_operand(node, name) else level_of(tensor)
                if level is Level.NAN or (level and name not in _MAY_BE_INFINITE):
                    self._bad_constants[node][name] = level
        return self._bad_constants[node]

    # What can be computed again.

    def recompute(self, nodes: Sequence[Node]) -> None:
        """Learn what we can of the results of these operations, which must be in the order of the forward pass."""
        nodes = [node for node in nodes if node not in self.replayed_levels]
        self.replayed_levels |= dict.fromkeys(nodes)
        uses = Counter(edge for node in nodes for edge in inputs_of(node))
        values: dict[Edge, Tensor] = {}
        memory_limit = self._memory_limit()
        for node in nodes:
            self.check_time()
            memory_left = memory_limit - sum(value.nbytes for value in values.values())
            if _bytes_of(node) <= memory_left:
                values |= {edge: value for edge, value in self._replay(node, values).items() if uses[edge]}
            for edge in inputs_of(node):
                uses[edge] -= 1
                if not uses[edge]:
                    values.pop(edge, None)

    def _replay(self, node: Node, recomputed: dict[Edge, Tensor]) -> dict[Edge, Tensor]:
        held = [(edge, self.value(edge)) for edge in node.next_functions]
        operands = [recomputed.get(edge) if value is None else value for edge, value in held]
        outputs = replay(node, self.saved(node), operands)
        if outputs is None:
            return {}
        unsaved = [source for source, number in inputs_of(node) if (source, number) not in self._holders]
        if has_unsaved_constant(node) or op_name(node) == "rsub" or not self.inexact.isdisjoint(unsaved):
            self.inexact.add(node)
        results = {(node, number): output for number, output in enumerate(outputs)}
        levels = {edge: level_of(output) for edge, output in results.items()}
        self.replayed_levels[node] = max(level or Level.FINITE for level in levels.values())
        for edge in [edge for edge in results if self.level(edge) is None]:
            if levels[edge]:
                self.row_sums(edge, results[edge])
            if levels[edge] or node not in self.inexact:  # With the true constant it might not have been finite.
                self._levels[edge] = levels[edge]
        return results

    def _memory_limit(self) -> int:
        if self._device.type != "cuda":
            return MEMORY_LIMIT_BYTES
        cached = 0
        if torch.cuda.get_allocator_backend() != "pluggable":  # Such an allocator, as RMM's, keeps no statistics.
            cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return min(MEMORY_LIMIT_BYTES, (torch.cuda.mem_get_info(self._device)[0] + cached) // 4)


def _is_operand(node: Node, name: str) -> bool:
    if name.startswith("running_"):  # Batch norm reads its running statistics only in evaluation mode.
        return saved_option(node, "training") is False
    # A node also saves by-products, such as CTC's table and attention's logsumexp, which hold -inf in healthy runs.
    arguments = argument_names(op_name(node))
    return name.removeprefix("original_").partition("[")[0] in arguments if arguments else not name.startswith("result")


def _bytes_of(node: Node) -> int:
    shape = shape_of((node, 0))
    dtype = dtype_of(node)
    return 0 if shape is None or dtype is None else math.prod(shape) * dtype.itemsize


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
