"""Takes a sample apart or copies it, whatever holds its fields. This may run the sample's own code."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from .._diagnose.files.introspect import is_a


def is_numpy_like(value: object) -> bool:
    """Return True for a NumPy array or number, or a PIL image."""
    # The class is asked, since an image copies its pixels to answer.
    return hasattr(type(value), "__array_interface__") and not isinstance(value, str | bytes)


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


def copy_sample(value: Any) -> Any:
    """Return a copy that a collate function may change in place.

    `copy.deepcopy` would copy the whole storage behind a tensor that is a view, such as one row of a large table.
    """
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) in (tuple, list):
        return type(value)(map(copy_sample, value))
    if type(value) in (dict, OrderedDict) or is_a(value, "transformers.tokenization_utils_base", "BatchEncoding"):
        duplicate = copy.copy(value)
        for key, part in value.items():
            duplicate[key] = copy_sample(part)
        return duplicate
    # An object of an unknown kind is shared, since it may own a file or a connection.
    is_plain_data = is_a(value, "numpy", "ndarray") or dataclasses.is_dataclass(value)
    return copy.copy(value) if is_plain_data else value
