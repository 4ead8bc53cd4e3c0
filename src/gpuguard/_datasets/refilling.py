"""What `skip_bad(training=True)` makes of a dataset with an index: a bad sample's place goes to a good one."""

import functools
import itertools
import math
import operator
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset, Subset

from .._diagnose.files.wrappers import delivered_indices, inner_datasets, step_inside
from .account import Account
from .channel import channel
from .fields import copy_sample
from .limits import LONGEST_RUN
from .reading import Judged, Reader, name_by_dataset, name_by_sample
from .skipping import SkipBad, is_hugging_face_type

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class SkipBadDataset(SkipBad, Dataset[Any]):
    """It repeats a good sample of the same batch, so splits, shards and a sampler's groups hold."""

    @functools.cached_property
    def _reader(self) -> Reader:
        return Reader(self._dataset, self._rules.judge)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) and is_hugging_face_type(self._dataset):
            return self._dataset[index]  # This is a column, such as the lengths by which Trainer groups samples.
        index = _normalize_index(index, len(self._dataset))
        sample, judgement = judged = self._reader.read(index)
        channel.catch_up()
        if self._rules.fault(judgement) is None and index not in self._tally.faults:  # This is by far the usual case.
            self._own_account(is_stream=False).add_good(judgement)
            return sample
        return self._refill([index], [judged], as_batch=False)[0]

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        size = len(self._dataset)
        indices = [_normalize_index(index, size) for index in indices]
        batch = self._reader.read_batch(indices, self._rules.fault)
        channel.catch_up()
        return self._refill(indices, batch, as_batch=self._reader.reads_batches)

    def _refill(self, indices: list[int], batch: list[Judged], *, as_batch: bool) -> list[Any]:
        account = self._own_account(is_stream=False)
        samples = [sample for sample, _ in batch]
        bad_slots = [slot for slot, judged in enumerate(batch) if not self._count(account, indices, slot, judged)]

        stand_ins = {}
        if bad_slots:
            good = [(indices[slot], samples[slot]) for slot in sorted({*range(len(batch))} - {*bad_slots})]
            good = good or [self._find_elsewhere(account, indices[0], batch[0], as_batch=as_batch)]
            for slot, (index, sample) in zip(bad_slots, itertools.cycle(good)):
                stand_ins[slot], samples[slot] = index, copy_sample(sample)
            account.report()
        if stand_ins or (self._tally.refills and hash(tuple(indices)) in self._tally.refills):
            channel.call(self._tally.set_refill, hash(tuple(indices)), stand_ins)
        return samples

    def _count(self, account: Account, indices: list[int], slot: int, judged: Judged, is_spare: bool = False) -> bool:
        """Add one read of a batch to the account, and return whether the sample is good."""
        index, (sample, judgement) = indices[slot], judged
        bad = self._rules.fault(judgement)
        if bad is None:
            account.add_good(judgement, is_replacement=is_spare)
            if self._tally.faults.get(index) is not None:
                channel.call(self._tally.forgive, index)
        elif delivered_indices(self._dataset, indices)[slot] == index:  # If not, an inner `skip_bad` put it here.
            bad = name_by_dataset(name_by_sample(bad, sample), self._dataset)
            account.add_bad(index, bad, f"dataset[{index}]", judgement, is_spare)
            account.stop_if_too_many(judgement, len(self._split_being_read()), is_ordered=indices == sorted(indices))
        return bad is None

    def _find_elsewhere(self, account: Account, index: int, judged: Judged, *, as_batch: bool) -> tuple[int, Any]:
        """Return a good sample with its index, for a sample that is read alone or a batch that has no good one."""
        tried = {index}
        for other in itertools.chain(self._indices_in(self._split_being_read(), index), self._indices_in(self, index)):
            if len(tried) == LONGEST_RUN:
                break
            if other not in tried:
                tried.add(other)
                judged = self._reader.read(other, as_batch=as_batch)
                if self._count(account, [other], 0, judged, is_spare=True):
                    return other, judged[0]
        found = "a bad sample" if len(tried) == 1 else f"{len(tried)} bad samples in a row"
        raise account.error(f"skip_bad found {found}, and no good one to give in its place", judged[1])

    def _split_being_read(self) -> Any:
        """Return the outermost `Subset` through which this read came, or else this dataset.

        A Subset tells its dataset nothing, so only the call stack shows which part of `random_split` is being read.
        """
        split: object = self
        inner: object = self
        for frame, _ in traceback.walk_stack(sys._getframe()):
            owner = frame.f_locals.get("self") if frame.f_code.co_name in ("__getitem__", "__getitems__") else None
            if any(member is inner for member in inner_datasets(owner)):
                inner = owner
                split = owner if isinstance(owner, Subset) else split
        return split

    def _indices_in(self, split: Any, start: int) -> Iterator[int]:
        """Yield the indices of this dataset that a split holds. It may hold those of other datasets too."""
        position: int | None
        for position in _spread_out(start, len(split)):
            dataset = split
            while dataset is not self and position is not None and inner_datasets(dataset):
                dataset, position, _ = step_inside(dataset, position)
            if dataset is self and position is not None:
                yield position % len(self)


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


def _spread_out(index: int, size: int) -> Iterator[int]:
    """Yield the indices to try in the place of a bad one. They depend on nothing else, so all processes agree.

    Bad files often lie side by side. Steps of the golden ratio leave such a block at once, and spread out evenly.
    """
    step = next(step for step in itertools.count(round(size * _GOLDEN_RATIO)) if math.gcd(step, size) == 1)
    return ((index + attempt * step) % size for attempt in range(1, size + 1))
