"""Logs the samples that `skip_bad` replaces, and raises when they are too many."""

import os
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from .._diagnose.files.files import class_names
from .._diagnose.labels.conclusion import conclude
from .._guard import log
from .bad_sample import BadSample
from .judge import Judge, Judgement, TooManyBadSamplesError
from .label_counts import LabelCounts
from .report import format_summary, wrap_row

#: So many bad samples are replaced whatever the limit, since a share of the first few reads means little.
ALWAYS_ALLOWED = 10
#: So many bad samples in a row raise whatever the limit, since the disk may have gone after a million good ones.
LONGEST_RUN = 100

_SUSPICIOUS_RUN = 6  # Stray bad files hardly ever come so many in a row.
_SHOWN_SAMPLES = 5


class SkipRules(NamedTuple):
    """The arguments of `skip_bad`."""

    judge: Judge
    allow_nan: bool
    limit: float

    def fault(self, judgement: Judgement) -> BadSample | None:
        """Return why the sample must be replaced, or None if it may stay."""
        return judgement.bad or (None if self.allow_nan else judgement.nan)


class _Skipped(NamedTuple):
    #: The line that names the sample, its file and its fault.
    text: str
    #: Its first label that is out of range, if that is its fault.
    label: int | None
    is_unreadable: bool
    #: The complaint, if it lacks the label's field.
    missing_label: str | None


