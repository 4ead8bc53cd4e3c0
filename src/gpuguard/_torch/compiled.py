"""Checks inside torch.compile, by putting a custom operator before each guarded one.

It is inserted while Inductor traces Dynamo's graph, just before an operator is decomposed. A pass
over the finished graph would come too late: by then binary_cross_entropy is plain arithmetic, and
index_select an index that wraps.
"""

import functools
import hashlib
import json
import re
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from .._checks.finding import Site
from .._checks.roles import ROLES
from .._settings import Settings
from .._state import GuardStatus
from . import callsite, check, late, operators, rules
from .private import (
    HigherOrderOperator,
    backward_id,
    compile_fx_module,
    hidden_from_dynamo,
    inductor_state,
    proxy_tensor_module,
    tree_map_only,
)
from .rules import Operand, Operands

_VERSION = 1  # of the operator's arguments and of the rules, for the compile caches
# The bodies of others, such as flex_attention's, are fused where no custom operator can go.
_TRANSPARENT = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "autograd_function_apply")
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')

if not hasattr(getattr(torch.compiler, "config", None), "cache_key_tag"):
    raise ImportError(f"compiled=True needs torch 2.6 or later, and this is {torch.__version__}")


class _Local(threading.local):
    groups: tuple[str, ...] = ()  # to check in the graph that this thread is compiling
    inside = False


_local = _Local()
_settings: Settings | None = None


class _Compiled:
    """The origin of a check in a graph, as written down when it was traced."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.group, self.asserts, site, self.roles, self.floats = json.loads(text)
        self._site = Site(*site)

    def operands(self, tensors: Sequence[Tensor], integers: Sequence[int]) -> Operands:
        bounds = iter(integers)
        return [
            (ROLES[number], tensor, next(bounds), next(bounds) if high is None else high, ignored)
            for (number, ignored), high, tensor in zip(self.roles, self.floats, tensors, strict=True)
        ]

    def site(self) -> Site:
        return self._site._replace(rank=callsite.rank())

    def token(self, operands: Operands) -> tuple[int, Operands]:
        return late.tokens.get(self._text) or late.remember(self._text, self.site(), None), operands

    def describe(self, operand: Operand, args: Sequence[Any]) -> tuple[Site, Operand, str]:
        return self.site(), operand, callsite.describe_tensors([(operand[0].argument, operand[1])])


_origin = functools.lru_cache(maxsize=4096)(_Compiled)


def _run_check(tensors: list[Tensor], integers: list[int], origin_text: str) -> Tensor:
    __tracebackhide__ = True
    settings, origin = _settings, _origin(origin_text)
    compiling = _local.groups  # the compiler runs operators on small constants
    if settings and origin.group in settings.checks and backward_id() == -1 and not compiling:
        operands = origin.operands(tensors, integers)
        if tensors[0].is_cuda:
            use_kernel, record = settings.kernel == "fused", settings.mode == "record"
            error = check.on_cuda(operands, tensors[0].get_device(), origin, (), use_kernel, record)
        else:  # on the CPU too, where Inductor's own check aborts the process from a parallel loop
            error = check.with_torch(operands, origin, ())
        if error is not None:
            raise error
    return _receipt(tensors)


def _receipt(tensors: list[Tensor], *_: Any) -> Tensor:
    """Its value is never used. Depending on it is what keeps the guarded operator after the check."""
    return tensors[0].new_empty((), dtype=torch.bool)


def _user_node() -> tuple[Node, FrameType | None] | None:
    """The node of Dynamo's graph that is being traced, and its torch.nn.functional frame."""
    nodes, public = [], None
    for frame in callsite.outward(sys._getframe()):
        if frame.f_code is Interpreter.run_node.__code__:
            nodes.append(frame.f_locals["n"])
        elif not nodes and frame.f_code.co_filename == torch.nn.functional.__file__:
            public = frame
    opaque = (isinstance(n.target, HigherOrderOperator) and n.target.name() not in _TRANSPARENT for n in nodes)
    # Inductor also traces its own patterns and rewrites, whose nodes Dynamo never saw.
    return (nodes[0], public) if nodes and "example_value" in nodes[0].meta and not any(opaque) else None


def _site(op: str, node: Node) -> Site:
    frames = [f for f in _FRAME.findall(node.meta.get("stack_trace") or "") if not f[0].startswith(callsite.TORCH)]
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    # L['self']._modules['encoder'].layers[0] is encoder.layers.0
    names = re.findall(r"\w+", paths[-1])[2:] if paths else []
    module = ".".join(name for name in names if name != "_modules") or None
    if not frames:
        return Site(op, module=module)
    filename, lineno, function = frames[-1]
    return Site(op, filename, int(lineno), function, module)


