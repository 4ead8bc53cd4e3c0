"""The datasets that `skip_bad` returns."""

import copy
import functools
import inspect
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from .._diagnose.files.batch_order import may_reorder
from .._diagnose.files.files import FileFinder, add_carried_file, carried_id, row_id
from .._diagnose.files.introspect import count_rows, is_a, is_hugging_face, read_row
from .account import ALWAYS_ALLOWED, LONGEST_RUN, SkipLog, SkipRules
from .bad_sample import BadSample
from .fields import copy_sample
from .judge import Judge, Judgement
from .reading import is_map_style, read_batch, read_sample, reads_batches
from .shared_indices import SharedIndices

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# `concatenate_datasets` and `interleave_datasets` build a new, unprotected dataset from these attributes.
_HUGGING_FACE_ROWS = ("_data", "_indices", "_ex_iterable")


def wrap(dataset: Any, rules: SkipRules) -> "SkipBad":
    """Return the wrapper that suits the dataset."""
    if is_map_style(dataset, "skip_bad"):
        return SkipBadDataset(dataset, rules)
    return SkipBadSizedStream(dataset, rules) if isinstance(dataset, Sized) else SkipBadStream(dataset, rules)


def check_key(dataset: Any, judge: Judge) -> None:
    """Raise ValueError if the first rows of a list or a Hugging Face dataset all lack the label.

    No other dataset is read this early. That would draw random numbers, and open files that workers then inherit.
    """
    if callable(judge.key) or (is_hugging_face(dataset) and dataset.format["type"] == "custom"):
        return
    positions = range(min(count_rows(dataset) or 0, ALWAYS_ALLOWED + 1))
    judgements = [judge.judge(position, read_row(dataset, position)) for position in positions]
    if judgements and all(judgement.lacks_label for judgement in judgements):
        raise ValueError(str(judgements[0].error))


