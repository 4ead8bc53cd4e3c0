"""`audit` and its result. All else is imported only when it is called."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .bad_sample import BadSample


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. It prints as a short report."""

    __module__ = "gpuguard"

    #: The bad samples, in the dataset's order.
    bad: list[BadSample]
    #: How often each label occurs, bad and ignored ones included.
    counts: dict[int, int]
    #: The samples that hold a NaN or an infinity, in the same form. That alone is not bad, since it may be meant.
    non_finite: list[BadSample] = field(default_factory=list, kw_only=True)
    #: False if an exception ended a stream. All else here is then about the part that was read.
    complete: bool = field(default=True, kw_only=True)
    # Stored pickles hold these three names: the dataset's length, `num_classes` and `ignore_index`.
    _size: int = field(kw_only=True)
    _classes: int | None = field(kw_only=True)
    _ignored: int | None = field(kw_only=True)
    _class_names: tuple[str, ...] | None = field(default=None, kw_only=True)
    #: What the reading has shown about the dataset as a whole.
    _remarks: tuple[str, ...] = field(default=(), kw_only=True)

    @functools.cached_property
    def good(self) -> list[int]:
        """The indices that are not in `bad`, for `torch.utils.data.Subset` or Hugging Face's `select`."""
        bad_indices = {bad.sample for bad in self.bad}
        return [index for index in range(self._size) if index not in bad_indices]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.2.0 did not look for NaNs, and 0.3.0 noted a stream's early end only in its last sample's error.
        complete = not any("read no further" in (bad.error or "") for bad in state["bad"][-1:])
        vars(self).update({"non_finite": [], "complete": complete, **state})

    def __repr__(self) -> str:
        from .report import format_audit

        return format_audit(self)


def audit(
    dataset: Any,
    num_classes: int | None = None,
    *,
    key: str | int | Callable[[Any], object] | None = None,
    ignore_index: int | None = -100,
    num_workers: int = 0,
    process_group: Any = None,
) -> Audit:
    """Read a dataset once, count its labels, and list the samples that are bad or hold a NaN or an infinity.

        report = gpuguard.audit(dataset, 19, key="mask", ignore_index=255, num_workers=8)
        print(report)
        dataset = torch.utils.data.Subset(dataset, report.good)

    Args:
        dataset: Anything that a DataLoader takes.
        num_classes: Labels must be in 0..num_classes-1. For token ids, give the number of rows in the table.
            Leave it out for data with no class labels.
        key: The label's name or position in a sample, or a function from a sample to its label. By default
            it is the second of a pair, or the one field called label, labels, target or mask. A label may be
            an int, a list, a NumPy array, a tensor or a PIL image.
        ignore_index: One more value to allow, or None.
        num_workers: How many processes read, as in a DataLoader. With 0, this process does.
        process_group: A group of `torch.distributed`, all of whose ranks must make this call. Each reads its part,
            and all get the whole report. A stream must split itself among the ranks, as it does for training.

    A sample that cannot be read, or whose label is not a whole number, is listed with its error.
    """
    import torch  # noqa: F401  (Its import starts the guards, which must not find one of our modules half imported.)

    from .._diagnose.files.files import class_names
    from .judge import Judge
    from .scan import scan

    judge = Judge(num_classes, key, ignore_index)
    result = scan(dataset, judge, num_workers, process_group)
    return Audit(
        result.bad,
        result.counts.to_dict(),
        non_finite=result.non_finite,
        complete=result.is_complete,
        _size=result.size,
        _classes=judge.num_classes,
        _ignored=judge.ignore_index,
        _class_names=class_names(dataset),
        _remarks=tuple(result.remarks),
    )