def _one_hot_operands(op: Any, args: Sequence[Any]) -> Operands:
    """one_hot is split up before it is traced, and its first part is the test `tensor >= 0`."""
    if op is torch.ops.aten.ge.Scalar and "losses" in _local.groups:
        for frame in callsite.outward(sys._getframe()):
            if frame.f_code.co_name == "one_hot" and frame.f_code.co_filename.startswith(callsite.TORCH):
                return rules.classes(args[0], frame.f_locals["num_classes"])
    return ()


def _insert_check(op: Any, args: Any, kwargs: Any) -> Any:
    """Trace a check, and return arguments that depend on it. None if the operator needs no check."""
    operator = operators.in_groups(_local.groups).get(op.name())
    one_hot = _one_hot_operands(op, args)
    if not (operator or one_hot) or backward_id() != -1 or not (found := _user_node()):
        return None
    node, public = found
    rule = operator.rules[-1] if operator else rules.RULES[0]
    operands = one_hot or rule.read(args, kwargs)
    if not operands:
        return None
    checked = [operand[1] for operand in operands]
    name = callsite.op_name(operator.name, operands[0], (None, public)) if operator else "one_hot"
    if rule.reshaped:
        operands = [callsite.as_passed(operand, public) for operand in operands]

    floats = [high if isinstance(high, float) else None for _, _, _, high, _ in operands]
    integers = [n for _, _, *bounds, _ in operands for n in bounds if not isinstance(n, float)]
    roles = [(role.number, None if ignored is None else int(ignored)) for role, *_, ignored in operands]
    origin = json.dumps([rule.group, rule.asserts, _site(name, node), roles, floats])
    receipt = torch.ops.gpuguard.check.default([operand[1] for operand in operands], integers, origin)

    def after_check(tensor: Tensor) -> Tensor:
        index = tensor is not args[0] and not tensor.is_floating_point() and not tensor.is_complex()
        wanted = index or any(tensor is other for other in checked)
        return torch.where(receipt, tensor, tensor) if wanted and tensor.device == receipt.device else tensor

    return tree_map_only(Tensor, after_check, args)


def _decompose(wrapped: Callable[..., Any], _: Any, positional: Any, named: Any) -> Any:
    if not _local.groups or _local.inside:
        return wrapped(*positional, **named)
    mode, op, args, kwargs = positional
    _local.inside = True  # what an operator decomposes into is covered by its own check
    try:
        with mode:
            if (checked := _insert_check(op, args, kwargs)) is not None:
                return op(*checked, **kwargs)
        _local.inside = op.name() in operators.in_groups(_local.groups)
        return wrapped(*positional, **named)
    finally:
        _local.inside = False


def _compile(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    settings, model = _settings, args[0] if args else kwargs.get("model_")
    ahead_of_time = inductor_state.aot_compilation is True  # when unset, some versions give a placeholder
    if not settings or _local.groups or ahead_of_time or not isinstance(model, GraphModule):
        return wrapped(*args, **kwargs)
    # The caches ignore line numbers, and would serve the lines of an earlier version of the file.
    graphs = (module.graph for module in model.modules() if isinstance(module, GraphModule))
    sites = repr([_site("", node) for graph in graphs for node in graph.nodes])
    tag = f"gpuguard-{_VERSION}-{'-'.join(settings.checks)}-{hashlib.sha256(sites.encode()).hexdigest()}"
    config: Any = torch.compiler.config
    _local.groups = settings.checks
    try:
        with config.patch(cache_key_tag=config.cache_key_tag + tag):
            return wrapped(*args, **kwargs)
    finally:
        _local.groups = ()


@functools.cache
def _register() -> torch.library.Library:
    """Once and for good: graphs that call the operator may outlive the setting."""
    wrapt.wrap_function_wrapper(proxy_tensor_module, "maybe_handle_decomp", _decompose)
    wrapt.wrap_function_wrapper(compile_fx_module, "compile_fx", _compile)
    library = torch.library.Library("gpuguard", "DEF")
    library.define("check(Tensor[] tensors, SymInt[] integers, str origin) -> Tensor")
    library.impl("check", hidden_from_dynamo(_run_check), "CompositeExplicitAutograd")
    torch.library.register_fake("gpuguard::check", _receipt, lib=library)
    return library


def start(settings: Settings) -> None:
    global _settings
    _register()
    _settings = settings


def stop() -> None:
    global _settings
    _settings = None


def status() -> GuardStatus:
    return GuardStatus("active", "graphs that Inductor compiles from now on are checked")
