"""Takes a sample apart or copies it, whatever holds its fields. This may run the sample's own code."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from .._signals import pass_on_signal

_MAX_DEPTH = 6
_SHORT_LIST = 8
_PLAIN_TYPES = frozenset({int, bool, str, bytes, type(None)})


def is_numpy_like(value: object) -> bool:
    """Return True for a NumPy array or number, or a PIL image."""
    # The class is asked, since an image copies its pixels to answer.
    return hasattr(type(value), "__array_interface__") and not isinstance(value, (str, bytes))


def fields_of(sample: Any) -> Mapping[Any, Any]:
    """Return a sample's fields by name, or else by position. An array, a text and a list of numbers have none."""
    if isinstance(sample, Mapping):
        return sample
    if isinstance(sample, list) and all(isinstance(item, Real) for item in sample[:3]):
        return {}
    if isinstance(sample, tuple | list):
        return dict(zip(getattr(sample, "_fields", range(len(sample))), sample, strict=True))
    if isinstance(sample, Real | Tensor) or is_numpy_like(sample):
        return {}
    if dataclasses.is_dataclass(sample):
        return {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    if hasattr(sample, "to_dict"):  # A PyG graph has it, and so does a pandas row.
        return dict(sample.to_dict())
    return getattr(sample, "__dict__", {})


def leaves(sample: Any) -> Iterator[tuple[tuple[object, ...], Any]]:
    """Yield the floats, arrays and other objects in a sample's containers, each with the keys that lead to it.

    Each container is entered once, so fields that refer to each other cost no more than any others.
    """
    parts = _parts(sample, is_sample=True)
    if parts is None:
        yield (), sample
        return
    waiting: list[tuple[tuple[object, ...], Iterable[tuple[object, Any]]]] = [((), parts)]
    entered = {id(sample): sample}
    for keys, items in waiting:
        for key, part in items:
            if type(part) in _PLAIN_TYPES or id(part) in entered:
                continue
            if type(part) in (Tensor, float) or (parts := _parts(part, is_sample=False)) is None:
                yield (*keys, key), part
            elif len(keys) < _MAX_DEPTH:
                entered[id(part)] = part
                waiting.append(((*keys, key), parts))


def _parts(value: Any, *, is_sample: bool) -> Iterable[tuple[object, Any]] | None:
    if isinstance(value, (tuple, list)):
        if len(value) > _SHORT_LIST and type(value[0]) in (int, float):
            with contextlib.suppress(TypeError, OverflowError):
                if math.isfinite(sum(value)):  # This spares a list of token ids the loop.
                    return ()
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (float, Tensor)) or is_numpy_like(value):
        return None
    # Any other object inside a sample may be a reference to something vast, such as a tokenizer or the dataset.
    is_graph = hasattr(type(value), "num_nodes")
    if is_sample or isinstance(value, Mapping) or dataclasses.is_dataclass(type(value)) or is_graph:
        return fields_of(value).items()
    return None


def copy_sample(sample: Any) -> Any:
    """Return a copy that a collate function may change in place.

    Left to itself, `copy.deepcopy` would copy the whole storage behind a tensor that is one row of a large table, and
    all that an unknown object refers to. So it is given the copies of the leaves, and only rebuilds the containers.
    """
    try:
        originals = [leaf for _, leaf in leaves(sample)]
        return copy.deepcopy(sample, {id(leaf): _copy_leaf(leaf) for leaf in originals})
    except Exception as error:
        pass_on_signal(error)
        return sample  # It cannot be copied, as an open file cannot.


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    if is_numpy_like(leaf):
        return copy.deepcopy(leaf)
    attributes = getattr(leaf, "__dict__", {})
    arrays = {name: part for name, part in attributes.items() if isinstance(part, Tensor) or is_numpy_like(part)}
    if not arrays or hasattr(leaf, "__del__"):
        return leaf  # It holds no data, or it owns something that must be closed only once.
    duplicate = copy.copy(leaf)
    vars(duplicate).update({name: _copy_leaf(part) for name, part in arrays.items()})
    return duplicate
