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
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from .._guard import GuardStatus
from .._imports import wrap
from .._report import kinds as roles
from .._report.kinds import ROLES
from .._report.out_of_range import Place, Site
from .._settings import Settings
from .._torch_compat import (
    HigherOrderOperator,
    compile_fx_module,
    hidden_from_dynamo,
    in_backward,
    inductor_state,
    proxy_tensor_module,
    tree_map_only,
)
from .._where import frames as places
from . import locator as callsite
from . import ruled_operators as operators
from . import rules
from .eager import is_inherited
from .eager_guards import CheckingGuard
from .policy import Mode, Watched
from .range_check import Bound, Bounds
from .rules import RULES, Rule

# The bodies of others, such as flex_attention's, are fused where no custom operator can go.
_TRANSPARENT = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "autograd_function_apply")
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')

if not hasattr(getattr(torch.compiler, "config", None), "cache_key_tag"):
    raise ImportError(f"compiled=True needs torch 2.6 or later, and this is {torch.__version__}")


# A change to any of these changes what a graph holds, so it must miss in the compile caches.
_SOURCE = hashlib.sha256(b"".join(Path(name).read_bytes() for name in (__file__, rules.__file__, roles.__file__)))


class _Compiling(threading.local):
    #: The rules for the graph that this thread is compiling, by operator. None if it compiles none.
    rules: dict[str, list[Rule]] | None = None
    inside = False


class _Origin:
    """The origin of a check in a graph, as written down when it was traced."""

    def __init__(self, text: str) -> None:
        self.group, self.asserts, (self.name, *lines, module), self._facts = json.loads(text)
        place, caller = (line and Place(*line) for line in lines)
        self._site = Site(self.name, place, caller, module)

    def bounds(self, tensors: Sequence[Tensor], integers: Sequence[int]) -> Bounds:
        given = iter(integers)
        return [
            Bound(ROLES[role], tensor, *(next(given) if number == "given" else number for number in numbers))
            for (role, *numbers), tensor in zip(self._facts, tensors, strict=True)
        ]

    def site(self) -> Site:
        return self._site._replace(rank=callsite.rank())

    def shapes(self, bounds: Bounds) -> None:
        """They were restored when the graph was traced."""

    def describe(self, bound: Bound, args: Sequence[Any]) -> tuple[Site, Bound, str]:
        site = self.site()._replace(caller=self._site.caller or places.caller_of(sys._getframe()))
        return site, bound, callsite.describe_tensors([(bound.role.argument, bound.array)])


_origin = functools.lru_cache(maxsize=4096)(_Origin)


def _receipt(tensors: list[Tensor], *_: Any) -> Tensor:
    """Its value is never used. Depending on it is what keeps the guarded operator after the check."""
    return tensors[0].new_empty((), dtype=torch.bool)


def _user_node() -> tuple[Node, FrameType | None] | None:
    """The node of Dynamo's graph that is being traced, and its torch.nn.functional frame."""
    nodes, public = [], None
    for frame in places.outward(sys._getframe()):
        if frame.f_code is Interpreter.run_node.__code__:
            nodes.append(frame.f_locals["n"])
        elif not nodes and frame.f_code.co_filename == torch.nn.functional.__file__:
            public = frame
    opaque = (isinstance(n.target, HigherOrderOperator) and n.target.name() not in _TRANSPARENT for n in nodes)
    # Inductor also traces its own patterns and rewrites, whose nodes Dynamo never saw.
    return (nodes[0], public) if nodes and "example_value" in nodes[0].meta and not any(opaque) else None


def _site(op: str, node: Node) -> Site:
    stack = [Place(file, int(line), name) for file, line, name in _FRAME.findall(node.meta.get("stack_trace") or "")]
    place = next((each for each in reversed(stack) if not each.filename.startswith(callsite.TORCH)), None)
    caller = next((each for each in reversed(stack) if places.is_users(each.filename)), None)
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    # L['self']._modules['encoder'].layers[0] is encoder.layers.0
    names = re.findall(r"\w+", paths[-1])[2:] if paths else []
    return Site(op, place, caller, ".".join(name for name in names if name != "_modules") or None)


def _one_hot_bounds(op: Any, args: Sequence[Any]) -> Bounds:
    """one_hot is split up before it is traced, and its first part is the test `tensor >= 0`."""
    if op is torch.ops.aten.ge.Scalar:
        for frame in places.outward(sys._getframe()):
            if frame.f_code.co_name == "one_hot" and frame.f_code.co_filename.startswith(callsite.TORCH):
                return rules.classes(args[0], frame.f_locals["num_classes"])
    return ()


