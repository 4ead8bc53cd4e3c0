"""Looks up torch's operators by name."""

import functools
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class Operator:
    """One overload of an operator."""

    #: Such as `aten::scatter_.value`.
    qualified_name: str
    #: Such as `scatter_`.
    name: str
    overload: Any


@functools.cache
def find_operator(qualified_name: str) -> Operator:
    """Return the operator of this name. It is always the same object, so it can be a dictionary's key."""
    namespace, _, rest = qualified_name.partition("::")
    name, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name)
    return Operator(qualified_name, name, getattr(packet, overload or "default"))
