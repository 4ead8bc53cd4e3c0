"""Finds the operators that have a rule in this version of torch. A rule for an operator that it lacks is left out."""

import contextlib
import functools
import importlib

from .._torch.operators import Operator, find_operator
from .._torch.private.dispatcher import CHUNKED_LOSS_MODULE, DispatchKey, all_operator_names, has_kernel
from .rules import RULES, Rule


@functools.cache
def rules_by_operator() -> dict[Operator, list[Rule]]:
    """Return every overload that has a rule, with its most specific rule first."""
    with contextlib.suppress(ImportError):  # Importing it defines the chunked loss's operators.
        importlib.import_module(CHUNKED_LOSS_MODULE)
    by_operator = {}
    for qualified_name in all_operator_names():
        name, _, overload = qualified_name.partition(".")
        spellings = dict.fromkeys((f"{name}.{overload or 'default'}", name, name.removesuffix("_")))
        rules = [RULES[spelling] for spelling in spellings if spelling in RULES]
        # A composite operator arrives as its parts. A kernel on the operator itself would bypass autograd.
        if rules and not has_kernel(qualified_name, DispatchKey.CompositeImplicitAutograd):
            by_operator[find_operator(qualified_name)] = rules
    return by_operator


@functools.cache
def in_groups(groups: tuple[str, ...]) -> dict[Operator, list[Rule]]:
    """Return the operators of these groups, each with only its rules in those groups."""
    narrowed = {op: [rule for rule in rules if rule.group in groups] for op, rules in rules_by_operator().items()}
    return {op: rules for op, rules in narrowed.items() if rules}