class SkipLog:
    """One process's account of a dataset's bad samples. Its size does not grow with the number of good ones."""

    def __init__(self, dataset: object, rules: SkipRules, size: int | None) -> None:
        self.pid = os.getpid()
        self._dataset = dataset
        self._rules = rules
        self._size = size
        self._logged: set[Hashable] = set()
        self._unlogged: list[str] = []
        self.restart()

    def restart(self) -> None:
        """Start the count anew, for another pass over a stream. What has been logged is not logged again."""
        self._reads = 0
        self._bad: dict[Hashable, _Skipped] = {}
        self._run: set[Hashable] = set()  # The bad samples that were asked for since the last good one.
        self._errors_in_a_row = 0  # This counts the samples that were tried as replacements too.
        self._has_read_good = False
        # Counting all of a good mask's labels would cost too much. Its lowest and highest still show if 0 ever occurs.
        self._good_extremes: Counter[int] = Counter()
        self._bad_samples_labels = LabelCounts()
        self._first_samples: dict[int, int] = {}

    def add_good(self, identity: Hashable, judgement: Judgement, *, is_replacement: bool = False) -> None:
        self._reads += 1
        self._has_read_good = True
        for label in judgement.extremes:
            self._good_extremes[label] += 1
        if self._bad:
            self._bad.pop(identity, None)  # The fault has passed, as that of a network often does.
            self._errors_in_a_row = 0
            if not is_replacement:
                self._run.clear()

    def add_bad(
        self, identity: Hashable, judgement: Judgement, text: str, *, log_key: Hashable, is_replacement: bool = False
    ) -> None:
        """Count a bad sample, and raise if there are too many. It is logged unless `log_key` has been."""
        self._reads += 1
        label = None if judgement.bad is None else judgement.bad.value
        if identity not in self._bad and judgement.labels is not None:
            self._bad_samples_labels.add(judgement.labels)
        if label is not None and self._size is not None and isinstance(identity, int):
            self._first_samples.setdefault(label, identity)
        missing_label = str(judgement.error) if judgement.lacks_label else None
        self._bad[identity] = _Skipped(text, label, judgement.error is not None, missing_label)
        if not is_replacement:
            self._run.add(identity)
        self._errors_in_a_row = 0 if judgement.error is None else self._errors_in_a_row + 1
        if log_key not in self._logged:
            self._logged.add(log_key)
            self._unlogged.append(text)

        if len(self._run) >= LONGEST_RUN:
            raise self.error_for_run(len(self._run)) from judgement.error
        if len(self._bad) > max(ALWAYS_ALLOWED, self._rules.limit * self._distinct_reads):
            headline = (
                f"skip_bad found {len(self._bad):,} bad samples among the {self._distinct_reads:,} that this process "
                f"has read, which is more than limit={self._rules.limit:g} allows"
            )
            raise self._error(headline, list(self._bad.values())) from judgement.error

    def log_replaced(self) -> None:
        """Log the new bad samples. This waits for a replacement, so that a wrong `key` gives its error alone."""
        for text in self._unlogged:
            log.warning("gpuguard: skip_bad replaced %s", text)
        self._unlogged.clear()

    def error_for_run(self, length: int) -> Exception:
        """Return the error for so many bad samples in a row."""
        headline = f"skip_bad found {length:,} bad samples in a row"
        if length == 1:
            headline = "skip_bad found a bad sample, and no good one to give in its place"
        return self._error(headline, list(self._bad.values())[-length:])

    @property
    def _distinct_reads(self) -> int:
        return min(self._reads, self._size or self._reads)

    def _error(self, headline: str, skipped: list[_Skipped]) -> Exception:
        if not self._has_read_good and all(sample.missing_label for sample in skipped):
            return ValueError(skipped[0].missing_label)
        rows = {
            "bad samples": [sample.text for sample in skipped[-_SHOWN_SAMPLES:]],
            "conclusion": wrap_row(self._conclude(skipped)),
        }
        if len(skipped) > _SHOWN_SAMPLES:
            rows["bad samples"].append(f"and {len(skipped) - _SHOWN_SAMPLES:,} earlier ones")
        return TooManyBadSamplesError(format_summary(headline, rows))

    def _estimate_counts(self) -> Mapping[int, int]:
        """Return how often each label occurs, assuming that a good mask holds about the same classes as a bad one."""
        counts = self._good_extremes.copy()
        classes = range(self._rules.judge.num_classes or 0)
        samples_per_bad = self._distinct_reads // len(self._bad)
        for label, count in self._bad_samples_labels.to_dict().items():
            counts[label] += count * samples_per_bad if label in classes else count
        return counts

    def _conclude(self, skipped: list[_Skipped]) -> str:
        """Return the likely cause, which is a disk that has gone or else that of the most common kind of fault."""
        out_of_range = sum(sample.label is not None for sample in skipped)
        unreadable = sum(sample.is_unreadable for sample in skipped)
        with_nan = len(skipped) - out_of_range - unreadable
        see_all = "gpuguard.audit lists them all."

        errors_in_run = sum(self._bad[identity].is_unreadable for identity in self._run & self._bad.keys())
        if self._has_read_good and max(errors_in_run, self._errors_in_a_row) >= _SUSPICIOUS_RUN:
            return (
                "Samples could be read until now, and then one after another failed. The disk or the server may have "
                "gone, or a whole part of the data may be missing."
            )
        if out_of_range >= max(unreadable, with_nan):
            judge = self._rules.judge
            conclusion = conclude(
                self._estimate_counts(),
                num_classes=judge.num_classes,
                ignore_index=judge.ignore_index,
                samples=self._distinct_reads,
                out_of_range=sum(sample.label is not None for sample in self._bad.values()),
                unreadable=sum(sample.is_unreadable for sample in self._bad.values()),
                classes=class_names(self._dataset),
                first_samples=self._first_samples,
            )
            return f"{conclusion} This rests on the samples read so far, and gpuguard.audit reads them all."
        if with_nan > unreadable:
            return (
                "These samples hold NaNs. If those mark missing values that the model handles, pass allow_nan=True. "
                f"If not, look for a transform that makes them, such as a division by a zero deviation. {see_all}"
            )
        if not self._has_read_good:
            return (
                "No sample could be read. Check the dataset's paths, its code and `key`: the errors above tell which."
            )
        return (
            f"These samples cannot be read. Repair or remove them, or raise `limit` if so many are expected. {see_all}"
        )
