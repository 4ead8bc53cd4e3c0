"""Finds the operators that have a rule in this version of torch. A rule for an operator that it lacks is left out."""

import functools

from .._torch.private.dispatcher import DispatchKey, Operator, all_operator_names, find_operator, has_kernel
from .rules import RULES, Rule


@functools.cache
def in_groups(groups: tuple[str, ...]) -> dict[Operator, list[Rule]]:
    """Return every overload that has a rule in these groups, with its most specific such rule first."""
    wanted = {spelling: rule for spelling, rule in RULES.items() if rule.group in groups}
    prefixes = tuple({spelling.partition(".")[0] for spelling in wanted})
    by_operator = {}
    for qualified_name in all_operator_names():
        if not qualified_name.startswith(prefixes):
            continue
        name, _, overload = qualified_name.partition(".")
        spellings = dict.fromkeys((f"{name}.{overload or 'default'}", name, name.removesuffix("_")))
        rules = [wanted[spelling] for spelling in spellings if spelling in wanted]
        # A composite operator arrives as its parts. A kernel on the operator itself would bypass autograd.
        if rules and not has_kernel(qualified_name, DispatchKey.CompositeImplicitAutograd):
            by_operator[find_operator(qualified_name)] = rules
    return by_operator
