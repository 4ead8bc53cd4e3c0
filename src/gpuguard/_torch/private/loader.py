"""torch's private names for the DataLoader, and for torchdata's copy of it."""

from collections.abc import Collection
from types import FrameType
from typing import Any, NamedTuple

import torch

#: The iterator classes whose NEXT_DATA delivers exactly the batch that one NEXT_INDEX asked for, by module.
LOADER_ITERATORS = {
    "torch.utils.data.dataloader": ("_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter"),
    "torchdata.stateful_dataloader.stateful_dataloader": (
        "_StatefulSingleProcessDataLoaderIter",
        "_StatefulMultiProcessingDataLoaderIter",
    ),
}
_LOADER_WORKERS = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")
#: A loader's method, two methods of its iterator, and two of the iterator's attributes.
GET_ITERATOR = "_get_iterator"
NEXT_INDEX = "_next_index"
NEXT_DATA = "_next_data"
COLLATE_FN = "_collate_fn"
DATASET = "_dataset"


class UnknownLoader(Exception):
    """This version of torch has a DataLoader that the recorder does not understand."""


class IteratorFacts(NamedTuple):
    dataset: object
    collate_fn: object
    #: False for `batch_size=None`, where the loader hands over what the dataset returns.
    collates: bool
    is_stream: bool
    has_workers: bool
    pins_memory: bool


def loader_classes() -> tuple[type, type]:
    """Return the iterators' base class and the class that reads a map-style dataset, or raise UnknownLoader."""
    data = torch.utils.data
    try:
        base = data.dataloader._BaseDataLoaderIter
        fetcher = data._utils.fetch._MapDatasetFetcher
        methods = [(data.DataLoader, GET_ITERATOR), (base, NEXT_INDEX), (fetcher, "fetch")]
        methods += [(getattr(data.dataloader, name), NEXT_DATA) for name in LOADER_ITERATORS[base.__module__]]
        for owner, name in methods:
            getattr(owner, name)
    except (AttributeError, KeyError) as error:
        raise UnknownLoader(error) from None
    return base, fetcher


def iterator_facts(iterator: Any) -> IteratorFacts:
    try:
        return IteratorFacts(
            dataset=iterator._dataset,
            collate_fn=vars(iterator)[COLLATE_FN],
            collates=iterator._auto_collation,
            is_stream=iterator._dataset_kind == torch.utils.data._DatasetKind.Iterable,
            has_workers=iterator._num_workers > 0,
            pins_memory=iterator._pin_memory,
        )
    except (AttributeError, KeyError) as error:
        raise UnknownLoader(error) from None


def overrides_next_index(iterator: object) -> bool:
    """Return True if another library's subclass can change the indices after the sampler has yielded them."""
    return any(NEXT_INDEX in vars(cls) and cls.__module__ not in LOADER_ITERATORS for cls in type(iterator).__mro__)


def worker_tasks(iterator: Any) -> tuple[int, Collection[int]]:
    """Return the number of the next task for the workers, and the tasks whose batches are not yet delivered."""
    try:
        return iterator._send_idx, iterator._task_info
    except AttributeError as error:
        raise UnknownLoader(error) from None


def batches_delivered(iterator: Any) -> int:
    """Return how many batches the iterator has delivered in this epoch."""
    try:
        return iterator._num_yielded  # type: ignore[no-any-return]
    except AttributeError as error:
        raise UnknownLoader(error) from None


def running_worker_task(frame: FrameType | None) -> int | None:
    """Return the number of the task that a worker's main loop is running, or None if this is another frame."""
    if frame is None or frame.f_code.co_name != "_worker_loop":
        return None
    task = frame.f_locals.get("idx") if frame.f_globals.get("__name__") in _LOADER_WORKERS else None
    return task if type(task) is int else None


def is_fetch(frame: FrameType | None) -> bool:
    """Return True if this frame runs a fetcher's `fetch` as torch has written it."""
    return frame is not None and frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch"


def fetch_has_read_samples(frame: FrameType) -> bool:
    """Return True if this frame of a fetcher's `fetch` has got past the dataset, to the collate function."""
    return "data" in frame.f_locals
