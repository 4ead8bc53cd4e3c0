"""Finds the rules' operators in this version of torch. Those that it lacks are left out."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._torch_compat import CHUNKED_LOSS_MODULE, DispatchKey, all_operator_names, has_kernel
from .rules import RULES, Rule

# index_select, and so embedding, runs this on a GPU. Watching it would put a hook on every call of theirs.
_INSIDE_INDEXING = "aten::gather.out"


@dataclass(frozen=True, eq=False)
class Operator:
    qualified: str  # aten::scatter_.value
    name: str  # scatter_
    overload: Any
    rules: tuple[Rule, ...]  # the most specific first


def named(qualified: str, *rules: Rule) -> Operator:
    namespace, _, rest = qualified.partition("::")
    name, _, overload = rest.partition(".")
    return Operator(
        qualified, name, getattr(getattr(getattr(torch.ops, namespace), name), overload or "default"), rules
    )


@functools.cache
def _all_operators() -> tuple[Operator, ...]:
    with contextlib.suppress(ImportError):
        importlib.import_module(CHUNKED_LOSS_MODULE)
    found = []
    for qualified in all_operator_names():
        packet, _, overload = qualified.partition(".")
        spellings = dict.fromkeys((f"{packet}.{overload or 'default'}", packet, packet.removesuffix("_")))
        rules = [RULES[spelling] for spelling in spellings if spelling in RULES]
        # A composite operator arrives as its parts, and a kernel on it would bypass autograd.
        if rules and not has_kernel(qualified, DispatchKey.CompositeImplicitAutograd):
            found.append(named(qualified, *rules))
    return tuple(found)


def _chosen(fits: Callable[[Operator, Rule], bool]) -> dict[Operator, list[Rule]]:
    return {op: rules for op in _all_operators() if (rules := [rule for rule in op.rules if fits(op, rule)])}


@functools.cache
def checked(groups: tuple[str, ...]) -> dict[Operator, list[Rule]]:
    """The operators to check, each with only the rules of these groups."""
    return _chosen(lambda _, rule: rule.is_in(groups))


@functools.cache
def watched(groups: tuple[str, ...], checks: tuple[str, ...]) -> dict[Operator, list[Rule]]:
    def fits(op: Operator, rule: Rule) -> bool:
        return (
            rule.is_in(groups) and not rule.is_in(checks) and (op.qualified != _INSIDE_INDEXING or "indexing" in groups)
        )

    return _chosen(fits)


@functools.cache
def mendable() -> list[Operator]:
    """cross_entropy_loss is composite, but its label smoothing must see the copy too."""
    whole_loss = named("aten::cross_entropy_loss", RULES["aten::nll_loss_forward"])
    leaves = (op for op in _all_operators() if op.rules[0].mendable and op.qualified == f"aten::{op.name}")
    return [whole_loss, *leaves]