def _insert_check(op: Any, args: Any, kwargs: Any, chosen: dict[str, list[Rule]]) -> Any:
    """Trace a check, and return arguments that depend on it. None if the operator needs no check."""
    one_hot_rule = RULES["aten::scatter_.value"]
    one_hot = _one_hot_bounds(op, args) if one_hot_rule in chosen.get("aten::scatter_.value", ()) else ()
    if not (op.name() in chosen or one_hot) or in_backward() or not (found := _user_node()):
        return None
    node, public = found
    rule = one_hot_rule if one_hot else chosen[op.name()][-1]
    if not (bounds := one_hot or rule.read(args, kwargs)):
        return None
    checked = [bound.array for bound in bounds]
    name = "one_hot" if one_hot else callsite.op_name(op.overloadpacket.__name__, bounds, None, public)
    if rule.reshaped and not one_hot:
        bounds = [callsite.as_passed(bound, public) for bound in bounds]

    # An integer may be symbolic, so it is an argument. Reading it here would compile one graph for each value.
    integers, facts = [], []
    for bound in bounds:
        numbers = bound.low, bound.high, bound.ignored
        integers += [number for number in numbers if not isinstance(number, float | None)]
        facts.append([bound.role.number, *(n if isinstance(n, float | None) else "given" for n in numbers)])
    origin = json.dumps([rule.group, rule.asserts, _site(name, node)[:4], facts])
    receipt = torch.ops.gpuguard.check.default([bound.array for bound in bounds], integers, origin)

    def after_check(tensor: Tensor) -> Tensor:
        index = tensor is not args[0] and not tensor.is_floating_point() and not tensor.is_complex()
        wanted = index or any(tensor is other for other in checked)
        return torch.where(receipt, tensor, tensor) if wanted and tensor.device == receipt.device else tensor

    return tree_map_only(Tensor, after_check, args)


class CompiledGuard(CheckingGuard):
    _library: torch.library.Library | None = None

    def start(self, settings: Settings) -> None:
        checked, watched = self.mode(settings), Watched(settings, self.checker(settings))
        #: By group.
        self._modes: dict[str, Mode] = {
            rule.group: checked if rule.is_in(settings.checks) else watched
            for rule in RULES.values()
            if rule.is_in(settings.checks + settings.watch)
        }
        if self._library is None:  # once and for good: graphs that call the operator may outlive the setting
            self._compiling = _Compiling()
            wrap(proxy_tensor_module, "maybe_handle_decomp", self._decompose)
            wrap(compile_fx_module, "compile_fx", self._compile)
            self._library = library = torch.library.Library("gpuguard", "DEF")
            library.define("check(Tensor[] tensors, SymInt[] integers, str origin) -> Tensor")
            library.impl("check", functools.partial(_run_check, self), "CompositeExplicitAutograd")
            torch.library.register_fake("gpuguard::check", _receipt, lib=library)

    def stop(self) -> None:
        self._modes = {}

    def status(self) -> GuardStatus:
        return GuardStatus("active", "graphs that Inductor compiles from now on are checked")

    def check(self, tensors: list[Tensor], integers: list[int], text: str) -> Exception | None:
        origin = _origin(text)
        # The compiler runs operators on small constants.
        if not (mode := self._modes.get(origin.group)) or in_backward() or self._compiling.rules is not None:
            return None
        site = self.inbox.sites.get(text) or self.inbox.add_site(text, origin.site, origin.asserts, None)
        site.calls += 1
        bounds = origin.bounds(tensors, integers)
        if tensors[0].is_cuda:
            return mode.check_compiled(origin, site, bounds, tensors[0].get_device())
        # On the CPU too, where Inductor's own check aborts the process from a parallel loop.
        return Mode.check(mode, origin, site, bounds, (), -1)

    def _decompose(self, wrapped: Callable[..., Any], _: Any, positional: Any, named: Any) -> Any:
        compiling = self._compiling
        if not compiling.rules or compiling.inside:
            return wrapped(*positional, **named)
        mode, op, args, kwargs = positional
        compiling.inside, checked = True, None  # what an operator decomposes into is covered by its own check
        try:
            with mode:
                with self.harmless():
                    checked = _insert_check(op, args, kwargs, compiling.rules)
                if checked is not None:
                    return op(*checked, **kwargs)
            compiling.inside = op.name() in compiling.rules
            return wrapped(*positional, **named)
        finally:
            compiling.inside = False

    def _compile(self, wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        groups, model, tag = tuple(self._modes), args[0] if args else kwargs.get("model_"), None
        ahead_of_time = inductor_state.aot_compilation is True  # when unset, some versions give a placeholder
        if groups and self._compiling.rules is None and not ahead_of_time and isinstance(model, GraphModule):
            with self.harmless():
                # The caches ignore line numbers, and would serve the lines of an earlier version of the file.
                graphs = (module.graph for module in model.modules() if isinstance(module, GraphModule))
                digest = _SOURCE.copy()
                digest.update(repr([groups, *(_site("", node) for graph in graphs for node in graph.nodes)]).encode())
                tag = f"gpuguard-{digest.hexdigest()}"
        if tag is None:
            return wrapped(*args, **kwargs)
        config: Any = torch.compiler.config
        self._compiling.rules = {op.qualified: its_rules for op, its_rules in operators.checked(groups).items()}
        try:
            with config.patch(cache_key_tag=config.cache_key_tag + tag):
                return wrapped(*args, **kwargs)
        finally:
            self._compiling.rules = None


@hidden_from_dynamo
def _run_check(guard: CompiledGuard, tensors: list[Tensor], integers: list[int], origin: str) -> Tensor:
    __tracebackhide__ = True
    error = None
    try:
        error = guard.check(tensors, integers, origin)
    except Exception as fault:
        if not is_inherited(fault):
            guard.fault(fault)
    if error is not None:
        raise error
    return _receipt(tensors)
