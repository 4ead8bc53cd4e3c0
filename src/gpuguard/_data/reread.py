"""Reads samples again and takes them apart. This runs the user's code, so it belongs in the child process."""

import contextlib
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate
from torch.utils.data._utils import worker

from .history import Batch, Feed, plain
from .judging.fields import is_array, parts, read_many, to_tensor

Path = tuple[object, ...]  # the names and positions that lead to a field
COLLATED = "collate_fn"  # starts the path of a field that the loader makes out of a sample's text
_DEPTH = 4


def act_as_worker(feed: Feed) -> None:
    """Some datasets open their files in worker_init_fn."""
    if feed.workers and feed.start_worker:
        with contextlib.suppress(Exception):
            worker._worker_info = worker.WorkerInfo(id=0, num_workers=feed.workers, seed=0, dataset=feed.dataset)
            feed.start_worker(0)


def keys_of(batch: Batch) -> list[Any]:
    try:
        indices = plain(batch.indices)
        return list(indices) if batch.feed.batched or isinstance(indices, list) else [indices]
    except Exception:  # a sampler may give anything that its dataset takes
        return []


def read(batch: Batch, keys: list[Any]) -> Iterator[dict[Path, Tensor] | None]:
    """Each sample's numeric fields, or None if it cannot be read."""
    dataset, batched = batch.feed.dataset, batch.feed.batched
    takes_lists = not batched and (isinstance(batch.indices, list) or getattr(batch.indices, "ndim", 0) > 0)
    samples = read_many(dataset, keys) if batched else None
    for slot, key in enumerate(keys):
        try:
            yield _fields(samples[slot] if samples else dataset[[key] if takes_lists else key], batch.feed)
        except Exception:
            yield None


def _fields(sample: object, feed: Feed) -> dict[Path, Tensor]:
    leaves = list(_leaves(sample, ()))
    # A tokenizer often runs in collate_fn. What that does to numbers is not the sample's doing.
    if feed.batched and feed.collate not in (None, default_collate) and any(isinstance(v, str) for _, v in leaves):
        with contextlib.suppress(Exception):
            leaves += [(path, row[0]) for path, row in _leaves(feed.collate([sample]), (COLLATED,)) if _is_one(row)]
    merged: dict[Path, list[Tensor]] = {}
    for path, value in leaves:
        with contextlib.suppress(Exception):  # not numbers
            merged.setdefault(path, []).append(to_tensor(value))
    return {path: to_tensor(rows) if len(rows) > 1 else rows[0] for path, rows in merged.items() if rows}


def _is_one(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (1,)


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    if is_array(value) or isinstance(value, str) or (is_list and path and isinstance(value[0], Real | list)):
        yield path, value
    elif is_list and path and isinstance(value[0], Mapping):  # annotations, one for each object
        for each in value:
            yield from _leaves(each, path)
    elif len(path) < _DEPTH:
        inner = parts(value)
        if is_list and not inner:
            yield path, value
        for name, each in inner.items():
            yield from _leaves(each, (*path, name))
