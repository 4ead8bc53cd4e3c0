"""Tells what kind of thing a part of a batch is, and opens containers, without running any of the user's code.

`isinstance` can run a proxy's `__class__`, and iterating over a Mapping can decode a lazy field. So a value is judged
by its type alone, and a container is read through the storage of its built-in base class.
"""

import enum
import pathlib
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

_MAX_CACHED_TYPES = 512
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# These have a `__dict__`, but a batch that refers to one does not hold its contents.
_NOT_DATA = (type, types.ModuleType, types.FunctionType, enum.Enum, torch.nn.Module, torch.utils.data.Dataset)


class Kind(enum.Enum):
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
TENSOR, ARRAY, NUMPY_NUMBER, NUMBER, TEXT, PATH, DICT, LIST, TUPLE, OBJECT, OPAQUE = Kind


_BY_BASE: dict[type, Kind] = {str: TEXT, dict: DICT, list: LIST, tuple: TUPLE}
_BY_EXACT_TYPE: dict[type, Kind] = {
    int: NUMBER,
    float: NUMBER,
    bool: NUMBER,
    pathlib.PosixPath: PATH,
    pathlib.WindowsPath: PATH,
}


class _Layout(NamedTuple):
    kind: Kind
    #: For an OBJECT, the built-in descriptors of its `__dict__` and its slots, with their names.
    storage: list[tuple[str, Any]]
    #: Holding the class keeps its id from being reused.
    cls: type


# The key is the type's id, since hashing a class runs its metaclass's code.
_layouts: dict[int, _Layout] = {}


def kind_of(value: object) -> Kind:
    return (_layouts.get(id(type(value))) or _layout_of(value))[0]


def _layout_of(value: object) -> _Layout:
    cls = type(value)
    layout = _layouts.get(id(cls))
    if layout is None:
        if len(_layouts) >= _MAX_CACHED_TYPES:
            _layouts.clear()
        kind = _classify(cls)
        layout = _Layout(kind, _find_storage(cls) if kind is OBJECT else [], cls)
        _layouts[id(cls)] = layout
    return layout


def _find_storage(cls: type) -> list[tuple[str, Any]]:
    members = [member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items()]
    storage = [(name, slot) for name, slot in members if type(slot) is types.MemberDescriptorType]
    descriptor = _class_attribute(cls, "__dict__")
    return [*storage, ("__dict__", descriptor)] if type(descriptor) in _DESCRIPTORS else storage


def _class_attribute(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def _classify(cls: type) -> Kind:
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
        return NUMPY_NUMBER
    if cls.__module__ == "builtins" or issubclass(cls, _NOT_DATA):
        return OPAQUE
    return OBJECT


def items_of(sequence: Any) -> list[object]:
    """Return the items of a list or a tuple, past any `__iter__` of a subclass."""
    base: Any = list if kind_of(sequence) is LIST else tuple
    return list(base.__iter__(sequence))


def names_of(sequence: object, length: int) -> Iterable[str | int]:
    """Return a named tuple's field names, or else the positions."""
    names = _class_attribute(type(sequence), "_fields")
    if type(names) is tuple and len(names) == length and all(type(name) is str for name in names):
        return names
    return range(length)


def instance_attributes(holder: object) -> dict[Any, object]:
    """Return an object's instance attributes and slots. No property and no `__getattr__` is consulted."""
    attributes: dict[Any, object] = {}
    for name, descriptor in _layout_of(holder).storage:
        try:
            value = descriptor.__get__(holder)
        except AttributeError:  # The slot is empty.
            continue
        if name != "__dict__":
            attributes[name] = value
        elif type(value) is dict:
            attributes.update(value)
    return attributes
