"""Follows an index through the known datasets that wrap another, such as `Subset`, without running their code."""

import bisect
from collections.abc import Sequence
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
        if not inner_datasets(dataset):
            return Row(dataset, position, route)
        if is_skip_bad(dataset) and attributes_of(dataset)["_tally"].delivered([position]) != [position]:
            return None  # A worker gave another sample in its place.
        dataset, position, step = step_inside(dataset, position)
        route += step
    return None


def step_inside(wrapper: object, position: int) -> tuple[object, int | None, str]:
    """Return the dataset that a known wrapper reads at a position, the index there, and the attribute that holds it."""
    name = getitem_name(wrapper)
    attributes = attributes_of(wrapper)
    if name == _SUBSET:
        return attributes["dataset"], as_integer(read_row(attributes["indices"], position)), ".dataset"
    if name == _CONCAT:
        ends = attributes["cumulative_sizes"]
        position += ends[-1] if position < 0 else 0
        member = bisect.bisect_right(ends, position)
        return attributes["datasets"][member], position - (ends[member - 1] if member else 0), f".datasets[{member}]"
    if is_skip_bad(wrapper):
        return attributes["_dataset"], position, ""  # The route is the same, since attributes are passed through.
    return attributes[_INNER_ATTRIBUTE[name]], position, f".{_INNER_ATTRIBUTE[name]}"


def delivered_indices(dataset: object, indices: Sequence[Any]) -> list[Any]:
    """Return the index of the sample that each slot of a batch really held, which differs where `skip_bad` refilled it.

    It is None if that sample is not known, or if it lies outside a `Subset`.
    """
    positions: list[Any] = [as_integer(index) for index in indices]
    if None in positions or not _has_skip_bad(dataset):
        return list(indices)
    attributes = attributes_of(dataset)
    if is_skip_bad(dataset):
        # A second `skip_bad` inside this one has refilled the batch first.
        inner = dict(zip(positions, delivered_indices(attributes["_dataset"], positions), strict=True))
        may_differ = _has_skip_bad(attributes["_dataset"])
        return [inner.get(index, None if may_differ else index) for index in attributes["_tally"].delivered(positions)]
    if getitem_name(dataset) == _SUBSET:
        inner_positions = [as_integer(read_row(attributes["indices"], position)) for position in positions]
        outer = {**dict(zip(inner_positions, positions, strict=True)), None: None}
        delivered = delivered_indices(attributes["dataset"], inner_positions)
        return [
            position if asked is not None and index == asked else outer.get(index)
            for position, asked, index in zip(positions, inner_positions, delivered, strict=True)
        ]
    return [_delivered_alone(dataset, position) for position in positions]


def _delivered_alone(dataset: object, position: int) -> int | None:
    """Do the same for a wrapper that reads one sample at a time."""
    inner, asked, _ = step_inside(dataset, position)
    (index,) = delivered_indices(inner, [asked])
    return None if index is None else position + index - asked


def _has_skip_bad(dataset: object) -> bool:
    return is_skip_bad(dataset) or any(map(_has_skip_bad, inner_datasets(dataset)))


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
    """Return True for a wrapper that checks as it reads. It is known by name, since its module imports this one."""
    return is_a(dataset, "gpuguard._datasets.skipping", "SkipBad")
