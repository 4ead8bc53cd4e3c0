"""Follows an index through the known datasets that wrap another, such as `Subset`, without running their code."""

import bisect
from typing import Any, NamedTuple

from .introspect import as_integer, attributes_of, getitem_name, is_a, read_row

_SUBSET = "torch.utils.data.dataset.Subset"
_CONCAT = "torch.utils.data.dataset.ConcatDataset"

#: For each wrapper that passes the index on as it is, the attribute that holds the inner dataset.
_INNER_ATTRIBUTE = {
    "timm.data.dataset.AugMixDataset": "dataset",
    "timm.data.dataset.ImageDataset": "reader",
    "timm.data.readers.reader_hfds.ReaderHfds": "dataset",
    "torchvision.tv_tensors._dataset_wrapper.VisionDatasetTVTensorWrapper": "_dataset",
}


class Row(NamedTuple):
    """A sample's place in the dataset that really reads it."""

    dataset: Any
    position: int
    #: The attributes that lead to that dataset from the outer one, such as ".dataset.datasets[1]".
    route: str


def find_row(dataset: object, index: object) -> Row | None:
    """Return the innermost dataset and the sample's index in it, or None if an index is not an integer."""
    route = ""
    position = as_integer(index)
    while position is not None:
        name = getitem_name(dataset)
        attributes = attributes_of(dataset)
        if name == _SUBSET:
            dataset = attributes["dataset"]
            position = as_integer(read_row(attributes["indices"], position))
            route += ".dataset"
        elif name == _CONCAT:
            ends = attributes["cumulative_sizes"]
            position += ends[-1] if position < 0 else 0
            member = bisect.bisect_right(ends, position)
            dataset = attributes["datasets"][member]
            position -= ends[member - 1] if member else 0
            route += f".datasets[{member}]"
        elif name in _INNER_ATTRIBUTE:
            dataset = attributes[_INNER_ATTRIBUTE[name]]
            route += f".{_INNER_ATTRIBUTE[name]}"
        elif is_skip_bad(dataset):
            if position in attributes["_replaced"]:
                return None  # A worker gave another sample in its place.
            dataset = attributes["_dataset"]  # The route is the same, since attributes are passed through.
        else:
            return Row(dataset, position, route)
    return None


def inner_datasets(dataset: object) -> list[object]:
    """Return the datasets that a known wrapper reads from. Any other dataset has none."""
    name = getitem_name(dataset)
    attributes = attributes_of(dataset)
    if name == _CONCAT:
        return list(attributes["datasets"])
    if is_skip_bad(dataset):
        return [attributes["_dataset"]]
    attribute = "dataset" if name == _SUBSET else _INNER_ATTRIBUTE.get(name)
    return [attributes[attribute]] if attribute in attributes else []


def is_skip_bad(dataset: object) -> bool:
    """Return True for the wrapper that `skip_bad` makes. It is known by name, since its module imports this one."""
    return is_a(dataset, "gpuguard._datasets.skipping", "SkipBad")
