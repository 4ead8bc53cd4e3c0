"""Tells how a dataset is to be read: by index, in batches, or as a stream."""

import os
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._diagnose.files.wrappers import inner_datasets


def is_map_style(dataset: object, function: str) -> bool:
    """Return True for a map-style dataset and False for an iterable one. Raise TypeError for anything else.

    `function` is the name of the public function that was given the dataset.
    """
    name = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise TypeError(f"{function} takes a dataset, not a DataLoader. Pass loader.dataset.")
    if hasattr(type(dataset), "iloc") and getattr(dataset, "ndim", 1) == 2:
        raise TypeError(
            f"{function} cannot read a {name} by rows. Pass its column of labels, or its .to_dict('records')."
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise TypeError(f"{function} takes one dataset, not a {name}. Pass one of its values: {list(dataset)[:8]}.")
    if not isinstance(dataset, str | bytes | os.PathLike):
        if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
            return True
        if isinstance(dataset, Iterable):
            return False
    raise TypeError(f"{function} cannot read a {name}. Pass a dataset that has __getitem__ and __len__, or __iter__.")


def reads_batches(dataset: object) -> bool:
    """Return True if the dataset has a `__getitems__` that does more than loop over `__getitem__`, as Subset's may."""
    return callable(getattr(dataset, "__getitems__", None)) and all(map(reads_batches, inner_datasets(dataset)))


def read_sample(dataset: Any, index: int) -> Any:
    """Return one sample. A DataLoader needs only `__getitems__`, so a dataset may have left `__getitem__` out."""
    try:
        return dataset[index]
    except NotImplementedError:
        if not reads_batches(dataset):
            raise
    return dataset.__getitems__([index])[0]


def read_batch(dataset: Any, indices: list[int]) -> list[Any] | None:
    """Return the samples from the dataset's `__getitems__`, or None if they must be read one by one."""
    try:
        samples = dataset.__getitems__(indices)
    except Exception:
        return None  # Reading them one by one shows which is at fault.
    return samples if isinstance(samples, list) and len(samples) == len(indices) else None
