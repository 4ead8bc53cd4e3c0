"""An audit's one pass over a dataset."""

import contextlib
import dataclasses
import itertools
import random
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from .._diagnose.files.batch_order import may_reorder
from .._diagnose.files.files import FileFinder, add_carried_file
from .bad_sample import BadSample
from .judge import Judge, Judgement
from .label_counts import LabelCounts
from .labels import extremes
from .reading import is_map_style, read_batch, read_sample, reads_batches

_MAX_TASK_SIZE = 512  # The most samples that a worker is given at once.
# A Hugging Face dataset reads short rows far faster in large batches. Images would fill the memory, so a batch
# grows only while it is quick to read.
_QUICK_BATCH_SECONDS = 0.01
_LABELS_TO_JOIN = 2**17
_SAMPLES_TO_FIND_LABEL = 20  # If none of so many has the label's field, `key` is probably wrong.


@dataclasses.dataclass
class ScanResult:
    """What was found in a dataset, or in a part of it."""

    size: int = 0
    bad: list[BadSample] = dataclasses.field(default_factory=list)
    non_finite: list[BadSample] = dataclasses.field(default_factory=list)
    counts: LabelCounts = dataclasses.field(default_factory=LabelCounts)
    #: Whether any sample had the label's field, and the complaint about the first that did not.
    has_label: bool = False
    missing_label: str | None = None

    def merge(self, other: Self) -> None:
        self.size += other.size
        self.bad += other.bad
        self.non_finite += other.non_finite
        self.counts.merge(other.counts)
        self.has_label |= other.has_label
        self.missing_label = self.missing_label or other.missing_label

    @property
    def lacks_labels(self) -> bool:
        return self.missing_label is not None and not self.has_label


class _Collector:
    """Gathers judgements into a result.

    Counting and checking a text or a small mask costs as much as doing so for many, and more than loading it. So the
    labels of several samples are joined, and the samples are checked one by one only if that finds a bad label.
    """

    def __init__(self, judge: Judge) -> None:
        self.result = ScanResult()
        self._judge = judge
        self._pending: dict[int, Tensor] = {}
        self._pending_labels = 0

    def add(self, index: int, judgement: Judgement, *, was_read: bool = True) -> None:
        result = self.result
        result.size += 1
        if judgement.nan is not None:
            result.non_finite.append(judgement.nan)
        if judgement.lacks_label:
            result.missing_label = result.missing_label or str(judgement.error)
        elif was_read:
            result.has_label = True

        bad = judgement.bad
        labels = judgement.labels
        if bad is None and isinstance(labels, Tensor) and labels.numel() < _LABELS_TO_JOIN:
            self._pending[index] = labels.clone()  # A dataset may refill the same buffer for each sample.
            self._pending_labels += labels.numel()
            if self._pending_labels >= _LABELS_TO_JOIN or len(self._pending) >= _MAX_TASK_SIZE:
                self._check_pending()
        elif labels is not None:
            result.counts.add(labels)
            bad = bad or self._judge.find_out_of_range(index, labels)
        if bad is not None:
            result.bad.append(bad)

    def finish(self) -> ScanResult:
        self._check_pending()
        self.result.bad.sort(key=lambda bad: bad.sample)
        return self.result

    def _check_pending(self) -> None:
        if not self._pending:
            return
        joined = torch.cat([labels.flatten() for labels in self._pending.values()])
        self.result.counts.add(joined)
        if not self._judge.allows(extremes(joined, self._judge.ignore_index)):
            records = itertools.starmap(self._judge.find_out_of_range, self._pending.items())
            self.result.bad += [bad for bad in records if bad is not None]
        self._pending.clear()
        self._pending_labels = 0


