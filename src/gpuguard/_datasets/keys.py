"""Finds the label in a sample, by the `key` that the user gave or else by convention."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

from torch import Tensor

from .._text import printable
from .fields import fields_of

_LABEL_NAMES = ("label", "labels", "target", "mask")
# Beside one of these, a field called "mask" may well be an attention mask.
_OTHER_LABEL_NAMES = ("targets", "y", "label_ids")

_NAME = re.compile(r"[\w./-]{1,40}")

Key = str | int | Callable[[Any], object] | None


class MissingLabelError(ValueError):
    """The sample lacks the field that `key` names, or has no field that is obviously the label."""


def validate_key(key: object) -> Key:
    """Return the key, with a NumPy integer made an int. Raise TypeError for anything that is no key."""
    if isinstance(key, SupportsIndex) and not isinstance(key, bool):
        return operator.index(key)
    if key is None or isinstance(key, str) or callable(key):
        return key
    raise TypeError(f"key must be a name, a position or a function, not {type(key).__name__}.")


def show_key(key: object) -> str:
    """Return a field's name or position. Any other key may be a sample's text, which is private."""
    return repr(key) if type(key) is int or (type(key) is str and _NAME.fullmatch(key)) else "..."


def find_label(sample: Any, key: Key) -> Any:
    """Return the sample's label, or raise MissingLabelError."""
    if callable(key):
        return key(sample)
    if key is None and type(sample) is tuple and len(sample) == 2 and type(sample[1]) in (int, Tensor):
        return sample[1]  # This is by far the most common case.
    is_sequence = isinstance(sample, (tuple, list))
    if isinstance(key, int) and not isinstance(sample, Mapping):
        length = len(sample) if is_sequence or getattr(sample, "ndim", 0) > 0 else 0
        if -length <= key < length:
            return sample[key]

    fields = fields_of(sample)
    names = [name for name in (_LABEL_NAMES if key is None else [key]) if name in fields]
    if key is None and names == ["mask"]:
        names += [name for name in _OTHER_LABEL_NAMES if name in fields]
    if len(names) == 1:
        return fields[names[0]]
    if is_sequence and len(fields) in (1, 2) and not names:
        if isinstance(sample[-1], Mapping):  # A detection sample is (image, {"boxes": ..., "labels": ...}).
            return find_label(sample[-1], key)
        if key is None:
            return sample[-1]
    if key is None and not fields and not isinstance(sample, Mapping):
        return sample

    problem = "No one field is obviously the label" if key is None else f"There is no field {key!r}"
    listed = ", ".join(f"{show_key(name)} ({type(value).__name__})" for name, value in fields.items())
    contents = f"has {listed}" if fields else f"is a {type(sample).__name__} with no fields"
    raise MissingLabelError(
        f"{problem}: a sample {printable(contents, 600)}. Pass the label's name or position as key=, or a function."
    )
