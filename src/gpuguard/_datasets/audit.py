"""`audit` and its report. torch is imported only when `audit` is called."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._settings import integer
from .bad_sample import BadSample
from .report import format_summary, wrap_row

__all__ = ["Audit", "BadSample", "audit"]

_SHOWN_LABELS = 24
_SHOWN_SAMPLES = 10


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. It prints as a short report."""

    __module__ = "gpuguard"

    #: The bad samples, in the dataset's order: each has `sample`, `source`, `value`, `position`, `count` and `error`.
    bad: list[BadSample]
    #: How often each label occurs, bad and ignored ones included.
    counts: dict[int, int]
    #: The samples that hold a NaN, in the same form. That alone is not bad, since NaN may mark a missing value.
    non_finite: list[BadSample] = field(default_factory=list, kw_only=True)
    # Stored pickles hold these three names: the dataset's length, `num_classes` and `ignore_index`.
    _size: int = field(kw_only=True)
    _classes: int | None = field(kw_only=True)
    _ignored: int | None = field(kw_only=True)
    _class_names: tuple[str, ...] | None = field(default=None, kw_only=True)

    @functools.cached_property
    def good(self) -> list[int]:
        """The indices that are not in `bad`, for `torch.utils.data.Subset` or Hugging Face's `select`."""
        bad_indices = {bad.sample for bad in self.bad}
        return [index for index in range(self._size) if index not in bad_indices]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"non_finite": [], **state})  # Version 0.2.0 did not look for NaNs.

    def __repr__(self) -> str:
        rows = {
            **self._label_rows(),
            "bad samples": _format_samples(self.bad, "bad"),
            "with NaN": _format_samples(self.non_finite, "non_finite"),
            "conclusion": wrap_row(self._conclude()),
        }
        noun = "sample" if self._size == 1 else "samples"
        verb = "is" if len(self.bad) == 1 else "are"
        return format_summary(f"{len(self.bad):,} of {self._size:,} {noun} {verb} bad", rows)

    def _label_rows(self) -> dict[str, list[str]]:
        if self._classes is None:
            return {}
        allowed = f"0..{self._classes - 1}"
        if self._ignored is not None:
            allowed += f", or ignore_index={self._ignored}"
        groups: dict[str, dict[int, int]] = {"in range": {}, "ignored": {}, "out of range": {}}
        for label, count in self.counts.items():
            if label == self._ignored:
                groups["ignored"][label] = count
            else:
                groups["in range" if 0 <= label < self._classes else "out of range"][label] = count
        return {"allowed": [allowed], **{name: _format_counts(counts) for name, counts in groups.items()}}

    def _conclude(self) -> str:
        from .._diagnose.labels.conclusion import conclude  # Its tables would slow down `import gpuguard`.

        unreadable = sum(bad.error is not None for bad in self.bad)
        first_samples = {bad.value: bad.sample for bad in reversed(self.bad) if bad.value is not None}
        conclusion = conclude(
            self.counts,
            num_classes=self._classes,
            ignore_index=self._ignored,
            samples=self._size,
            out_of_range=len(self.bad) - unreadable,
            unreadable=unreadable,
            classes=self._class_names,
            first_samples=first_samples,
        )
        if self.non_finite:
            conclusion += " Unless the NaNs mark missing values, leave out the samples in .non_finite too."
        return conclusion


def _format_samples(samples: list[BadSample], attribute: str) -> list[str]:
    lines = [str(sample) for sample in samples[:_SHOWN_SAMPLES]]
    if len(samples) > _SHOWN_SAMPLES:
        lines.append(f"and {len(samples) - _SHOWN_SAMPLES:,} more, in .{attribute}")
    return lines


def _format_counts(counts: Mapping[int, int]) -> list[str]:
    """Return lines of "label: count" pairs. A long list keeps both of its ends."""
    # An underscore stands for a space at which the line must not be wrapped.
    pairs = [f"{label}:_{count:,}" for label, count in counts.items()]
    if len(pairs) > _SHOWN_LABELS:
        half = _SHOWN_LABELS // 2
        pairs[half:-half] = [f"({len(pairs) - _SHOWN_LABELS:,}_more,_in_.counts)"]
    return [line.replace("_", " ") for line in wrap_row("  ".join(pairs))]


def audit(
    dataset: Any,
    num_classes: int | None = None,
    *,
    key: str | int | Callable[[Any], object] | None = None,
    ignore_index: int | None = -100,
    num_workers: int = 0,
) -> Audit:
    """Read a dataset once, count its labels, and list the samples that are bad or hold a NaN.

        report = gpuguard.audit(dataset, 19, key="mask", ignore_index=255, num_workers=8)
        print(report)
        dataset = torch.utils.data.Subset(dataset, report.good)

    Args:
        dataset: Anything that a DataLoader takes. An iterable dataset is read in this process.
        num_classes: Labels must be in 0..num_classes-1. For token ids, give the number of rows in the table.
            Leave it out for data with no class labels.
        key: The label's name or position in a sample, or a function from a sample to its label. By default
            it is the second of a pair, or the one field called label, labels, target or mask. A label may be
            an int, a list, a NumPy array, a tensor or a PIL image.
        ignore_index: One more value to allow, or None.
        num_workers: How many processes read, as in a DataLoader.

    A sample that cannot be read, or whose label is not a whole number, is listed with its error.
    """
    from .._diagnose.files.files import class_names
    from .judge import Judge
    from .scan import scan

    judge = Judge(num_classes, key, ignore_index)
    num_workers = integer("num_workers", num_workers)
    if num_workers < 0:
        raise ValueError(f"num_workers must be 0 or more, not {num_workers}.")
    result = scan(dataset, judge, num_workers)
    return Audit(
        result.bad,
        result.counts.to_dict(),
        non_finite=result.non_finite,
        _size=result.size,
        _classes=judge.num_classes,
        _ignored=judge.ignore_index,
        _class_names=class_names(dataset),
    )
