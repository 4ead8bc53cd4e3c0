"""An audit's one pass over a dataset, by this process, its workers or a job's ranks."""

import contextlib
import dataclasses
import random
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe, get_worker_info

from .._settings import integer
from .._signals import comes_from_signal_handler
from .._text import printable
from .error_text import describe_error
from .judge import Judge, Judgement, ReadyBatchError
from .open_files import sparing_later_workers
from .reading import Judged, Reader, advise_on_ended_stream, by_position, is_map_style, name_by_dataset
from .scan_result import ScanResult, join, join_streams

_MAX_TASK_SIZE = 512  # The most samples that a worker reads before it reports back.
_BATCH_SIZE = 32  # A Hugging Face dataset reads far faster in batches, but many large images would fill the memory.
_SAMPLES_TO_FIND_LABEL = 500  # If each worker reads so many and none has the label's field, `key` is probably wrong.
_SAMPLES_IN_CHECKSUM = 4


def scan(dataset: Any, judge: Judge, num_workers: int, group: Any) -> ScanResult:
    """Read every sample once, and return the counts of the labels and the bad samples with their files."""
    num_workers = integer("num_workers", num_workers)
    if num_workers < 0:
        raise ValueError(f"num_workers must be 0 or more, not {num_workers}.")
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            "process_group must be a group that this rank belongs to, such as torch.distributed.group.WORLD, "
            f"not {printable(repr(group), 80)}."
        )
    has_index = is_map_style(dataset, "audit")
    sizes = _all_gather(len(dataset) if has_index else None, group)
    if len(set(sizes)) > 1:
        raise ValueError(f"All ranks must pass the same dataset, but its lengths on the ranks are {sizes}.")

    # If one rank fails, all raise, so that none is left waiting for it.
    try:
        with _same_random_state():
            if has_index:
                own_part = _scan_map_style(by_position(dataset), judge, num_workers, group)
            else:
                own_part = _scan_stream(dataset, judge, num_workers)
    except Exception as error:
        if not comes_from_signal_handler(error):  # The program's handler must not wait for the other ranks.
            _all_gather(describe_error(error), group)
        raise
    parts = _all_gather(own_part, group)
    for rank, failure in enumerate(parts):
        if group is not None and isinstance(failure, str):
            raise RuntimeError(f"The audit failed on rank {dist.get_global_rank(group, rank)}, with {failure}")

    result = join(parts) if has_index else join_streams(parts, "ranks")
    if result.lacks_labels:
        raise ValueError(result.missing_label)
    return result


def _all_gather(value: object, group: Any) -> list[Any]:
    """Return each rank's value. With no group, this process is the only rank."""
    if group is None:
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


class _RangeScanner(Dataset[ScanResult]):
    """Scans a range of a map-style dataset. It runs in the workers, so that only the counts travel back."""

    def __init__(self, dataset: Any, judge: Judge) -> None:
        self._reader = Reader(dataset, judge)

    def __getitem__(self, task: range) -> ScanResult:
        result = ScanResult()
        for sample, judgement in self._read(task):
            result.add(sample, judgement)
        return result.finish()

    def _read(self, task: range) -> Iterator[Judged]:
        while task and self._reader.reads_batches:
            try:
                yield from self._reader.read_batch(list(task[:_BATCH_SIZE]), lambda each: each.bad or each.non_finite)
                task = task[_BATCH_SIZE:]
            except ReadyBatchError:
                self._reader.reads_batches = False
        yield from map(self._reader.read, task)