class SkipBad:
    """What the map-style and the iterable wrapper share: they stand for the dataset inside."""

    _dataset: Any
    _rules: SkipRules
    _log: SkipLog | None

    def __init__(self, dataset: Any, rules: SkipRules) -> None:
        vars(self).update(_dataset=dataset, _rules=rules, _log=None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # A protocol such as `__array__` would give the samples unchecked.
            raise AttributeError(name)
        if name in _HUGGING_FACE_ROWS and _is_hugging_face_type(self._dataset):
            raise AttributeError(
                f"skip_bad does not pass on {name!r}, since its rows would go unchecked. "
                "Do this to the dataset first, and call skip_bad on the result."
            )
        value = getattr(self._dataset, name)
        if inspect.ismethod(value):
            is_dataset_method = value.__self__ is self._dataset or _is_hugging_face_type(value.__self__)
        else:
            # A second `skip_bad` inside this one hands out its dataset's methods as partials.
            is_dataset_method = isinstance(self._dataset, SkipBad) and isinstance(value, functools.partial)
        return functools.partial(self._call_method, value) if is_dataset_method else value

    def __setattr__(self, name: str, value: object) -> None:
        # timm, for one, sets `dataset.transform` when it makes a loader.
        setattr(self._dataset, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for a Hugging Face dataset if one is inside, since TRL's trainers take nothing else."""
        return self._dataset.__class__ if _is_hugging_face_type(self._dataset) else type(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self._dataset, self._rules)

    def __copy__(self) -> "SkipBad":
        # Setting `transform` on a copy must not change the original.
        return wrap(copy.copy(self._dataset), self._rules)

    def __repr__(self) -> str:
        return f"skip_bad({self._dataset!r})"

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the dataset, and protect the datasets that it returns, as `map` and `filter` do."""
        return self._protect(method(*args, **kwargs))

    def _protect(self, result: Any) -> Any:
        if result is self._dataset:
            return self
        if isinstance(result, Dataset) or _is_hugging_face_type(result) or self._is_same_kind(result):
            return wrap(result, self._rules)
        if type(result) in (tuple, list) and result and isinstance(result[0], Dataset):
            return type(result)(map(self._protect, result))
        if is_a(result, "datasets", "DatasetDict"):
            return type(result)({split: self._protect(dataset) for split, dataset in result.items()})
        return result

    def _is_same_kind(self, result: object) -> bool:
        return type(result) is type(self._dataset) and count_rows(result) is None

    def _process_log(self, size: int | None) -> SkipLog:
        """Return this process's log. A forked worker does not go on with its parent's."""
        log = self._log
        if log is None or log.pid != os.getpid():
            log = vars(self)["_log"] = SkipLog(self._dataset, self._rules, size)
        return log


class SkipBadDataset(SkipBad, Dataset[Any]):
    """A map-style dataset that gives another sample in the place of a bad one."""

    #: The indices that have been replaced in any process, so that a finding is not put down to their files.
    _replaced: SharedIndices

    def __init__(self, dataset: Any, rules: SkipRules, replaced: SharedIndices | None = None) -> None:
        super().__init__(dataset, rules)
        vars(self).update(_replaced=replaced or SharedIndices(len(dataset)))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self._dataset, self._rules, self._replaced)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) and _is_hugging_face_type(self._dataset):
            return self._dataset[index]  # This is a column, such as the lengths by which Trainer groups samples.
        size = len(self._dataset)
        index = _normalize_index(index, size)
        return self._get_good(index, *self._read(index), self._process_log(size), size)

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        size = len(self._dataset)
        log = self._process_log(size)
        indices = [_normalize_index(index, size) for index in indices]
        batch = read_batch(self._dataset, indices) if reads_batches(self._dataset) else None
        judged = self._judge_batch(indices, batch) if batch else map(self._read, indices)
        return [self._get_good(index, *pair, log, size) for index, pair in zip(indices, judged, strict=True)]

    def _judge_batch(self, indices: list[int], batch: list[Any]) -> Iterable[tuple[Any, Judgement]]:
        """Pair each sample with its judgement. If a bad one's index is in doubt, read them again one by one."""
        judge = self._rules.judge.judge
        judged = [(sample, judge(index, sample)) for index, sample in zip(indices, batch, strict=True)]
        has_bad_sample = any(self._rules.fault(judgement) is not None for _, judgement in judged)
        return map(self._read, indices) if has_bad_sample and may_reorder(self._dataset) else judged

    def _get_good(self, index: int, sample: Any, judgement: Judgement, log: SkipLog, size: int) -> Any:
        """Return the sample if it is good, and else the first good one of its replacements."""
        fault = self._rules.fault(judgement)
        if fault is None:
            log.add_good(index, judgement)
            return sample

        self._replaced.add(index)
        log.add_bad(index, judgement, self._describe(fault, sample), log_key=index)
        for other in _replacements(index, size):
            sample, judgement = self._read(other)
            fault = self._rules.fault(judgement)
            if fault is None:
                log.add_good(other, judgement, is_replacement=True)
                log.log_replaced()
                return sample
            log.add_bad(other, judgement, self._describe(fault, sample), log_key=other, is_replacement=True)
        raise log.error_for_run(min(size, LONGEST_RUN)) from judgement.error

    def _read(self, index: int) -> tuple[Any, Judgement]:
        try:
            sample = read_sample(self._dataset, index)
        except Exception as error:
            return None, self._rules.judge.judge_error(index, error)
        return sample, self._rules.judge.judge(index, sample)

    def _describe(self, fault: BadSample, sample: object) -> str:
        fault = add_carried_file(fault, sample)
        if fault.source is None:
            fault = FileFinder(self._dataset).add_file(fault)
        sample_id = _id_of(sample) or row_id(self._dataset, fault.sample)
        return fault.describe(f"dataset[{fault.sample}]" + ("" if sample_id is None else f", id {sample_id}"))


class SkipBadStream(SkipBad, IterableDataset[Any]):
    """An iterable dataset that gives a copy of the next good sample in the place of a bad one."""

    def __iter__(self) -> Iterator[Any]:
        log = self._process_log(None)
        log.restart()
        owed = 0  # So many bad samples still wait for a replacement.
        spare = None  # A copy of the first good sample replaces the bad ones at the very end.
        for position, (sample, judgement) in enumerate(self._judge_all()):
            fault = self._rules.fault(judgement)
            if fault is not None:
                owed += 1
                self._add_bad(log, fault, sample, judgement)
                if owed >= LONGEST_RUN:
                    raise log.error_for_run(owed) from judgement.error
                continue
            log.add_good(position, judgement)
            if spare is None:
                spare = copy_sample(sample)
            if owed:
                log.log_replaced()
                yield from (copy_sample(sample) for _ in range(owed))
                owed = 0
            yield sample
        if owed and spare is None:
            raise log.error_for_run(owed)
        log.log_replaced()
        yield from (copy_sample(spare) for _ in range(owed))

    def _judge_all(self) -> Iterator[tuple[Any, Judgement]]:
        """Yield each sample with its judgement. An exception is a bad sample only if the stream goes on after it."""
        judge = self._rules.judge
        samples = iter(self._dataset)
        last_error: Exception | None = None
        for position in itertools.count():
            try:
                sample = next(samples)
            except StopIteration:
                break
            except Exception as error:
                if inspect.isgenerator(samples):
                    raise
                last_error = error
                yield None, judge.judge_error(position, error)
            else:
                last_error = None
                yield sample, judge.judge(position, sample)
        if last_error is not None:
            raise last_error  # It may have cut the stream short, which must not pass in silence.

    @staticmethod
    def _add_bad(log: SkipLog, fault: BadSample, sample: object, judgement: Judgement) -> None:
        fault = add_carried_file(fault, sample)
        sample_id = _id_of(sample)
        worker = get_worker_info()
        name = f"sample {fault.sample} of " + ("the stream" if worker is None else f"worker {worker.id}'s stream")
        if sample_id is not None:
            name += f", id {sample_id}"
        # A shuffled stream has the same sample at another position in each epoch.
        log_key = (sample_id or fault.source or fault.sample, fault.value, fault.error)
        log.add_bad(sample_id or fault.sample, judgement, fault.describe(name), log_key=log_key)


class SkipBadSizedStream(SkipBadStream):
    """The same for a stream that knows its length. Trainers test for `__len__`, so the other must not have it."""

    def __len__(self) -> int:
        return len(self._dataset)


def _is_hugging_face_type(dataset: object) -> bool:
    if issubclass(type(dataset), SkipBad):
        return dataset.__class__ is not type(dataset)
    return is_a(dataset, "datasets", "Dataset") or is_a(dataset, "datasets", "IterableDataset")


def _normalize_index(index: Any, size: int) -> int:
    """Return the index as an int from 0 on, or raise as a list would."""
    try:
        position = operator.index(index)
    except TypeError:
        raise TypeError(
            f"A dataset from skip_bad takes one integer as its index, not a {type(index).__name__}, since it checks "
            "and replaces one sample at a time. Use a sampler that gives integers."
        ) from None
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of range for a dataset of {size} samples")
    return position % size


def _replacements(index: int, size: int) -> Iterator[int]:
    """Yield the indices to try in the place of a bad one. They depend on nothing else, so all processes agree.

    Bad files often lie side by side. Steps of the golden ratio leave such a block at once, and spread out evenly.
    """
    step = next(step for step in itertools.count(round(size * _GOLDEN_RATIO)) if math.gcd(step, size) == 1)
    return ((index + attempt * step) % size for attempt in range(1, min(size, LONGEST_RUN)))


def _id_of(sample: object) -> str | None:
    return carried_id(sample) if isinstance(sample, Mapping) else None
