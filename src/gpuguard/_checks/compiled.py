"""The compiled guard, which checks inside torch.compile by putting a custom operator before each checked one.

The check is inserted while Inductor traces Dynamo's graph, just before an operator is decomposed. A pass over the
finished graph would come too late: by then binary_cross_entropy is plain arithmetic, and index_select wraps its index.
"""

import functools
import hashlib
import json
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from .._errors import OutOfRangeError
from .._findings import kinds
from .._findings.out_of_range import CallInfo
from .._guard import GuardStatus
from .._patch import Patches
from .._settings import Settings
from .._text import printable
from .._torch import frames
from .._torch.frames import SourceLine
from .._torch.hooks import Hooks
from .._torch.modules import ModuleName
from .._torch.private.compiler import (
    COMPILE_FUNCTION,
    DECOMPOSE_FUNCTION,
    INLINED_HIGHER_ORDER_OPERATORS,
    HigherOrderOperator,
    comes_from_dynamo,
    compile_fx_module,
    is_compiling_ahead_of_time,
    module_path_of,
    proxy_tensor_module,
    tree_map_only,
)
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.state import in_backward
from .._torch.ranks import rank
from .._torch.torch_frames import FUNCTIONAL, TORCH
from . import rules
from .call import NOT_CUDA, Arguments, Call, CallSite, RangeCheck, Ranges
from .locator import public_name, shape_as_passed
from .policy import Policy, operators_in, policies
from .rules import RULES, Rule
from .shared import RangeGuard, SharedState

if not hasattr(getattr(torch.compiler, "config", None), "cache_key_tag"):
    raise ImportError(f"compiled=True needs torch 2.6 or later, and this is {torch.__version__}")

# A change to any of these files changes what a graph holds, so it must miss in torch's compile caches.
_SOURCE_FILES = (__file__, rules.__file__, kinds.__file__)
_SOURCE_DIGEST = hashlib.sha256(b"".join(Path(name).read_bytes() for name in _SOURCE_FILES))
_ONE_HOT = "aten::scatter_.value"
_TRACEBACK_LINE = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
#: Stands for a limit that is passed at run time.
_PASSED = "passed"


class _GraphCheck(NamedTuple):
    """What a check in a graph knows. It is read from the text that `_insert_check` gave to that check."""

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
def _read_check(text: str) -> _GraphCheck:
    (op, line, caller, module, *_), *rest = json.loads(text)
    call = CallInfo(op, line and SourceLine(*line), caller and SourceLine(*caller), module and ModuleName(*module))
    return _GraphCheck(call._replace(rank=rank()), *rest)


def _call_of_node(op: str, node: Node) -> CallInfo:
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
    text = json.dumps(_GraphCheck(call, rule.group, rule.asserts, written_ranges))
    token: Tensor = torch.ops.gpuguard.check.default([check.as_passed().array for check in ranges], integers, text)
    return token


def _insert_check(op: Any, args: Arguments, kwargs: Mapping[str, Any], by_name: Mapping[str, list[Rule]]) -> Any:
    """Trace a check, and return the operator's arguments made to depend on it, or None if it needs no check."""
    one_hot_ranges = _one_hot_ranges(op, args) if RULES[_ONE_HOT] in by_name.get(_ONE_HOT, ()) else ()
    if not (one_hot_ranges or op.name() in by_name) or in_backward():
        return None
    node, functional = _node_being_traced()
    rule = RULES[_ONE_HOT] if one_hot_ranges else by_name[op.name()][-1]
    ranges = node and (one_hot_ranges or rule.ranges(args, kwargs))
    if not node or not ranges:
        return None

    checked_tensors = [check.array for check in ranges]
    name = "one_hot" if one_hot_ranges else public_name(op.overloadpacket.__name__, None, functional)
    if rule.reshaped:
        for check in ranges:
            check.shape = shape_as_passed(check, functional)
    token = _trace_check(rule, _call_of_node(name, node), ranges)

    def after_check(tensor: Tensor) -> Tensor:
        # A rule may check a tensor that it has derived from an index or a mask, so all of those wait for the check.
        is_index = tensor is not args[0] and not tensor.is_floating_point() and not tensor.is_complex()
        must_wait = is_index or any(tensor is checked for checked in checked_tensors)
        return torch.where(token, tensor, tensor) if must_wait and tensor.device == token.device else tensor

    return tree_map_only(Tensor, after_check, args)


class _Compiling(threading.local):
    #: The rules for the graph that this thread is compiling, by operator. None if it is compiling none.
    rules_by_name: dict[str, list[Rule]] | None = None
    #: True while a checked operator is decomposed. Its parts are covered by its own check.
    inside_operator = False


def _make_token(tensors: list[Tensor], *_: object) -> Tensor:
    """Return the check's output. Its value is never used: depending on it keeps the operator after the check."""
    return tensors[0].new_empty((), dtype=torch.bool)


