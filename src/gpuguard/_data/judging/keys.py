"""Finds the label in a sample, for `audit`."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

from .fields import parts

_OBVIOUS = ("label", "labels", "target", "mask")
_RIVALS_OF_MASK = ("targets", "y", "label_ids")  # beside these, a mask is for attention

Pick = Callable[[Any], Any]


class NoLabel(ValueError):
    """The sample lacks the field that was asked for, or has no obvious one."""


def normal(key: object) -> str | int | Pick | None:
    if isinstance(key, SupportsIndex) and not isinstance(key, bool):
        return operator.index(key)
    if key is None or isinstance(key, str) or callable(key):
        return key
    raise TypeError(f"key must be a name, a position or a function, not {type(key).__name__}.")


def _itself(kind: type) -> Pick:
    def pick(sample: object) -> object:
        if type(sample) is not kind:  # the first was None, say, for a file that could not be read
            raise TypeError
        return sample

    return pick


def _getter(sample: object, name: Any) -> Pick:
    if isinstance(name, str) and not isinstance(sample, Mapping):
        return operator.attrgetter(name)
    return operator.itemgetter(name)


def picker(sample: Any, key: str | int | Pick | None) -> Pick:
    """A function that takes the label from samples like this one."""
    if callable(key):
        return key
    fields, is_sequence = parts(sample), isinstance(sample, tuple | list)
    if isinstance(key, int) and not isinstance(sample, Mapping):
        length = len(sample) if is_sequence or getattr(sample, "ndim", 0) > 0 else 0
        if -length <= key < length:
            return operator.itemgetter(key)
    named = [name for name in (_OBVIOUS if key is None else [key]) if name in fields]
    if key is None and named == ["mask"]:
        named += [name for name in _RIVALS_OF_MASK if name in fields]
    if len(named) == 1:
        return _getter(sample, named[0])
    if is_sequence and len(fields) in (1, 2) and not named:
        if isinstance(sample[-1], Mapping):  # as in detection: (image, {"boxes": ..., "labels": ...})
            inner = picker(sample[-1], key)
            return lambda each: inner(each[-1])
        if key is None:
            return operator.itemgetter(len(fields) - 1)
    if key is None and not fields and not isinstance(sample, Mapping):
        return _itself(type(sample))

    problem = "No one field is obviously the label" if key is None else f"There is no field {key!r}"
    listed = ", ".join(f"{name!r} ({type(value).__name__})" for name, value in fields.items())
    has = f"has {listed}" if fields else f"is a {type(sample).__name__} with no fields"
    raise NoLabel(f"{problem}: a sample {has}. Pass the label's name or position as key=, or a function.")
