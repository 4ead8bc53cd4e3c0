"""Tells what kind of thing a part of a batch is, and opens containers, without running any of the user's code.

`isinstance` can run a proxy's `__class__`, and iterating over a Mapping can decode a lazy field. So a value is judged
by its type alone, and a container is read through the storage of its built-in base class.
"""

import enum
import functools
import pathlib
import sys
import types
import weakref
from typing import Any, Literal, TypeVar

import torch

Referent = TypeVar("Referent")

_MAX_ATTRIBUTES = 256
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# These have a `__dict__`, but a batch that refers to one does not hold its contents.
_NOT_DATA = (type, types.ModuleType, types.FunctionType, enum.Enum, torch.nn.Module, torch.utils.data.Dataset)

#: An "object" is a dataclass, a tokenizer's BatchEncoding, a PyTorch Geometric graph or any other holder of attributes.
ValueKind = Literal["tensor", "array", "numpy number", "number", "text", "path", "dict", "list", "tuple", "object"]

_BY_BASE: dict[type, ValueKind] = {str: "text", dict: "dict", list: "list", tuple: "tuple"}
#: By a type's id, since hashing a class runs its metaclass's code, its kind and the reference that removes the entry
#: before another class can get that id.
_kinds: dict[int, tuple[ValueKind | None, weakref.ref[type]]] = {}


def kind_of(value: object) -> ValueKind | None:
    """Return None for a value that cannot be looked into safely."""
    cls = type(value)
    known = _kinds.get(id(cls)) or _kinds.setdefault(id(cls), (_classify(cls), reference_that_removes(cls, _kinds)))
    return known[0]


def reference_that_removes(key: Referent, by_id: dict[int, Any]) -> weakref.ref[Referent]:
    """Return a weak reference that, for as long as it is held, removes an object's entry when the object is freed.

    The callback runs no Python code, because Python drops a KeyboardInterrupt that is raised inside a callback.
    """
    return weakref.ref(key, functools.partial(by_id.pop, id(key)))


def _class_attribute(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def _classify(cls: type) -> ValueKind | None:
    if issubclass(cls, torch.Tensor):
        # A subclass with its own __torch_dispatch__, such as DTensor, may have no memory, and can override its sizes.
        has_memory = _class_attribute(cls, "__torch_dispatch__") is _class_attribute(torch.Tensor, "__torch_dispatch__")
        return "tensor" if has_memory else None
    if cls is int or cls is float or cls is bool:
        return "number"
    if cls is pathlib.PosixPath or cls is pathlib.WindowsPath:
        return "path"
    for base, kind in _BY_BASE.items():
        if issubclass(cls, base):
            return kind
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(cls, numpy.ndarray):
        return "array"
    if numpy and cls.__module__ == "numpy" and issubclass(cls, (numpy.integer, numpy.floating, numpy.bool_)):
        # The `item()` of these two is no Python number.
        return None if issubclass(cls, (numpy.timedelta64, numpy.longdouble)) else "numpy number"
    if cls.__module__ == "builtins" or issubclass(cls, _NOT_DATA):
        return None
    # A property may hide the `__dict__`, and a class with slots has none.
    return "object" if type(_class_attribute(cls, "__dict__")) in _DESCRIPTORS else None


def items_of(sequence: Any, most: int) -> list[object]:
    """Return the items of a list or a tuple, past any `__iter__` of a subclass, or none if there are too many."""
    base: Any = list if kind_of(sequence) == "list" else tuple
    return list(base.__iter__(sequence)) if base.__len__(sequence) <= most else []


def instance_attributes(holder: object) -> dict[Any, object]:
    """Return the attributes of an object, not to be changed, or none if there are too many. None of its code is run."""
    attributes = object.__getattribute__(holder, "__dict__")
    return attributes if type(attributes) is dict and len(attributes) <= _MAX_ATTRIBUTES else {}
