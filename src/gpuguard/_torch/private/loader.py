"""torch's private names for the DataLoader, and for torchdata's copy of it."""

import gc
import multiprocessing.connection
import re
import traceback
from collections.abc import Collection
from types import FrameType, GeneratorType, ModuleType
from typing import Any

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
#: A loader's method, two methods of its iterator, and three of the iterator's attributes.
GET_ITERATOR = "_get_iterator"
NEXT_INDEX = "_next_index"
NEXT_DATA = "_next_data"
COLLATE_FN = "_collate_fn"
DATASET = "_dataset"
BATCHES_DELIVERED = "_num_yielded"  # in this epoch
#: The function that raises, on SIGCHLD, if a worker has died.
WORKER_CHECK = "_error_if_any_worker_fails"
_RANGE_ITERATOR = type(iter(range(0)))
_DEAD_WORKERS = re.compile(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\)")


class UnknownLoader(Exception):
    """This version of torch has a DataLoader that the recorder does not understand."""


class IteratorFacts:
    """How an iterator makes its batches."""

    def __init__(self, iterator: object) -> None:
        data = torch.utils.data
        collate = attribute(iterator, COLLATE_FN)
        #: False for `batch_size=None`, where the loader hands over what the dataset returns.
        self.collates: bool = attribute(iterator, "_auto_collation")
        self.has_custom_collate = collate is not data.default_collate and collate is not data.default_convert
        self.is_stacked = self.collates and collate is data.default_collate
        self.is_stream: bool = attribute(iterator, "_dataset_kind") == data._DatasetKind.Iterable
        self.has_workers: bool = attribute(iterator, "_num_workers") > 0
        #: False if another library's subclass can change the indices after the sampler has yielded them.
        self.has_known_indices = not any(
            NEXT_INDEX in vars(cls) and cls.__module__ not in LOADER_ITERATORS for cls in type(iterator).__mro__
        )


def attribute(iterator: object, name: str) -> Any:
    try:
        return vars(iterator)[name]
    except KeyError as error:
        raise UnknownLoader(error) from None


def patch_targets() -> tuple[type, type, ModuleType]:
    """Return the iterators' base class, the class that reads a map-style dataset, and the module of WORKER_CHECK."""
    data = torch.utils.data
    try:
        base = data.dataloader._BaseDataLoaderIter
        fetcher = data._utils.fetch._MapDatasetFetcher
        signals = data._utils.signal_handling
        methods = [(data.DataLoader, GET_ITERATOR), (base, NEXT_INDEX), (fetcher, "fetch"), (signals, WORKER_CHECK)]
        methods += [(getattr(data.dataloader, name), NEXT_DATA) for name in LOADER_ITERATORS[base.__module__]]
        for owner, name in methods:
            getattr(owner, name)
    except (AttributeError, KeyError) as error:
        raise UnknownLoader(error) from None
    return base, fetcher, signals


def worker_tasks(iterator: Any) -> tuple[int, Collection[int]]:
    """Return the number of the next task for the workers, and the tasks whose batches are not yet delivered."""
    return attribute(iterator, "_send_idx"), attribute(iterator, "_task_info")


def unreceived_tasks(iterator: Any) -> dict[int, list[int]]:
    """Return, by each worker's process id, the tasks whose batches have not arrived, oldest first."""
    tasks: dict[int, list[int]] = {}
    for task, (worker, *batch) in sorted(iterator._task_info.items()):
        if not batch:
            tasks.setdefault(getattr(iterator._workers[worker], "pid", worker), []).append(task)
    return tasks


def has_dying_worker(iterator: Any) -> bool:
    """Return whether a worker is closing its files. `is_alive` would reap it, and torch could then not report it."""
    sentinels = [worker.sentinel for worker in iterator._workers if hasattr(worker, "sentinel")]
    return bool(sentinels and multiprocessing.connection.wait(sentinels, timeout=0.1))


def dead_workers(error: BaseException) -> list[int]:
    """Return the process ids of the workers whose death the loader reports with this error."""
    match = _DEAD_WORKERS.match(str(error)) if type(error) is RuntimeError else None
    return [int(pid) for pid in match[1].split(",")] if match else []


def is_timeout(error: BaseException) -> bool:
    return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")


def sampled_length(iterator: Any) -> int | None:
    """Return the length of the dataset as torch's own sampler has obtained it, once that has begun to yield."""
    data = torch.utils.data
    sampler = vars(iterator).get("_index_sampler")
    running: Any = vars(iterator).get("_sampler_iter")
    if type(sampler) is data.BatchSampler:
        # Before torch 2.6, the inner iterator is in no variable.
        inner = (held for held in gc.get_referents(running) if type(held) in (GeneratorType, _RANGE_ITERATOR))
        sampler, running = sampler.sampler, next(inner, None)
    is_known = type(sampler) is data.SequentialSampler or type(sampler) is data.RandomSampler
    if not is_known or sampler.data_source is not iterator._dataset:
        return None
    if type(running) is _RANGE_ITERATOR:
        reduced: Any = running.__reduce__()  # Its pickled form holds the whole range.
        return int(reduced[1][0].stop)
    frame = running.gi_frame if type(running) is GeneratorType else None
    length = frame and frame.f_locals.get("n")
    return length if type(length) is int else None


def running_worker_task(frame: FrameType | None) -> int | None:
    """Return the number of the task that a worker's main loop is running, or None if this is another frame."""
    if frame is None or frame.f_code.co_name != "_worker_loop":
        return None
    task = frame.f_locals.get("idx") if frame.f_globals.get("__name__") in _LOADER_WORKERS else None
    return task if type(task) is int else None


def is_fetch(frame: FrameType | None) -> bool:
    """Return True if this frame runs a fetcher's `fetch` as torch has written it."""
    return frame is not None and frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch"


def was_reading_samples(error: BaseException) -> bool:
    """Return True if the error comes from a fetcher's `fetch` that had not got past the dataset, to the collating."""
    fetch = next((frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_fetch(frame)), None)
    return fetch is not None and "data" not in fetch.f_locals
