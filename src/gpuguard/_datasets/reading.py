"""Reads a dataset's samples, by index or in batches, and names the bad ones."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._diagnose.files.files import File, carried_id, file_in_sample, find_file, has_unknown_order
from .._diagnose.files.introspect import is_a
from .._diagnose.files.wrappers import inner_datasets, is_skip_bad
from .bad_sample import BadSample
from .judge import Judge, Judgement, ReadyBatchError, is_fault_of_the_process

#: A sample with its judgement. The sample is None if it could not be read.
Judged = tuple[Any, Judgement]


def is_map_style(dataset: object, function: str) -> bool:
    """Return True for a map-style dataset and False for an iterable one. Raise TypeError for anything else.

    `function` is the name of the public function that was given the dataset.
    """
    name = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise TypeError(f"{function} takes a dataset, not a DataLoader. Pass loader.dataset.")
    if hasattr(type(dataset), "iloc") and getattr(dataset, "ndim", 1) == 2:
        raise TypeError(
            f"{function} cannot read a {name} by rows. Pass its column of labels, or its .to_dict('records')."
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise TypeError(f"{function} takes one dataset, not a {name}. Pass one of its values: {list(dataset)[:8]}.")
    if not isinstance(dataset, str | bytes | os.PathLike):
        if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
            return True
        if isinstance(dataset, Iterable):
            return False
    raise TypeError(f"{function} cannot read a {name}. Pass a dataset that has __getitem__ and __len__, or __iter__.")


def by_position(dataset: Any) -> Any:
    """Return a map-style dataset that takes positions. A pandas Series would be subscripted by its own labels."""
    return dataset.tolist() if hasattr(type(dataset), "iloc") else dataset


def _reads_batches(dataset: object) -> bool:
    """Return True if the dataset has a `__getitems__` that does more than loop over `__getitem__`, as Subset's may."""
    has_method = callable(getattr(dataset, "__getitems__", None))
    return has_method and (is_skip_bad(dataset) or all(map(_reads_batches, inner_datasets(dataset))))


class Reader:
    """Reads a map-style dataset as a DataLoader would. A read that fails is tried once more."""

    def __init__(self, dataset: Any, judge: Judge) -> None:
        self.reads_batches = _reads_batches(dataset)
        self._dataset = dataset
        self._judge = judge
        self._has_unknown_order = self.reads_batches and has_unknown_order(dataset)

    def read(self, index: int, *, as_batch: bool = False, may_retry: bool = True) -> Judged:
        try:
            sample = self._get_batch([index])[0] if as_batch else self._get(index)
        except Exception as error:
            sample, judgement = None, self._judge.judge_error(index, error)
        else:
            judgement = self._judge.judge(index, sample)
        if sample is None and may_retry:
            return self.read(index, as_batch=as_batch, may_retry=False)
        return sample, judgement

    def read_batch(self, indices: list[int], is_bad: Callable[[Judgement], object]) -> list[Judged]:
        """Return the samples with their judgements. A bad one is always in the slot of its own index."""
        if not self.reads_batches:
            return [self.read(index) for index in indices]
        batch = self._try_batch(indices)
        if batch and not (self._has_unknown_order and any(is_bad(judgement) for _, judgement in batch)):
            return batch
        # Only reading them one by one shows which is at fault. The good ones are then read together after all, since
        # the dataset may pad a batch's samples to one length.
        batch = [self.read(index, as_batch=True) for index in indices]
        good = [slot for slot, (_, judgement) in enumerate(batch) if not is_bad(judgement)]
        together = self._try_batch([indices[slot] for slot in good]) if len(good) > 1 else []
        if together and not any(is_bad(judgement) for _, judgement in together):
            for slot, judged in zip(good, together, strict=True):
                batch[slot] = judged
        return batch

    def _try_batch(self, indices: list[int]) -> list[Judged]:
        """Return the samples from one call of `__getitems__`, or nothing if one of them could not be read."""
        try:
            samples = self._get_batch(indices)
        except Exception as error:
            if is_fault_of_the_process(error):
                raise
            return []
        if any(sample is None for sample in samples):
            return []
        return [(sample, self._judge.judge(index, sample)) for index, sample in zip(indices, samples, strict=True)]

    def _get(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except NotImplementedError:  # A DataLoader needs only `__getitems__`.
            if not self.reads_batches:
                raise
        return self._get_batch([index])[0]

    def _get_batch(self, indices: list[int]) -> list[Any]:
        samples = self._dataset.__getitems__(list(indices))  # It may sort the list in place.
        if not isinstance(samples, list) or len(samples) != len(indices):
            raise ReadyBatchError(
                f"skip_bad and audit check one sample at a time, but this dataset's __getitems__ returns a "
                f"{type(samples).__name__} that is not a list with a sample for each index. Make it return such a "
                "list, and build the batch in collate_fn. Or train on Subset(dataset, audit(dataset, ...).good)."
            )
        return samples


def own_id(sample: object) -> str | None:
    return carried_id(sample) if isinstance(sample, Mapping) else None


def name_by_sample(bad: BadSample, sample: object) -> BadSample:
    """Add the id and the file that the sample itself holds. Unless its label is at fault, any of its files may be."""
    file = file_in_sample(sample, every_file=bad.error is not None)
    return _with_file(dataclasses.replace(bad, id=own_id(sample)), file)


def name_by_dataset(bad: BadSample, dataset: Any) -> BadSample:
    """Add the file that the dataset lists, if the sample held none."""
    if bad._file_text:
        return bad
    return _with_file(bad, find_file(dataset, bad.sample, every_file=bad.error is not None, length=len(dataset)))


def _with_file(bad: BadSample, file: File | None) -> BadSample:
    return bad if file is None else dataclasses.replace(bad, source=file.path, _file_text=file.text)


def advise_on_ended_stream(dataset: Any) -> str:
    """Return how to get past a sample whose exception ends this kind of stream."""
    if is_a(dataset, "webdataset.pipeline", "DataPipeline"):
        return (
            "To get past such a sample, pass handler=webdataset.warn_and_continue to the stage that failed: to "
            "decode() or map() for a corrupt image, and to WebDataset() for a corrupt shard."
        )
    if is_a(dataset, "datasets", "IterableDataset"):
        return (
            "To get past a corrupt image or sound, turn decoding off with dataset.decode(False). Then decode it in a "
            "function that you give to map(), which catches the exception and sets the row's label to None."
        )
    return "To get past such a sample, catch the exception in __iter__, and yield None in its place."
