"""Counts labels and keeps the bad samples. Labels come in groups, since one tensor operation costs many samples."""

import contextlib
import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..audit import BadSample
from .fields import to_tensor

_DENSE = 2**20  # labels below this are counted in a tensor, which is quicker for a whole vocabulary


class Tally:
    def __init__(self, classes: int, ignored: int | None) -> None:
        self.classes, self.ignored = classes, ignored
        self.size = 0  # of the samples seen
        self.bad: list[BadSample] = []
        self.labelled = False  # whether any sample had the label's field
        self.unlabelled: str | None = None  # what was wrong with the first that had not
        self._sparse: Counter[int] = Counter()
        self._dense: Tensor | None = None

    def counts(self) -> dict[int, int]:
        dense = [] if self._dense is None else self._dense.tolist()
        counts = dict(itertools.compress(enumerate(dense), dense))
        counts |= {label: count + counts.get(label, 0) for label, count in self._sparse.items()}
        return dict(sorted(counts.items())) if self._sparse else counts

    def merge(self, other: Self) -> None:
        self.size += other.size
        self.bad += other.bad
        self.labelled |= other.labelled
        self.unlabelled = self.unlabelled or other.unlabelled
        self._sparse.update(other._sparse)
        if other._dense is not None:
            self._add_dense(other._dense)

    def add_error(self, index: int, error: Exception, remark: str = "") -> None:
        self.bad.append(BadSample(index, error=f"{type(error).__name__}: {error}{remark}"))

    def add(self, indices: Sequence[int], labels: list[Any]) -> None:
        with contextlib.suppress(Exception):  # taking them one by one shows which is at fault
            self._add(indices, labels)
            return
        for index, label in zip(indices, labels, strict=True):
            try:
                self._add([index], [label])
            except Exception as error:
                self.add_error(index, error)

    def _add(self, indices: Sequence[int], labels: list[Any]) -> None:
        """Counts nothing if it raises."""
        if set(map(type, labels)) <= {int}:
            return self._add_numbers(indices, labels)
        joined, shapes = _join(labels)
        values = _whole(joined)
        if not any(shapes):
            return self._add_numbers(indices, values.tolist())
        if any(map(self._is_bad, self._count(values))):
            self._add_bad(indices, shapes, values.long())
        return None

    def _is_bad(self, label: int) -> bool:
        return not 0 <= label < self.classes and label != self.ignored

    def _add_numbers(self, indices: Sequence[int], labels: list[int]) -> None:
        self._sparse.update(labels)
        if outside := set(filter(self._is_bad, set(labels))):
            pairs = zip(indices, labels, strict=True)
            self.bad += [BadSample(index, None, label, (), 1) for index, label in pairs if label in outside]

    def _count(self, values: Tensor) -> list[int]:
        """Returns the distinct labels that may be bad."""
        if not values.numel():
            return []
        low, high = map(int, values.aminmax())
        if high - low >= _DENSE or high >= _DENSE:
            labels, counts = values.unique(return_counts=True)
        else:
            low = min(low, 0)
            bins = torch.bincount(values - low if low else values)
            if low == 0 and high < self.classes:
                self._add_dense(bins)
                return []
            dense = bins[-low : self.classes - low]
            self._add_dense(dense.clone())
            dense.zero_()
            places = bins.nonzero().reshape(-1)
            labels, counts = places + low, bins[places]
        found = dict(zip(labels.tolist(), counts.tolist(), strict=True))
        self._sparse.update(found)
        return list(found)

    def _add_dense(self, counts: Tensor) -> None:
        if self._dense is not None:
            shorter, counts = sorted([self._dense, counts], key=len)
            counts[: len(shorter)] += shorter
        self._dense = counts

    def _add_bad(self, indices: Sequence[int], shapes: list[torch.Size], values: Tensor) -> None:
        is_bad = (values < 0) | (values >= self.classes)
        places = (is_bad if self.ignored is None else is_bad & (values != self.ignored)).nonzero().reshape(-1)
        starts = [0, *itertools.accumulate(shape.numel() for shape in shapes)]
        ranks = torch.searchsorted(places, torch.tensor(starts, device="cpu")).tolist()
        for index, shape, start, (first, end) in zip(indices, shapes, starts, itertools.pairwise(ranks), strict=False):
            if first < end:
                place = int(places[first])
                self.bad.append(BadSample(index, None, int(values[place]), _unravel(place - start, shape), end - first))


def _join(labels: list[Any]) -> tuple[Tensor, list[torch.Size]]:
    """All values in a row, and each label's shape."""
    kind, *others = set(map(type, labels))
    stack = {"torch": torch.stack, "numpy": getattr(sys.modules.get("numpy"), "array", None)}.get(kind.__module__)
    if stack and not others:
        with contextlib.suppress(RuntimeError, ValueError):  # unequal shapes
            stacked = to_tensor(stack(labels))
            return stacked.reshape(-1), [stacked.shape[1:]] * len(labels)
    tensors = [to_tensor(label) for label in labels]
    return torch.cat([each.reshape(-1) for each in tensors]), [each.shape for each in tensors]


def _whole(values: Tensor) -> Tensor:
    if not values.is_floating_point():
        return values
    whole = values.long()
    if len(broken := values[(whole != values) | values.isinf()]):
        raise ValueError(f"the label holds {broken[0].item():.7g}, which is not a whole number")
    return whole


def _unravel(place: int, shape: Sequence[int]) -> tuple[int, ...]:
    """torch.unravel_index imports SymPy."""
    position: tuple[int, ...] = ()
    for size in reversed(shape):
        place, index = divmod(place, size)
        position = (index, *position)
    return position
