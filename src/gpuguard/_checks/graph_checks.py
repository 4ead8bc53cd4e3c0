"""Inserts a check before an operator while torch.compile traces it, and writes down where the operator was called."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from .._findings.kinds import KINDS
from .._findings.out_of_range import CallInfo
from .._text import printable
from .._torch import frames
from .._torch.frames import SourceLine
from .._torch.modules import ModuleName
from .._torch.private.compiler import (
    INLINED_HIGHER_ORDER_OPERATORS,
    HigherOrderOperator,
    comes_from_dynamo,
    module_path_of,
    tree_map_only,
)
from .._torch.private.state import in_backward
from .._torch.ranks import rank
from .._torch.torch_frames import FUNCTIONAL, TORCH
from .locator import as_passed, describe_tensors, public_name
from .range_check import Arguments, RangeCheck, Ranges
from .rules import RULES, Rule, class_indices

_ONE_HOT = "aten::scatter_.value"
_TRACEBACK_LINE = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
#: Stands for a limit that is passed at run time.
_PASSED = "passed"


class GraphLocator:
    """The locator for a check in a graph. It is read from the text that `insert_check` gave to that check."""

    def __init__(self, text: str) -> None:
        fields = json.loads(text)
        self.name: str = fields["op"]
        self.group: str = fields["group"]
        self.asserts: bool = fields["asserts"]
        self._ranges: list[list[Any]] = fields["ranges"]
        line, caller = (SourceLine(*fields[key]) if fields[key] else None for key in ("line", "caller"))
        self._call = CallInfo(self.name, line, caller, ModuleName(*fields["module"]) if fields["module"] else None)

    def ranges(self, tensors: Sequence[Tensor], integers: Sequence[int]) -> Ranges:
        """Return the ranges for the arguments that the check has been given at run time."""
        passed = iter(integers)
        return [
            RangeCheck(KINDS[kind], tensor, *(next(passed) if limit == _PASSED else limit for limit in limits))
            for (kind, *limits), tensor in zip(self._ranges, tensors, strict=True)
        ]

    def call(self) -> CallInfo:
        return self._call._replace(rank=rank())

    def shapes(self, ranges: Ranges) -> None:
        """The tensors were given back the user's shapes when the graph was traced."""

    def describe(self, check: RangeCheck, args: Arguments) -> tuple[CallInfo, RangeCheck, str]:
        call = self.call()._replace(caller=self._call.caller or frames.caller_of(sys._getframe()))
        return call, check, describe_tensors([(check.kind.argument, check.array)])


def call_of_node(op: str, node: Node) -> CallInfo:
    """Return the lines and the module that Dynamo has noted for a node."""
    entries = _TRACEBACK_LINE.findall(node.stack_trace or "")
    innermost_first = [SourceLine(filename, int(lineno), function) for filename, lineno, function in reversed(entries)]
    line = next((line for line in innermost_first if not line.filename.startswith(TORCH)), None)
    caller = next((line for line in innermost_first if frames.is_users(line.filename)), None)
    path = printable(module_path_of(node))
    return CallInfo(op, line, caller, ModuleName(path, path) if path else None)


def _node_being_traced() -> tuple[Node | None, FrameType | None]:
    """Return the node of the user's graph that is being traced, if it can take a check, and its functional's frame."""
    nodes = []
    functional = None
    for frame in frames.outward(sys._getframe()):
        if frame.f_code is Interpreter.run_node.__code__:
            nodes.append(frame.f_locals["n"])
        elif not nodes and frame.f_code.co_filename == FUNCTIONAL:
            functional = frame
    # Inductor also traces patterns and rewrites of its own.
    if not nodes or not comes_from_dynamo(nodes[0]):
        return None, None
    # The body of a higher-order operator such as flex_attention is fused where no custom operator can go.
    enclosing = {node.target.name() for node in nodes if isinstance(node.target, HigherOrderOperator)}
    return (nodes[0], functional) if enclosing <= INLINED_HIGHER_ORDER_OPERATORS else (None, None)


def _one_hot_ranges(op: Any, args: Arguments) -> Ranges:
    """Return one_hot's range if this is its first step, `tensor >= 0`. It is decomposed before it is traced."""
    if op is torch.ops.aten.ge.Scalar:
        for frame in frames.outward(sys._getframe()):
            if frame.f_code.co_name == "one_hot" and frame.f_code.co_filename.startswith(TORCH):
                return class_indices(args[0], frame.f_locals["num_classes"])
    return ()


def _trace_check(rule: Rule, call: CallInfo, ranges: Ranges) -> Tensor:
    """Add gpuguard's operator to the graph, and return its output."""
    # An integer may be symbolic, so it is an argument. Reading it here would compile a graph for each of its values.
    integers = []
    written_ranges = []
    for check in ranges:
        limits = (check.low, check.high, check.ignored)
        integers += [limit for limit in limits if not isinstance(limit, float | None)]
        written_ranges.append([check.kind.number, *(n if isinstance(n, float | None) else _PASSED for n in limits)])
    text = json.dumps({**call._asdict(), "group": rule.group, "asserts": rule.asserts, "ranges": written_ranges})
    token: Tensor = torch.ops.gpuguard.check.default([check.array for check in ranges], integers, text)
    return token


def insert_check(op: Any, args: Arguments, kwargs: Mapping[str, Any], rules: Mapping[str, list[Rule]]) -> Any:
    """Trace a check, and return the operator's arguments made to depend on it, or None if it needs no check."""
    one_hot_ranges = _one_hot_ranges(op, args) if RULES[_ONE_HOT] in rules.get(_ONE_HOT, ()) else ()
    if not (one_hot_ranges or op.name() in rules) or in_backward():
        return None
    node, functional = _node_being_traced()
    rule = RULES[_ONE_HOT] if one_hot_ranges else rules[op.name()][-1]
    ranges = node and (one_hot_ranges or rule.ranges(args, kwargs))
    if not node or not ranges:
        return None

    checked_tensors = [check.array for check in ranges]
    name = "one_hot" if one_hot_ranges else public_name(op.overloadpacket.__name__, None, functional)
    if rule.reshaped and not one_hot_ranges:
        ranges = [as_passed(check, functional) for check in ranges]
    token = _trace_check(rule, call_of_node(name, node), ranges)

    def after_check(tensor: Tensor) -> Tensor:
        # A rule may check a tensor that it has derived from an index or a mask, so all of those wait for the check.
        is_index = tensor is not args[0] and not tensor.is_floating_point() and not tensor.is_complex()
        must_wait = is_index or any(tensor is checked for checked in checked_tensors)
        return torch.where(token, tensor, tensor) if must_wait and tensor.device == token.device else tensor

    return tree_map_only(Tensor, after_check, args)
