"""`audit` and its report. torch is imported when it is called."""

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._settings import integer

_SHOWN_LABELS, _SHOWN_SAMPLES, _WIDTH = 24, 10, 110


@dataclass(frozen=True, slots=True)
class BadSample:
    sample: int  # its index in the dataset
    source: str | None = None  # its file
    value: int | None = None  # the first bad label
    position: tuple[int, ...] | None = None
    count: int | None = None  # of its bad labels
    error: str | None = None  # why it has no labels to check

    def __str__(self) -> str:
        name = ", ".join(filter(None, [f"dataset[{self.sample}]", self.source]))
        if self.error:
            return f"{name}: {textwrap.shorten(self.error, 2 * _WIDTH)}"
        place = f" at {list(self.position)}" if self.position else ""
        others = f", the first of {self.count:,}" if self.count != 1 else ""
        return f"{name}: label {self.value}{place}{others}"


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. It prints as a short report."""

    __module__ = "gpuguard"

    #: The bad samples, in the dataset's order: each has `sample`, `source`, `value`, `position`, `count` and `error`.
    bad: list[BadSample]
    #: How often each label occurs, bad and ignored ones included.
    counts: dict[int, int]
    _size: int = field(kw_only=True)
    _classes: int = field(kw_only=True)
    _ignored: int | None = field(kw_only=True)

    def __repr__(self) -> str:
        from .judging.conclusion import conclude

        inside = {n: count for n, count in self.counts.items() if 0 <= n < self._classes and n != self._ignored}
        outside = {n: count for n, count in self.counts.items() if n not in inside and n != self._ignored}
        unread = sum(each.error is not None for each in self.bad)
        ignored = "" if self._ignored is None else f", or ignore_index={self._ignored}"
        more = [f"and {len(self.bad) - _SHOWN_SAMPLES:,} more, in .bad"] * (len(self.bad) > _SHOWN_SAMPLES)
        seen = self._ignored if self._ignored in self.counts else None
        conclusion = conclude(inside, outside, seen, self._classes, self._size, len(self.bad) - unread, unread)
        rows = {
            "allowed": [f"0..{self._classes - 1}{ignored}"],
            "in range": _counts(inside),
            "ignored": _counts({n: count for n, count in self.counts.items() if n == self._ignored}),
            "out of range": _counts(outside),
            "bad samples": [*map(str, self.bad[:_SHOWN_SAMPLES]), *more],
            "conclusion": textwrap.wrap(conclusion, _WIDTH - 10, break_on_hyphens=False),
        }
        verb = "is" if len(self.bad) == 1 else "are"
        title = f"{len(self.bad):,} of {self._size:,} sample{'s' * (self._size != 1)} {verb} bad"
        return "\n".join([title, *(f"  {name:<14}" + f"\n{'':16}".join(row) for name, row in rows.items() if row)])


def _counts(counts: Mapping[int, int]) -> list[str]:
    """Lines of "label: count". A long list keeps both its ends."""
    labels, half = list(counts), _SHOWN_LABELS // 2
    shown = labels if len(labels) <= _SHOWN_LABELS else labels[:half] + labels[-half:]
    words = [f"{label}:_{counts[label]:,}" for label in shown]  # wrap must not split a pair
    if len(shown) < len(labels):
        words.insert(half, f"({len(labels) - len(shown):,}_more,_in_.counts)")
    return [line.replace("_", " ") for line in textwrap.wrap("  ".join(words), _WIDTH - 10, break_on_hyphens=False)]


def audit(
    dataset: Any,
    num_classes: int,
    *,
    key: str | int | Callable[[Any], object] | None = None,
    ignore_index: int | None = -100,
    num_workers: int = 0,
) -> Audit:
    """Read a dataset once, count its labels, and list the samples that have one out of range.

        report = gpuguard.audit(dataset, 19, key="mask", ignore_index=255, num_workers=8)
        print(report)
        files = [each.source for each in report.bad]

    Args:
        dataset: Anything that a DataLoader takes. An iterable dataset is read in this process.
        num_classes: Labels must be in 0..num_classes-1. For token ids, give the number of rows in the table.
        key: The label's name or position in a sample, or a function from a sample to its label. By default
            it is the second of a pair, or the one field called label, labels, target or mask. A label may be
            an int, a list, a NumPy array, a tensor or a PIL image.
        ignore_index: One more value to allow, or None.
        num_workers: How many processes read, as in a DataLoader.

    A sample that cannot be read, or whose label is no whole number, is listed with its error.
    """
    classes, workers = integer("num_classes", num_classes), integer("num_workers", num_workers)
    ignored = None if ignore_index is None else integer("ignore_index", ignore_index)
    if classes < 1:
        raise ValueError(f"num_classes must be at least 1, not {classes}.")
    if workers < 0:
        raise ValueError(f"num_workers must be 0 or more, not {workers}.")

    from .judging.scan import scan

    tally = scan(dataset, classes, key, ignored, workers)
    return Audit(tally.bad, tally.counts(), _size=tally.size, _classes=classes, _ignored=ignored)
