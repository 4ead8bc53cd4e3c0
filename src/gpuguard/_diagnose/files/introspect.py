"""Reads a dataset's attributes, lists and tables without running any of the user's code.

Even `isinstance`, `getattr` and `len` can call a method of the user's. So this module reads instance and class
dictionaries, and calls only the methods of built-in types, NumPy, pandas, torch and Arrow.
"""

import contextlib
import sys
from typing import Any


def is_a(value: object, module: str, name: str) -> bool:
    """Return True if the value is an instance of the named class. The module is not imported."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def is_exactly(value: object, module: str, *names: str) -> bool:
    """Return True if the value's type is one of the named classes, and not a subclass, which may override anything."""
    return any(type(value) is getattr(sys.modules.get(module), name, None) for name in names)


def attributes_of(owner: object) -> dict[str, Any]:
    """Return the attributes of an object and of its classes. A property stays a `property`."""
    attributes: dict[str, Any] = {}
    for base in reversed(type(owner).__mro__[:-1]):
        attributes.update(vars(base))
    with contextlib.suppress(AttributeError):
        attributes.update(object.__getattribute__(owner, "__dict__"))
    return attributes


def getitem_name(dataset: object) -> str:
    """Return the full name of the class whose code reads the dataset's samples, such as "builtins.list".

    A subclass that overrides `__getitem__` or `__getitems__` has its own name, since it may read any sample.
    """
    return _owner_name(dataset, "__getitem__", "__getitems__")


def _owner_name(value: object, *methods: str) -> str:
    for base in type(value).__mro__:
        if not vars(base).keys().isdisjoint(methods):
            return f"{base.__module__}.{base.__qualname__}"
    return ""


def as_integer(value: Any) -> int | None:
    """Return the value of an int, a NumPy integer or an integer CPU tensor of one element, or else None."""
    if type(value) is int:
        return value
    if is_a(value, "numpy", "integer"):
        return int(value)
    if is_exactly(value, "torch", "Tensor") and value.is_cpu and value.numel() == 1 and not value.is_floating_point():
        return int(value)
    return None


def is_pandas(value: object) -> bool:
    return is_exactly(value, "pandas", "DataFrame", "Series")


def is_hugging_face(value: object) -> bool:
    return getitem_name(value) == "datasets.arrow_dataset.Dataset"


def _builtin_sequence(value: object) -> Any:
    """Return `list`, `tuple` or `range` if that type's own code indexes the value."""
    return {"builtins.list": list, "builtins.tuple": tuple, "builtins.range": range}.get(getitem_name(value))


def count_rows(table: Any) -> int | None:
    """Return the length of a list, an array, a tensor, or a pandas or Hugging Face table. Anything else has None."""
    if sequence_type := _builtin_sequence(table):
        return int(sequence_type.__len__(table))
    if is_pandas(table) or is_exactly(table, "numpy", "ndarray", "memmap") or is_exactly(table, "torch", "Tensor"):
        return len(table) if table.ndim > 0 else None
    if is_hugging_face(table):
        attributes = attributes_of(table)
        return len(attributes["_data"] if attributes["_indices"] is None else attributes["_indices"])
    return None


def read_row(table: Any, position: int) -> Any:
    """Return a row of anything that `count_rows` can count, or else None. A table's row is a dict."""
    if sequence_type := _builtin_sequence(table):
        return sequence_type.__getitem__(table, position)
    if is_pandas(table):
        return table.iloc[position].to_dict() if table.ndim == 2 else table.iloc[position]
    if is_hugging_face(table):
        # Indexing the dataset itself would decode its images and run its transform.
        attributes = attributes_of(table)
        if attributes["_indices"] is not None:
            position = attributes["_indices"].column(0)[position].as_py()
        return attributes["_data"].table.slice(position, 1).to_pylist()[0]
    if is_exactly(table, "numpy", "ndarray", "memmap") or (is_exactly(table, "torch", "Tensor") and table.is_cpu):
        return table[position]
    return None


#: For each class whose `__len__` only counts one of its attributes, that attribute.
_COUNTED_ATTRIBUTE = {
    "torch.utils.data.dataset.Subset": "indices",
    "torchvision.datasets.folder.DatasetFolder": "samples",
    "torchvision.datasets.coco.CocoDetection": "ids",
    "torchvision.datasets.voc._VOCBase": "images",
    "torchvision.datasets.cityscapes.Cityscapes": "images",
    "torchvision.datasets.mnist.MNIST": "data",
    "torchvision.datasets.cifar.CIFAR10": "data",
}


def known_length(dataset: object) -> int | None:
    """Return the length of a dataset of a known type. The `__len__` of any other may do anything, so it is not run."""
    owner = _owner_name(dataset, "__len__")
    attributes = attributes_of(dataset)
    if owner in _COUNTED_ATTRIBUTE:
        return count_rows(attributes.get(_COUNTED_ATTRIBUTE[owner]))
    with contextlib.suppress(LookupError):
        if owner == "torch.utils.data.dataset.TensorDataset":
            return count_rows(read_row(attributes["tensors"], 0))
        if owner == "torch.utils.data.dataset.ConcatDataset":
            return as_integer(read_row(attributes["cumulative_sizes"], -1))
    # A subclass of a list or of a table may have a length of its own.
    return count_rows(dataset) if owner.partition(".")[0] == getitem_name(dataset).partition(".")[0] else None
