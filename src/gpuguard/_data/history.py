"""The indices that a loader's iterator asked for last. Nothing here keeps a batch, a dataset or a loader alive."""

import operator
import struct
import weakref
from collections import deque
from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import IterableDataset

_BATCHES = 160  # trainers fetch a whole accumulation ahead, and a recorded finding comes later still
_INDICES = 2**17  # fewer batches are kept if they are huge


#: A batch's stamp and indices. Numbers are packed if they can be: freeing them cold, much later, costs twice as much.
Entry = bytes | tuple[int, Any]


class Feed(NamedTuple):
    """What it takes to read a loader's samples again."""

    dataset: Any
    batched: bool
    collate: Callable[[Any], Any] | None
    workers: int
    start_worker: Callable[[int], object] | None


class Batch(NamedTuple):
    stamp: int  # orders the batches of all loaders
    indices: Any  # as the sampler gave them
    feed: Feed


def _weakly(value: object) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:  # such as a list, which only its loader can lead to
        return lambda: None


def _are_keys(indices: Any) -> bool:
    """A sampler may also yield objects that carry the data itself."""
    if isinstance(indices, list | tuple):
        return all(map(_are_keys, indices[:4]))
    if isinstance(indices, Tensor):
        return indices.is_cpu and not indices.is_floating_point()
    is_whole = getattr(getattr(indices, "dtype", None), "kind", "f") in "iu"
    return is_whole or isinstance(indices, Number | str | range | None)


def plain(indices: Any) -> Any:
    """Without tensors and arrays, which may be views of a whole epoch's order."""
    if isinstance(indices, list):
        return indices if indices and type(indices[0]) is int else [plain(each) for each in indices]
    return indices.tolist() if hasattr(indices, "tolist") else indices


def _unpacked(entry: Entry) -> tuple[int, Any]:
    if isinstance(entry, tuple):
        return entry
    stamp, *indices = memoryview(entry).cast("q")
    return stamp, indices


class History:
    def __init__(self, iterator: Any, on_end: Callable[[object], object]) -> None:
        self.entries: deque[Entry] = deque()
        self.spent = -1  # the batches up to this stamp are known to have been used
        self.iterable = isinstance(iterator._dataset, IterableDataset)
        self.iterator = weakref.ref(iterator, on_end)
        # A trainer uses an epoch's last batches after their iterator is gone.
        self.loader = _weakly(None)
        self._dataset, self._collate = _weakly(iterator._dataset), _weakly(iterator._collate_fn)
        self._batched, self._workers = iterator._auto_collation, iterator._num_workers
        self._prefetched = getattr(iterator, "_prefetch_factor", 0) * self._workers

    def begin(self, stamp: int, indices: Any) -> tuple[Callable[[Entry], None], Callable[..., bytes] | None]:
        """Note the first batch, and make room for others like it. Returns what adds an entry, and what packs one."""
        batches = 1 if self.iterable else max(4, min(_BATCHES, _INDICES // (operator.length_hint(indices) or 1)))
        self.entries = deque([(stamp, indices)], batches + self._prefetched if _are_keys(indices) else 0)
        are_numbers = type(indices) is list and set(map(type, indices)) == {int}
        return self.entries.append, struct.Struct(f"{1 + len(indices)}q").pack if are_numbers else None

    def noted(self) -> dict[int, Any]:
        """The indices by their stamps, oldest first."""
        return dict(map(_unpacked, self.entries.copy()))

    def latest_stamp(self) -> int:
        return _unpacked(self.entries[-1])[0]

    def end(self) -> None:
        if plain(last := _unpacked(self.entries[-1])[1]) is not last:
            self.entries = deque((stamp, plain(indices)) for stamp, indices in self.noted().items())

    def _feed(self) -> Feed:
        if (iterator := self.iterator()) is not None:
            dataset, collate, start = iterator._dataset, iterator._collate_fn, vars(iterator).get("_worker_init_fn")
        elif (loader := self.loader()) is not None:
            dataset, collate, start = loader.dataset, loader.collate_fn, loader.worker_init_fn
        else:
            dataset, collate, start = self._dataset(), self._collate(), None
        return Feed(dataset, self._batched, collate, self._workers, start)

    def batches(self) -> list[Batch]:
        """Those that the program has been given, newest first."""
        feed, iterator = self._feed(), self.iterator()
        if self.iterable or feed.dataset is None:
            return []
        sent, awaited = getattr(iterator, "_send_idx", 0), getattr(iterator, "_task_info", ())
        return [
            Batch(stamp, indices, feed)
            for age, (stamp, indices) in enumerate(reversed(self.noted().items()), 1)
            if stamp > self.spent and sent - age not in awaited
        ]