def _scan_map_style(dataset: Any, judge: Judge, num_workers: int, group: Any) -> ScanResult:
    rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    size = len(dataset)
    scanner = _RangeScanner(dataset, judge)
    # Many tasks for each reader keep them evenly busy, and the progress bar moving. All ranks must cut the same tasks.
    least_tasks = 16 * max(num_workers, 1) if ranks == 1 else 128 * ranks
    task_size = max(1, min(_MAX_TASK_SIZE, size // least_tasks))
    tasks = (range(start, min(start + task_size, size)) for start in range(rank * task_size, size, ranks * task_size))

    def read(tasks: Iterable[range]) -> Iterable[ScanResult]:
        if num_workers:
            return DataLoader(scanner, batch_size=None, sampler=tasks, num_workers=num_workers)
        return map(scanner.__getitem__, tasks)

    further_on = read(range(index, index + 1) for index in (size // 2, size - 1))
    result = join(_collect(read(tasks), num_workers, size // ranks, further_on))
    result.bad = [name_by_dataset(bad, dataset) for bad in result.bad]
    result.non_finite = [name_by_dataset(bad, dataset) for bad in result.non_finite]
    return result


class _StreamScanner(IterableDataset[ScanResult]):
    """Scans whatever a stream gives to this worker, and yields the result in parts."""

    def __init__(self, dataset: Iterable[Any], judge: Judge) -> None:
        self._dataset = dataset
        self._judge = judge

    def __iter__(self) -> Iterator[ScanResult]:
        worker = get_worker_info()
        result = ScanResult(worker=0 if worker is None else worker.id)
        samples = iter(self._dataset)
        for position in range(sys.maxsize):
            try:
                sample = next(samples)
            except StopIteration:
                break
            except Exception as error:
                # An iterator that has raised cannot be trusted to go on, or ever to end.
                self._add_ending(result, position, error)
                break
            result.add(sample, self._judge.judge(position, sample))
            if position < _SAMPLES_IN_CHECKSUM:
                result.checksum += zlib.crc32(ascii((position, sample)).encode())
            if result.size == _MAX_TASK_SIZE:
                yield result.finish()
                result = ScanResult(worker=result.worker)
        yield result.finish()

    def _add_ending(self, result: ScanResult, position: int, error: Exception) -> None:
        bad = self._judge.judge_error(position, error).bad
        assert bad is not None
        result.is_complete = False
        result.remarks += [f"It ended with {bad.describe_fault()}.", advise_on_ended_stream(self._dataset)]
        result.add(None, Judgement(dataclasses.replace(bad, error=f"{bad.error} (the dataset was read no further)")))


def _scan_stream(dataset: Iterable[Any], judge: Judge, num_workers: int) -> ScanResult:
    if isinstance(dataset, IterDataPipe):
        num_workers = min(num_workers, 1)  # Only a DataLoader that is given the pipe itself can shard it.
    elif not isinstance(dataset, IterableDataset):
        num_workers = 0  # A generator or an open file cannot be handed to a worker.
    parts: Any = _StreamScanner(dataset, judge)
    if num_workers:
        parts = DataLoader(parts, batch_size=None, num_workers=num_workers)
    return join_streams(_collect(parts, num_workers, total=None), "workers")


def _collect(
    parts: Iterable[ScanResult], num_workers: int, total: int | None, further_on: Iterable[ScanResult] = ()
) -> list[ScanResult]:
    """Do the reading, and return each worker's result. `total` is the number of samples, or None for a stream."""
    has_label, size = False, 0
    by_worker: defaultdict[int, ScanResult] = defaultdict(ScanResult)
    with contextlib.ExitStack() as stack:
        advance: Callable[[int], object] = int
        if _has_terminal():
            from tqdm.auto import tqdm

            advance = stack.enter_context(tqdm(desc="audit", total=total, unit=" samples", leave=False)).update
        if not num_workers:
            stack.enter_context(sparing_later_workers(is_stream=total is None))
        for part in parts:
            by_worker[part.worker].merge(part)
            advance(part.size)
            has_label, size = has_label or part.has_label, size + part.size
            if not has_label and part.lacks_labels and size >= _SAMPLES_TO_FIND_LABEL * max(num_workers, 1):
                has_label = any(probe.has_label for probe in further_on)  # An unlabelled split may come first.
                if not has_label:
                    raise ValueError(part.missing_label)
    return [by_worker[worker] for worker in sorted(by_worker)]


def _has_terminal() -> bool:
    """Return whether a person is watching stderr, on a terminal or in a notebook."""
    with contextlib.suppress(AttributeError, ValueError):  # There is no stderr, or it is closed.
        return sys.stderr.isatty() or "ipykernel" in sys.modules
    return False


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