def _cache_tag(model: GraphModule, groups: tuple[str, ...]) -> str:
    """Return a tag for torch's compile caches. They ignore line numbers, and would serve those of an older file."""
    graphs = (module.graph for module in model.modules() if isinstance(module, GraphModule))
    calls = [_call_of_node("", node) for graph in graphs for node in graph.nodes]
    digest = _SOURCE_DIGEST.copy()
    digest.update(repr([groups, calls]).encode())
    return f"gpuguard-{digest.hexdigest()}"


class CompiledGuard(RangeGuard):
    def __init__(self, shared: SharedState, hooks: Hooks) -> None:
        super().__init__(shared, hooks)
        self._policies: dict[str, Policy] = {}
        self._compiling = _Compiling()
        self._patches = Patches()
        # The operator is never removed, since graphs that call it may outlive the setting.
        self._library = torch.library.Library("gpuguard", "DEF")
        self._library.define("check(Tensor[] tensors, SymInt[] integers, str origin) -> Tensor")
        self._library.impl("check", functools.partial(_run_check, self), "CompositeExplicitAutograd")
        torch.library.register_fake("gpuguard::check", _make_token, lib=self._library)

    def start(self, settings: Settings) -> None:
        self._checker = self.checker_for(settings)()
        self._policies = {group: policy.for_compiled_code() for group, policy in policies(settings).items()}
        self._patches.wrap(proxy_tensor_module, DECOMPOSE_FUNCTION, self._check_and_decompose)
        self._patches.wrap(compile_fx_module, COMPILE_FUNCTION, self._compile_with_checks)

    def stop(self) -> None:
        """The patches stay, and pass calls on. Another thread may be compiling a graph whose tag promises checks."""
        self._policies = {}

    def status(self) -> GuardStatus:
        return GuardStatus("active", "graphs that Inductor compiles from now on are checked")

    def find_error(self, tensors: list[Tensor], integers: list[int], text: str) -> OutOfRangeError | None:
        """Run a check that a graph has called."""
        check = _read_check(text)
        policy = self._policies.get(check.group)
        # While it compiles, Inductor runs operators on small constants.
        if policy is None or in_backward() or self._compiling.rules_by_name is not None:
            return None
        sites = self.shared.sites
        site = sites.by_key.get(text) or sites.add(text, CallSite(check.call, check.asserts))
        site.calls += 1
        ranges = check.ranges(tensors, integers)
        if tensors[0].is_cuda:
            return self._checker.check(Call(site, ranges, (), tensors[0].get_device()), policy)
        # Even a watched group is checked on the CPU, where Inductor's own check can abort the process.
        return self._checker.check_now(Call(site, ranges, (), NOT_CUDA), policy)

    def _check_and_decompose(
        self, decompose: Callable[..., Any], _: object, decompose_args: Any, decompose_kwargs: Any
    ) -> Any:
        compiling = self._compiling
        rules_by_name = compiling.rules_by_name
        if not rules_by_name or compiling.inside_operator:
            return decompose(*decompose_args, **decompose_kwargs)
        tracing_mode, op, args, kwargs = decompose_args
        checked_args = None
        compiling.inside_operator = True
        try:
            with tracing_mode:
                with self.contain_internal_errors():
                    checked_args = _insert_check(op, args, kwargs, rules_by_name)
                if checked_args is not None:
                    return op(*checked_args, **kwargs)
            # An operator without a rule may decompose into some that have one.
            compiling.inside_operator = op.name() in rules_by_name
            return decompose(*decompose_args, **decompose_kwargs)
        finally:
            compiling.inside_operator = False

    def _compile_with_checks(self, compile_fx: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        groups = tuple(sorted(self._policies))
        model = args[0] if args else kwargs.get("model_")
        is_outermost = self._compiling.rules_by_name is None  # compile_fx calls itself.
        tag = None
        # A model that is compiled ahead of time must run without gpuguard.
        if groups and is_outermost and isinstance(model, GraphModule) and not is_compiling_ahead_of_time():
            with self.contain_internal_errors():
                tag = _cache_tag(model, groups)
        if tag is None:
            return compile_fx(*args, **kwargs)
        config: Any = torch.compiler.config
        operators = operators_in(groups)
        self._compiling.rules_by_name = {op.name(): its_rules for op, its_rules in operators.items()}
        try:
            with config.patch(cache_key_tag=config.cache_key_tag + tag):
                return compile_fx(*args, **kwargs)
        finally:
            self._compiling.rules_by_name = None


@hidden_from_dynamo
def _run_check(guard: CompiledGuard, tensors: list[Tensor], integers: list[int], origin: str) -> Tensor:
    __tracebackhide__ = True
    error = None
    with guard.contain_internal_errors():
        error = guard.find_error(tensors, integers, origin)
    if error:
        try:
            raise error
        finally:
            del error  # The error and its traceback would form a cycle that keeps tensors alive.
    return _make_token(tensors)
