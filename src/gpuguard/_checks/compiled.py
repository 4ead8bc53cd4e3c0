"""The compiled guard, which checks inside torch.compile by putting a custom operator before each checked one.

The check is inserted while Inductor traces Dynamo's graph, just before an operator is decomposed. A pass over the
finished graph would come too late: by then binary_cross_entropy is plain arithmetic, and index_select wraps its index.
"""

import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from .._errors import OutOfRangeError
from .._findings import kinds
from .._guard import GuardStatus
from .._patch import Patches
from .._settings import Settings
from .._torch.hooks import Hooks
from .._torch.private.compiler import (
    COMPILE_FUNCTION,
    DECOMPOSE_FUNCTION,
    compile_fx_module,
    is_compiling_ahead_of_time,
    proxy_tensor_module,
)
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.state import in_backward
from . import graph_checks, rules
from .call import NOT_CUDA, Call, CallSite
from .policy import Policy, operators_in, policies
from .shared import RangeGuard, SharedState

if not hasattr(getattr(torch.compiler, "config", None), "cache_key_tag"):
    raise ImportError(f"compiled=True needs torch 2.6 or later, and this is {torch.__version__}")

# A change to any of these files changes what a graph holds, so it must miss in torch's compile caches.
_SOURCE_FILES = (__file__, graph_checks.__file__, rules.__file__, kinds.__file__)
_SOURCE_DIGEST = hashlib.sha256(b"".join(Path(name).read_bytes() for name in _SOURCE_FILES))


class _Compiling(threading.local):
    #: The rules for the graph that this thread is compiling, by operator. None if it is compiling none.
    rules_by_name: dict[str, list[rules.Rule]] | None = None
    #: True while a checked operator is decomposed. Its parts are covered by its own check.
    inside_operator = False


def _make_token(tensors: list[Tensor], *_: object) -> Tensor:
    """Return the check's output. Its value is never used: depending on it keeps the operator after the check."""
    return tensors[0].new_empty((), dtype=torch.bool)


def _cache_tag(model: GraphModule, groups: tuple[str, ...]) -> str:
    """Return a tag for torch's compile caches. They ignore line numbers, and would serve those of an older file."""
    graphs = (module.graph for module in model.modules() if isinstance(module, GraphModule))
    calls = [graph_checks.call_of_node("", node) for graph in graphs for node in graph.nodes]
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
        check = graph_checks.read_check(text)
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
                    checked_args = graph_checks.insert_check(op, args, kwargs, rules_by_name)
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
