"""Tells whether a dataset that reads a whole batch at once may return the samples in an order of its own.

HDF5 and many databases want their indices sorted. A dataset that leaves the samples that way trains just as well, but
the n-th sample of its batch is then not the n-th index.
"""

import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType

from .introspect import attributes_of, is_hugging_face
from .wrappers import inner_datasets

_REORDERING_NAMES = frozenset(
    "argsort groupby isin permutation randperm reverse reversed set shuffle sort sort_index sorted unique".split()
)


def may_reorder(dataset: object, method: str = "__getitems__") -> bool:
    """Return True if the method, or one of the dataset's that it calls, visibly sorts or shuffles something.

    It may well put the samples back in order afterwards, but only running it could show that.
    """
    attributes = attributes_of(dataset)
    if method not in attributes or is_hugging_face(dataset):
        return False
    if inner := inner_datasets(dataset):
        return any(may_reorder(member, method) for member in inner)
    return not _REORDERING_NAMES.isdisjoint(_names_reached_from(method, attributes))


def _names_reached_from(method: str, attributes: Mapping[str, object]) -> set[str]:
    names = {method}
    waiting = [method]
    while waiting:
        name = waiting.pop()
        function = attributes.get(name)
        # `__getitem__` reads one sample, so what it sorts is that sample's own parts.
        if type(function) is FunctionType and (name == method or name != "__getitem__"):
            found = set(_names_in(inspect.unwrap(function, stop=_wraps_no_function).__code__)) - names
            names |= found
            waiting.extend(found)
    return names


def _wraps_no_function(function: object) -> bool:
    return type(vars(function).get("__wrapped__")) is not FunctionType


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that a function uses, with those of its comprehensions and lambdas."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
