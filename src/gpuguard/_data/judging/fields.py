"""The parts of a sample, whatever holds them, and their numbers as tensors."""

import dataclasses
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor


def is_array(value: object) -> bool:
    """A number, a tensor, a NumPy array or a PIL image. Asking the class spares an image a copy."""
    return isinstance(value, Real | Tensor) or hasattr(type(value), "__array_interface__")


def parts(sample: Any) -> Mapping[Any, Any]:
    """By name, or else by position. Empty for an array, a text and a list of numbers."""
    if isinstance(sample, Mapping):
        return sample
    if isinstance(sample, list) and all(isinstance(each, Real) for each in sample[:3]):
        return {}
    if isinstance(sample, tuple | list):
        return dict(zip(getattr(sample, "_fields", range(len(sample))), sample, strict=True))
    if is_array(sample):
        return {}
    if dataclasses.is_dataclass(sample):
        return {each.name: getattr(sample, each.name) for each in dataclasses.fields(sample)}
    if hasattr(sample, "to_dict"):  # a graph of PyG's, or a row of pandas'
        return dict(sample.to_dict())
    return getattr(sample, "__dict__", {})


def to_tensor(value: Any) -> Tensor:
    """A plain CPU tensor of a type that every operator takes. Lists of unequal length are joined."""
    if isinstance(value, Tensor):
        tensor = value.as_subclass(Tensor).detach().cpu()
    elif isinstance(value, list | tuple | range):
        if set(map(type, value)) <= {int, bool}:
            return torch.tensor(value, dtype=torch.int64, device="cpu")
        rows = [to_tensor(each) for each in value]
        even = len({row.shape for row in rows}) == 1
        return torch.stack(rows) if even else torch.cat([row.reshape(-1) for row in rows])
    elif hasattr(type(value), "__array_interface__") and not isinstance(value, str | bytes):
        import numpy as np

        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            return to_tensor(array.tolist())
        # A copy, since torch takes no read-only memory, negative strides or foreign byte order.
        kind = np.float64 if array.dtype.kind == "f" else np.uint8 if array.dtype == np.uint8 else np.int64
        return torch.from_numpy(array.astype(kind, order="C"))
    elif isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64, device="cpu")
    else:
        raise TypeError(f"the label is {'None' if value is None else f'a {type(value).__name__}'}, not a whole number")
    if tensor.is_complex() or tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError("the label is not a dense tensor of whole numbers")
    if tensor.dtype in (torch.uint8, torch.float64):
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def read_many(dataset: Any, indices: list[Any]) -> list[Any] | None:
    """By the dataset's method for a whole batch, as a DataLoader would. None if it has none, or that fails."""
    try:
        samples = dataset.__getitems__(indices)
    except Exception:  # reading them one by one shows which is at fault
        return None
    return samples if isinstance(samples, list) and len(samples) == len(indices) else None
