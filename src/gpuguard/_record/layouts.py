"""Tells what kind of thing a part of a batch is, and opens containers, without running any of the user's code.

`isinstance` can run a proxy's `__class__`, and iterating over a Mapping can decode a lazy field. So a value is judged
by its type alone, and a container is read through the storage of its built-in base class.
"""

import contextlib
import enum
import functools
import pathlib
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch

Referent = TypeVar("Referent")

_MAX_ATTRIBUTES = 256
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# These have a `__dict__`, but a batch that refers to one does not hold its contents.
_NOT_DATA = (type, types.ModuleType, types.FunctionType, enum.Enum, torch.nn.Module, torch.utils.data.Dataset)


class ValueKind(enum.Enum):
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    NUMPY_NUMBER = enum.auto()
    NUMBER = enum.auto()
    TEXT = enum.auto()
    PATH = enum.auto()
    DICT = enum.auto()
    LIST = enum.auto()
    TUPLE = enum.auto()
    #: A dataclass, a tokenizer's BatchEncoding, a PyTorch Geometric graph, or any other holder of attributes.
    OBJECT = enum.auto()
    OPAQUE = enum.auto()


# Looking a member up on its Enum takes longer than the rest of a small field's visit.
TENSOR, ARRAY, NUMPY_NUMBER, NUMBER, TEXT, PATH, DICT, LIST, TUPLE, OBJECT, OPAQUE = ValueKind


_BY_BASE: dict[type, ValueKind] = {str: TEXT, dict: DICT, list: LIST, tuple: TUPLE}
_BY_EXACT_TYPE: dict[type, ValueKind] = {
    int: NUMBER,
    float: NUMBER,
    bool: NUMBER,
    pathlib.PosixPath: PATH,
    pathlib.WindowsPath: PATH,
}


class _Layout(NamedTuple):
    kind: ValueKind
    #: Whether an instance has a `__dict__` that no property hides, and whether it has slots.
    has_dict: bool
    has_slots: bool
    #: It removes this entry when the class is freed, before another class can get the same id.
    reference: weakref.ref[type]


# The key is the type's id, since hashing a class runs its metaclass's code.
_layouts: dict[int, _Layout] = {}


def kind_of(value: object) -> ValueKind:
    return (_layouts.get(id(type(value))) or _add_layout(type(value)))[0]


def _add_layout(cls: type) -> _Layout:
    has_dict = type(_class_attribute(cls, "__dict__")) in _DESCRIPTORS
    reference = reference_that_removes(cls, _layouts)
    layout = _layouts[id(cls)] = _Layout(_classify(cls), has_dict, bool(_slots_of(cls)), reference)
    return layout


def reference_that_removes(key: Referent, by_id: dict[int, Any]) -> weakref.ref[Referent]:
    """Return a weak reference that, for as long as it is held, removes an object's entry when the object is freed.

    The callback runs no Python code, because Python drops a KeyboardInterrupt that is raised inside a callback.
    """
    return weakref.ref(key, functools.partial(by_id.pop, id(key)))


def _slots_of(cls: type) -> list[tuple[str, Any]]:
    members = [member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items()]
    return [(name, slot) for name, slot in members if type(slot) is types.MemberDescriptorType]


def _class_attribute(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def _classify(cls: type) -> ValueKind:
    if issubclass(cls, torch.Tensor):
        # A subclass with its own __torch_dispatch__, such as DTensor, may have no memory, and can override its sizes.
        has_memory = _class_attribute(cls, "__torch_dispatch__") is _class_attribute(torch.Tensor, "__torch_dispatch__")
        return TENSOR if has_memory else OPAQUE
    for exact, kind in _BY_EXACT_TYPE.items():
        if cls is exact:
            return kind
    for base, kind in _BY_BASE.items():
        if issubclass(cls, base):
            return kind
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(cls, numpy.ndarray):
        return ARRAY
    if numpy and cls.__module__ == "numpy" and issubclass(cls, (numpy.integer, numpy.floating, numpy.bool_)):
        # The `item()` of these two is no Python number.
        return OPAQUE if issubclass(cls, (numpy.timedelta64, numpy.longdouble)) else NUMPY_NUMBER
    if cls.__module__ == "builtins" or issubclass(cls, _NOT_DATA):
        return OPAQUE
    return OBJECT


def items_of(sequence: Any, most: int) -> list[object]:
    """Return the items of a list or a tuple, past any `__iter__` of a subclass, or none if there are too many."""
    base: Any = list if kind_of(sequence) is LIST else tuple
    return list(base.__iter__(sequence)) if base.__len__(sequence) <= most else []


def names_of(sequence: object, length: int) -> Iterable[str | int]:
    """Return a named tuple's field names, or else the positions."""
    names = _class_attribute(type(sequence), "_fields")
    if type(names) is tuple and len(names) == length and all(type(name) is str for name in names):
        return names
    return range(length)


def instance_attributes(holder: object) -> dict[Any, object]:
    """Return an object's instance attributes and slots, not to be changed. No property or `__getattr__` is run."""
    _, has_dict, has_slots, _ = _layouts.get(id(type(holder))) or _add_layout(type(holder))
    attributes = object.__getattribute__(holder, "__dict__") if has_dict else {}
    if type(attributes) is not dict or len(attributes) > _MAX_ATTRIBUTES:
        return {}
    if has_slots:
        attributes = attributes.copy()
        for name, slot in _slots_of(type(holder)):
            with contextlib.suppress(AttributeError):  # The slot is empty.
                attributes[name] = slot.__get__(holder)
    return attributes
