"""What an audit has found in a part of a dataset, and how the parts are put together."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, Self

import torch
from torch import Tensor

from .bad_sample import BadSample
from .judge import Judge, Judgement
from .label_counts import LabelCounts
from .labels import extremes
from .reading import name_by_sample

_LABELS_TO_JOIN = 2**17
_SAMPLES_TO_JOIN = 512
_MOST_FIELDS = 8  # A longer list is data.


@dataclasses.dataclass
class ScanResult:
    size: int = 0
    bad: list[BadSample] = dataclasses.field(default_factory=list)
    non_finite: list[BadSample] = dataclasses.field(default_factory=list)
    counts: LabelCounts = dataclasses.field(default_factory=LabelCounts)
    #: Whether any sample had the label's field, and the complaint about the first that did not.
    has_label: bool = False
    missing_label: str | None = None
    is_complete: bool = True
    #: Sentences for the report's conclusion.
    remarks: list[str] = dataclasses.field(default_factory=list)
    #: A checksum of a stream's first samples.
    checksum: int = 0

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


class Collector:
    """Gathers judgements into a result.

    Counting and checking a text or a small mask costs as much as doing so for many, and more than loading it. So the
    labels of several samples are joined, and the samples are checked one by one only if that finds a bad label.
    """

    def __init__(self, judge: Judge) -> None:
        self.result = ScanResult()
        self._judge = judge
        self._pending: list[tuple[int, Tensor, object]] = []
        self._pending_labels = 0

    def add(self, index: int, sample: Any, judgement: Judgement) -> None:
        result = self.result
        result.size += 1
        if judgement.non_finite is not None:
            result.non_finite.append(name_by_sample(judgement.non_finite, sample))
        if judgement.lacks_label:
            result.missing_label = result.missing_label or str(judgement.error)
        elif sample is not None:
            result.has_label = True

        bad = judgement.bad
        labels = judgement.labels
        if bad is None and isinstance(labels, Tensor) and labels.numel() < _LABELS_TO_JOIN:
            # A dataset may refill the same buffer for each sample.
            self._pending.append((index, labels.clone(), _naming_fields(sample)))
            self._pending_labels += labels.numel()
            if self._pending_labels >= _LABELS_TO_JOIN or len(self._pending) >= _SAMPLES_TO_JOIN:
                self._check_pending()
        elif labels is not None:
            result.counts.add(labels)
            bad = bad or self._judge.find_out_of_range(index, labels)
        if bad is not None:
            result.bad.append(name_by_sample(bad, sample))

    def finish(self) -> ScanResult:
        self._check_pending()
        return self.result

    def _check_pending(self) -> None:
        if not self._pending:
            return
        joined = torch.cat([labels.flatten() for _, labels, _ in self._pending])
        self.result.counts.add(joined)
        if not self._judge.allows(extremes(joined, self._judge.ignore_index)):
            for index, labels, fields in self._pending:
                if bad := self._judge.find_out_of_range(index, labels):
                    self.result.bad.append(name_by_sample(bad, fields))
        self._pending.clear()
        self._pending_labels = 0


def _naming_fields(sample: Any, depth: int = 1) -> Any:
    """Return the fields that may hold a sample's id or file, so that its images need not be kept."""
    if isinstance(sample, (tuple, list)):
        items: Any = enumerate(sample[:_MOST_FIELDS])
    else:
        items = (sample if isinstance(sample, Mapping) else getattr(sample, "__dict__", {})).items()
    fields = {}
    for key, part in items:
        if isinstance(part, (str, int, PurePath)):
            fields[key] = part
        elif type(part) is dict and depth:
            fields[key] = _naming_fields(part, depth - 1)
    return fields
