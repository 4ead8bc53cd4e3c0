"""Looks inside a function that torch.compile made, which is one node of the autograd graph."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._nan.finiteness import Level, level_of
from ..._nan.graph_nodes import Node, op_name
from ..._torch.frames import SourceLine
from ..._torch.private.autograd import backward_graph_inputs, custom_function_of, dynamo_graphs, inductor_graph

_FILE_COMMENT = re.compile(r"File: (.+?):(\d+) in (\S+), code: (.*)")
_STACK_ENTRY = re.compile(r'File "(.+)", line (\d+), in (\S+)(?:\n {4}(.*))?')
_TYPED_NAME = re.compile(r'(\w+): "')
#: AOTAutograd's name for a compiled function's inputs.
_INPUT = "primals_"


class BadSavedTensor(NamedTuple):
    tensor: Tensor
    #: The line that computed it, if the compiled graph still has its lines.
    line: SourceLine | None
    is_input: bool


class _Statement(NamedTuple):
    line: SourceLine
    code: str

    @classmethod
    def from_match(cls, match: re.Match[str]) -> "_Statement":
        filename, lineno, function, code = match.groups(default="")
        return cls(SourceLine(filename, int(lineno), function), code.strip())


def is_compiled(node: Node) -> bool:
    return op_name(node) == "CompiledFunction.apply"


def first_bad_saved(node: Node, saved: Sequence[Tensor], level: Level) -> BadSavedTensor | None:
    """Return the earliest of the tensors that a compiled function saved which is as bad as its result."""
    described = _from_inductor(node, saved) or _from_backward_graph(node, saved)
    described = described or [BadSavedTensor(tensor, None, is_input=False) for tensor in saved]
    return next((entry for entry in described if level_of(entry.tensor) is level), None)


def _from_inductor(node: Node, saved: Sequence[Tensor]) -> list[BadSavedTensor]:
    """Read the text of the forward graph, which has the tensors in the order in which they were computed."""
    graph = inductor_graph(custom_function_of(node))
    if graph is None:
        return []
    text, saved_results = graph
    names = re.findall(r"\w+", text.rpartition("return")[2].partition("\n")[0])[saved_results]
    if len(names) != len(saved):
        return []
    tensors = dict(zip(names, saved, strict=True))
    current_lines = _current_lines(map(_Statement.from_match, _FILE_COMMENT.finditer(text)))
    described = []
    source_line = None
    for line in text.splitlines():
        if line.lstrip().startswith("#"):
            comment = _FILE_COMMENT.search(line)
            source_line = current_lines.get(_Statement.from_match(comment).line) if comment else None
            continue
        for name in _TYPED_NAME.findall(line):
            if name in tensors:
                described.append(BadSavedTensor(tensors[name], source_line, name.startswith(_INPUT)))
    return described


def _from_backward_graph(node: Node, saved: Sequence[Tensor]) -> list[BadSavedTensor]:
    """Read the inputs of the backward graph, which exists only if AOTAutograd traced the function in this process."""
    described = []
    for graph_input, tensor in zip(backward_graph_inputs(custom_function_of(node)), saved, strict=False):
        statement = _statement_of(graph_input)
        line = statement.line if statement else None
        described.append(BadSavedTensor(tensor, line, graph_input.name.startswith(_INPUT)))
    return described


def _statement_of(fx_node: torch.fx.Node) -> _Statement | None:
    entries = list(_STACK_ENTRY.finditer(fx_node.stack_trace or ""))
    return _Statement.from_match(entries[-1]) if entries else None


def _current_lines(cached: Iterable[_Statement]) -> dict[SourceLine, SourceLine | None]:
    """Map a cached graph's lines to this program's, leaving out those in doubt.

    The cache's key ignores file names and line numbers, so a cached graph has those of whichever program compiled it
    first: the script before an edit, or a copy in another folder. Dynamo traces anew in every run, so its own graphs
    have the right lines. The cached graph stems from one of those that share most of its statements.
    """
    cached_lines = _lines_by_text(cached)
    candidates = defaultdict(set)
    for nodes in dynamo_graphs():
        traced_lines = _lines_by_text(filter(None, map(_statement_of, nodes)))
        shared = cached_lines.keys() & traced_lines.keys()
        if len(shared) * 2 <= len(cached_lines):
            continue
        for text in shared:
            # A statement that stands on several lines is known by its turn, if both graphs have it equally often.
            is_paired = len(cached_lines[text]) == len(traced_lines[text])
            for turn, line in enumerate(cached_lines[text]):
                candidates[line].add(traced_lines[text][turn] if is_paired else None)
    return {line: current.pop() for line, current in candidates.items() if len(current) == 1}


def _lines_by_text(statements: Iterable[_Statement]) -> dict[tuple[str, str], list[SourceLine]]:
    """Group lines by their function's name and their code, in the order in which they first ran."""
    lines = defaultdict(list)
    for line, code in dict.fromkeys(statements):
        lines[line.function, code].append(line)
    return lines
