"""Counts how often each label occurs."""

from collections import Counter
from typing import Self

import torch
from torch import Tensor

from .labels import Labels

_MAX_BINS = 2**20
_MOST_LABELS_TO_JOIN = 2**12


class LabelCounts:
    """The counts of the labels seen so far. Its size grows with the number of classes, and not of samples."""

    def __init__(self) -> None:
        # The labels of a mask or a text are counted in a tensor with a bin for each value from 0 on, since a Python
        # loop over them would take longer than loading them. The counter takes single, negative and huge labels.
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
        self._add_bins(other._bins)

    def to_dict(self) -> dict[int, int]:
        """Return the count of each label that occurred, in ascending order of the labels."""
        counts = Counter(_nonzero_counts(self._bins, first_label=0))
        counts.update(self._counter)
        return dict(sorted(counts.items()))

    def _add_tensor(self, labels: Tensor) -> None:
        low, high = map(int, labels.aminmax())
        if high - min(low, 0) >= _MAX_BINS:
            values, counts = labels.unique(return_counts=True)
            self._counter.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        elif low < 0:
            bins = (labels.long() - low).bincount()
            self._counter.update(_nonzero_counts(bins[:-low], first_label=low))
            self._add_bins(bins[-low:])
        else:
            self._add_bins(labels.bincount())

    def _add_bins(self, bins: Tensor) -> None:
        missing = len(bins) - len(self._bins)
        if missing > 0:
            self._bins = torch.cat([self._bins, bins.new_zeros(missing)])
        self._bins[: len(bins)] += bins


def _nonzero_counts(bins: Tensor, first_label: int) -> dict[int, int]:
    (offsets,) = bins.nonzero(as_tuple=True)
    return dict(zip((offsets + first_label).tolist(), bins[offsets].tolist(), strict=True))
