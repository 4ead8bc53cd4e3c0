"""Finds the rules' operators in this version of torch. Those that it lacks are left out."""

import contextlib
import functools
import importlib
from typing import Any, NamedTuple

import torch

from .private import CHUNKED_LOSS_MODULE, DispatchKey, all_operator_names, has_kernel
from .rules import RULES, Rule


class Operator(NamedTuple):
    qualified: str  # aten::scatter_.value
    name: str  # scatter_
    overload: Any
    rules: tuple[Rule, ...]


@functools.cache
def _all_operators() -> tuple[Operator, ...]:
    with contextlib.suppress(ImportError):
        importlib.import_module(CHUNKED_LOSS_MODULE)
    spellings = {name if "::" in name else f"aten::{name}": rule for rule in RULES for name in rule.operators.split()}
    found = []
    for qualified in all_operator_names():
        packet, _, overload = qualified.partition(".")
        keys = {f"{packet}.{overload or 'default'}", packet, packet.removesuffix("_")} & spellings.keys()
        # A composite operator arrives as its parts, and a kernel on it would bypass autograd.
        if keys and not has_kernel(qualified, DispatchKey.CompositeImplicitAutograd):
            namespace, _, name = packet.partition("::")
            op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            rules = tuple(sorted((spellings[key] for key in keys), key=RULES.index))
            found.append(Operator(qualified, name, op, rules))
    return tuple(found)


@functools.cache
def in_groups(groups: tuple[str, ...]) -> dict[str, Operator]:
    """The operators to check by qualified name, each with only the rules of these groups."""
    chosen = (op._replace(rules=tuple(r for r in op.rules if r.group in groups)) for op in _all_operators())
    return {op.qualified: op for op in chosen if op.rules}
