"""What an audit has found in a part of a dataset, and how the parts are put together."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .bad_sample import BadSample
from .judge import Judgement
from .labels import Labels
from .reading import name_by_sample

#: The labels that have a bin. The lowest is torch's own `ignore_index`.
_LOWEST, _HIGHEST = -100, 2**20
_MOST_LABELS_TO_JOIN = 2**12


class LabelCounts:
    """The counts of the labels seen so far. Its size grows with the number of classes, and not of samples."""

    def __init__(self) -> None:
        # The labels of a mask or a text are counted in a tensor with a bin for each value, since a Python loop over
        # them would take longer than loading them. The counter takes single labels, and those that have no bin.
        self._bins = torch.zeros(0, dtype=torch.int64, device="cpu")
        self._counter: Counter[int] = Counter()
        # Counting a text or a small mask costs as much as counting many, so they wait and are joined.
        self._waiting: list[Tensor] = []

    def add(self, labels: Labels) -> None:
        if isinstance(labels, int):
            self._counter[labels] += 1
        elif labels.numel() > _MOST_LABELS_TO_JOIN:
            self._add_tensor(labels.flatten())
        elif labels.numel():
            self._waiting.append(labels.flatten().clone())  # A dataset may refill the same buffer for each sample.

    def finish(self) -> None:
        """Count the labels that wait. Call it after the last `add`."""
        if self._waiting:
            self._add_tensor(torch.cat(self._waiting))
            self._waiting.clear()

    def merge(self, other: Self) -> None:
        self._counter.update(other._counter)
        self._add_bins(other._bins, start=0)

    def to_dict(self) -> dict[int, int]:
        """Return the count of each label that occurred, in ascending order of the labels."""
        (used,) = self._bins.nonzero(as_tuple=True)
        counts = Counter(dict(zip((used + _LOWEST).tolist(), self._bins[used].tolist(), strict=True))) + self._counter
        return dict(sorted(counts.items()))

    def _add_tensor(self, labels: Tensor) -> None:
        low, high = map(int, labels.aminmax())
        if low < _LOWEST or high > _HIGHEST:
            values, counts = labels.unique(return_counts=True)
            self._counter.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        elif low < 0:
            self._add_bins((labels.long() - _LOWEST).bincount(), start=0)
        else:
            self._add_bins(labels.bincount(), start=-_LOWEST)

    def _add_bins(self, bins: Tensor, start: int) -> None:
        end = start + len(bins)
        if end > len(self._bins):
            self._bins = torch.cat([self._bins, bins.new_zeros(end - len(self._bins))])
        self._bins[start:end] += bins


@dataclasses.dataclass
class ScanResult:
    size: int = 0
    bad: list[BadSample] = dataclasses.field(default_factory=list)
    non_finite: list[BadSample] = dataclasses.field(default_factory=list)
    counts: LabelCounts = dataclasses.field(default_factory=LabelCounts)
    #: Whether any sample had a label, and the complaint about the first that lacked its field.
    has_label: bool = False
    missing_label: str | None = None
    is_complete: bool = True
    #: Sentences for the report's conclusion.
    remarks: list[str] = dataclasses.field(default_factory=list)
    #: A checksum of a stream's first samples.
    checksum: int = 0
    #: The worker that has read this part of a stream.
    worker: int = 0

    def add(self, sample: Any, judgement: Judgement) -> None:
        self.size += 1
        if judgement.bad is not None:
            self.bad.append(name_by_sample(judgement.bad, sample))
        if judgement.non_finite is not None:
            self.non_finite.append(name_by_sample(judgement.non_finite, sample))
        if judgement.labels is not None:
            self.counts.add(judgement.labels)
            self.has_label = True
        elif judgement.lacks_label:
            self.missing_label = self.missing_label or str(judgement.error)

    def finish(self) -> Self:
        self.counts.finish()
        return self

    def merge(self, other: Self) -> None:
        self.size += other.size
        self.bad += other.bad
        self.non_finite += other.non_finite
        self.counts.merge(other.counts)
        self.has_label |= other.has_label
        self.missing_label = self.missing_label or other.missing_label
        self.is_complete &= other.is_complete
        self.remarks += [remark for remark in other.remarks if remark not in self.remarks]
        self.checksum += other.checksum

    @property
    def lacks_labels(self) -> bool:
        return self.missing_label is not None and not self.has_label


def join(parts: Sequence[ScanResult]) -> ScanResult:
    whole = ScanResult()
    for part in parts:
        whole.merge(part)
    for samples in (whole.bad, whole.non_finite):
        samples.sort(key=lambda bad: bad.sample)
    return whole


def join_streams(parts: Sequence[ScanResult], readers: str) -> ScanResult:
    """Join what several workers or ranks have read of a stream, in the order in which they would take turns."""
    first, *others = [(part.size, part.checksum, part.counts.to_dict(), part.bad, part.non_finite) for part in parts]
    if others and parts[0].size and all(other == first for other in others):
        remark = f"All {len(parts)} {readers} read the same samples, so the stream does not split itself among them."
        parts[0].remarks.append(f"{remark} Each is counted once here, but training would get it {len(parts)} times.")
        return parts[0]

    def renumber(samples: list[BadSample], own: int) -> None:
        for number, bad in enumerate(samples):
            earlier = sum(min(part.size, bad.sample + (reader < own)) for reader, part in enumerate(parts))
            samples[number] = dataclasses.replace(bad, sample=earlier)

    for reader, part in enumerate(parts):
        renumber(part.bad, reader)
        renumber(part.non_finite, reader)
    return join(parts)
