"""Inserts a check before an operator while torch.compile traces it, and writes down where the operator was called."""

import functools
import json
import re
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from .._findings import kinds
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
from .call import Arguments, RangeCheck, Ranges
from .locator import public_name, shape_as_passed
from .rules import RULES, Rule

_ONE_HOT = "aten::scatter_.value"
_TRACEBACK_LINE = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
#: Stands for a limit that is passed at run time.
_PASSED = "passed"


class GraphCheck(NamedTuple):
    """What a check in a graph knows. It is read from the text that `insert_check` gave to that check."""

    call: CallInfo
    group: str
    asserts: bool
    #: For each tensor, the number of its kind and its three limits.
    written_ranges: list[list[Any]]

    def ranges(self, tensors: Sequence[Tensor], integers: Sequence[int]) -> Ranges:
        """Return the ranges for the arguments that the check has been given at run time."""
        passed = iter(integers)
        ranges = []
        for (kind, *limits), tensor in zip(self.written_ranges, tensors, strict=True):
            low, high, ignored = (next(passed) if limit == _PASSED else limit for limit in limits)
            ranges.append(RangeCheck(kinds.KINDS[kind], tensor, low, high, ignored))
        return ranges


@functools.lru_cache(maxsize=4096)
def read_check(text: str) -> GraphCheck:
    (op, line, caller, module, *_), *rest = json.loads(text)
    call = CallInfo(op, line and SourceLine(*line), caller and SourceLine(*caller), module and ModuleName(*module))
    return GraphCheck(call._replace(rank=rank()), *rest)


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
                return [RangeCheck(kinds.CLASS, args[0], 0, frame.f_locals["num_classes"] - 1)]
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
    text = json.dumps(GraphCheck(call, rule.group, rule.asserts, written_ranges))
    token: Tensor = torch.ops.gpuguard.check.default([check.as_passed().array for check in ranges], integers, text)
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
    if rule.reshaped:
        for check in ranges:
            check.shape = shape_as_passed(check, functional)
    token = _trace_check(rule, call_of_node(name, node), ranges)

    def after_check(tensor: Tensor) -> Tensor:
        # A rule may check a tensor that it has derived from an index or a mask, so all of those wait for the check.
        is_index = tensor is not args[0] and not tensor.is_floating_point() and not tensor.is_complex()
        must_wait = is_index or any(tensor is checked for checked in checked_tensors)
        return torch.where(token, tensor, tensor) if must_wait and tensor.device == token.device else tensor

    return tree_map_only(Tensor, after_check, args)
