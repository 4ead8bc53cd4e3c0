"""Counts how often each label occurs."""

from collections import Counter
from typing import Self

import torch
from torch import Tensor

from .labels import Labels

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