class _RangeScanner(Dataset[ScanResult]):
    """Scans a range of a map-style dataset. It runs in the workers, so that only the counts travel back."""

    def __init__(self, dataset: Any, judge: Judge) -> None:
        self._dataset = dataset
        self._judge = judge
        self._reads_batches = reads_batches(dataset) and not may_reorder(dataset)
        self._batch_size = 1

    def __getitem__(self, task: range) -> ScanResult:
        collector = _Collector(self._judge)
        for index, batch in self._read_ahead(task):
            try:
                sample = batch[index] if batch else read_sample(self._dataset, index)
            except Exception as error:
                collector.add(index, self._judge.judge_error(index, error), was_read=False)
            else:
                collector.add(index, self._judge.judge_all_but_range(index, sample))
        return collector.finish()

    def _read_ahead(self, task: range) -> Iterator[tuple[int, dict[int, Any]]]:
        """Yield each index with the batch that holds its sample. That is empty if the sample is yet to be read."""
        while task:
            indices = list(task[: self._batch_size])
            task = task[self._batch_size :]
            batch = {}
            if self._reads_batches:
                started = time.perf_counter()
                batch = dict(zip(indices, read_batch(self._dataset, indices) or (), strict=False))
                if time.perf_counter() - started < _QUICK_BATCH_SECONDS:
                    self._batch_size = min(2 * self._batch_size, _MAX_TASK_SIZE)
            yield from ((index, batch) for index in indices)


def scan(dataset: Any, judge: Judge, num_workers: int) -> ScanResult:
    """Read every sample once, and return the counts of the labels and the bad samples with their files."""
    with _same_random_state():
        if is_map_style(dataset, "audit"):
            result = _scan_map_style(dataset, judge, num_workers)
        else:
            result = _scan_stream(dataset, judge)
    if result.lacks_labels:
        raise ValueError(result.missing_label)
    return result


def _scan_map_style(dataset: Any, judge: Judge, num_workers: int) -> ScanResult:
    if hasattr(type(dataset), "iloc"):
        dataset = dataset.tolist()  # A pandas Series would be subscripted by its own labels.
    size = len(dataset)
    scanner = _RangeScanner(dataset, judge)
    # Sixteen tasks for each worker keep the workers evenly busy, and the progress bar moving.
    task_size = max(1, min(_MAX_TASK_SIZE, size // 16 // max(num_workers, 1)))
    tasks = [range(start, min(start + task_size, size)) for start in range(0, size, task_size)]
    parts: Iterable[ScanResult] = (scanner[task] for task in tasks)
    if num_workers:
        parts = DataLoader(scanner, batch_size=None, sampler=tasks, num_workers=num_workers)

    result = ScanResult()
    with _progress_bar(size) as bar:
        for part in parts:
            result.merge(part)
            bar.update(part.size)
            if result.lacks_labels and result.size >= _SAMPLES_TO_FIND_LABEL:
                # An unlabelled split may come first, so look further on before giving up.
                result.has_label = any(scanner[range(index, index + 1)].has_label for index in (size // 2, size - 1))
                if not result.has_label:
                    return result
    finder = FileFinder(dataset)
    result.bad = [finder.add_file(bad) for bad in result.bad]
    result.non_finite = [finder.add_file(bad) for bad in result.non_finite]
    return result


def _scan_stream(dataset: Iterable[Any], judge: Judge) -> ScanResult:
    collector = _Collector(judge)
    samples = iter(dataset)
    with _progress_bar(None) as bar:
        for index in itertools.count():
            try:
                sample = next(samples)
            except StopIteration:
                break
            except Exception as error:
                # An iterator that has raised cannot be trusted to go on, or ever to end.
                collector.add(
                    index, judge.judge_error(index, error, " (the dataset was read no further)"), was_read=False
                )
                break
            # A stream's sample names its own file, so it is judged in full while it is at hand.
            judgement = judge.judge(index, sample)
            if judgement.bad is not None:
                judgement = judgement._replace(bad=add_carried_file(judgement.bad, sample))
            if judgement.nan is not None:
                judgement = judgement._replace(nan=add_carried_file(judgement.nan, sample))
            collector.add(index, judgement)
            bar.update()
            if collector.result.lacks_labels and index >= _SAMPLES_TO_FIND_LABEL:
                break
    return collector.finish()


def _progress_bar(total: int | None) -> "tqdm[Any]":
    # With None, tqdm shows the bar only on a terminal. A notebook is none, but should have it too.
    disable = False if "ipykernel" in sys.modules else None
    return tqdm(desc="audit", total=total, unit=" samples", leave=False, disable=disable)


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    """Restore the random generators afterwards: transforms draw from them, and an audit must not change training."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        numpy = sys.modules.get("numpy")
        if numpy is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        yield
