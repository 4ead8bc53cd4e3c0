"""An audit's one pass over a dataset."""

import contextlib
import dataclasses
import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from numbers import Number
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm.auto import tqdm

from .. import child
from ..sources.files import Locator
from . import keys
from .fields import read_many
from .label_counts import Tally

_TASK = 512  # the most samples that a worker is given at once
_GROUP_SECONDS = 0.01  # a group of samples is held in memory, so a large sample must go alone
_PATIENCE = 20  # samples in which to find the label's field
_SPOT_CHECKS, _SECONDS_TO_CHECK = 8, 5.0  # of the bad samples' files


class _Reader(Dataset[Tally]):
    """Tallies a range of the dataset. It runs in the workers, so that only counts travel back."""

    def __init__(self, dataset: Any, classes: int, key: object, ignored: int | None) -> None:
        self.dataset, self.classes, self.key, self.ignored = dataset, classes, keys.normal(key), ignored
        self._group, self._may_group = 1, False
        self._last: tuple[object, ...] | None = None  # sample and label

    def __getitem__(self, task: range) -> Tally:
        tally = Tally(self.classes, self.ignored)
        while task:
            group, task = task[: self._group], task[self._group :]
            with self._pacing(len(group)):
                samples = read_many(self.dataset, list(group))
                read = dict(zip(group, samples, strict=True)) if samples else self.dataset
                self._add(tally, group, read.__getitem__)
        return tally

    def stream(self) -> Iterator[Tally]:
        """An iterator that has raised cannot be trusted to go on, or to end."""
        source, start, ended = iter(self.dataset), 0, False
        while not ended:
            tally, samples = Tally(self.classes, self.ignored), dict[int, Any]()
            with self._pacing(wanted := self._group):
                try:
                    samples.update(enumerate(itertools.islice(source, wanted), start))
                except Exception as error:
                    tally.add_error(start + len(samples), error, " (the dataset was read no further)")
                    tally.size += 1
                self._add(tally, range(start, start + len(samples)), samples.__getitem__)
            start, ended = start + wanted, len(samples) < wanted
            yield tally

    @contextlib.contextmanager
    def _pacing(self, count: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        fit = int(count * _GROUP_SECONDS / (time.perf_counter() - started + 1e-9))
        self._group = max(1, min(fit, 2 * self._group, _TASK)) if self._may_group else 1

    def _add(self, tally: Tally, group: range, read: Callable[[int], Any]) -> None:
        labels, pick = {}, None
        for index in group:
            try:
                sample = read(index)
                try:
                    pick = pick or keys.picker(sample, self.key)
                    labels[index] = pick(sample)
                except (LookupError, AttributeError, TypeError):  # perhaps a sample of another kind
                    pick = keys.picker(sample, self.key)
                    labels[index] = pick(sample)
            except keys.NoLabel as error:
                tally.unlabelled = tally.unlabelled or str(error)
                tally.add_error(index, ValueError(error))
            except Exception as error:
                tally.add_error(index, error)
        if group and group[-1] in labels:
            self._note_last(sample, labels[group[-1]])
        tally.size += len(group)
        tally.labelled |= bool(labels)
        tally.add(list(labels), list(labels.values()))

    def _note_last(self, *last: Any) -> None:
        """A dataset that refills one dict or buffer must be tallied a sample at a time."""
        same = (new is old and not isinstance(new, Number) for new, old in zip(last, self._last or (), strict=False))
        self._may_group, self._last = self._last is not None and not any(same), last

    def has_labels_later(self) -> bool:
        """An unlabelled split may come first."""
        size = len(self.dataset)
        return any(self[range(index, index + 1)].labelled for index in (size // 2, size - 1))


def _is_indexed(dataset: object) -> bool:
    """Otherwise it is an iterable dataset."""
    name = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise TypeError("audit takes a dataset, not a DataLoader. Pass loader.dataset.")
    if hasattr(type(dataset), "iloc") and getattr(dataset, "ndim", 1) == 2:
        raise TypeError(f"audit cannot read a {name} by rows. Pass its column of labels, or its .to_dict('records').")
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise TypeError(f"audit takes one dataset, not a {name}. Pass one of its values: {list(dataset)[:8]}.")
    if not isinstance(dataset, str | bytes | os.PathLike):
        if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
            return True
        if isinstance(dataset, Iterable):
            return False
    raise TypeError(f"audit cannot read a {name}. Pass a dataset that has __getitem__ and __len__, or __iter__.")


def _tallies(reader: _Reader, workers: int) -> Iterable[Tally]:
    size = len(reader.dataset)
    step = max(1, min(_TASK, size // 16 // max(workers, 1)))
    tasks = [range(start, min(start + step, size)) for start in range(0, size, step)]
    if not workers:
        return map(reader.__getitem__, tasks)
    return DataLoader(reader, batch_size=None, sampler=tasks, num_workers=workers)


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    """Transforms draw random numbers, and an audit must not change the training that follows it."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        yield


def _sources(dataset: Any, indices: list[int]) -> list[str | None]:
    """Where a dataset's code leaves it open which file an index leads to, some of the samples are read again."""

    def observed(some: list[int]) -> list[str | None] | None:
        return child.run(lambda: list(map(Locator(dataset, reread=True), some)), _SECONDS_TO_CHECK)

    listed = list(map(locator := Locator(dataset), indices))
    first = observed(indices[:_SPOT_CHECKS]) if child.AVAILABLE and locator.in_doubt and any(listed) else None
    if first is None or first == listed[:_SPOT_CHECKS]:
        return listed
    rest = indices[_SPOT_CHECKS:]
    return first + ((rest and observed(rest)) or [None] * len(rest))


def scan(dataset: Any, classes: int, key: object, ignored: int | None, workers: int) -> Tally:
    indexed = _is_indexed(dataset)
    dataset = dataset.tolist() if hasattr(type(dataset), "iloc") else dataset  # a Series goes by its own index
    reader, total = _Reader(dataset, classes, key, ignored), Tally(classes, ignored)
    hidden = False if "ipykernel" in sys.modules else None  # None: unless stderr is a terminal
    size, labelled_later = len(dataset) if indexed else None, False
    with _same_random_state(), tqdm(desc="audit", total=size, unit=" samples", leave=False, disable=hidden) as bar:
        for tally in _tallies(reader, workers) if indexed else reader.stream():
            total.merge(tally)
            bar.update(tally.size)
            if total.unlabelled and not total.labelled and total.size >= _PATIENCE and not labelled_later:
                labelled_later = indexed and reader.has_labels_later()
                if not labelled_later:
                    break
    if total.unlabelled and not total.labelled:
        raise ValueError(total.unlabelled)
    total.bad.sort(key=lambda each: each.sample)
    if indexed and total.bad:
        pairs = zip(total.bad, _sources(dataset, [each.sample for each in total.bad]), strict=True)
        total.bad = [dataclasses.replace(each, source=source) for each, source in pairs]
    return total
