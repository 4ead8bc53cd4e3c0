"""Decides whether a sample is bad. `audit` and `skip_bad` share this judgement."""

from typing import Any, NamedTuple

import torch

from .._settings import integer
from .bad_sample import BadSample
from .keys import MissingLabelError, find_label, validate_key
from .labels import Labels, extremes, locate_out_of_range, to_labels
from .non_finite import NanPlace, find_nan


class TooManyBadSamplesError(RuntimeError):
    """`skip_bad` has met more bad samples than it may replace."""


#: These are faults of the program or of the machine, and say nothing about a sample.
_NOT_THE_SAMPLES_FAULT = (
    NameError,
    ImportError,
    SyntaxError,
    MemoryError,
    torch.cuda.OutOfMemoryError,
    TooManyBadSamplesError,
)


class Judgement(NamedTuple):
    """What was learnt of one sample."""

    #: Why the sample cannot be read, or which of its labels is out of range.
    bad: BadSample | None = None
    #: Where it holds a NaN.
    nan: BadSample | None = None
    #: Its labels, if it has any, and the lowest and the highest of those that are not ignored.
    labels: Labels | None = None
    extremes: tuple[int, ...] = ()
    #: The exception that made it bad, if one did.
    error: Exception | None = None

    @property
    def lacks_label(self) -> bool:
        return isinstance(self.error, MissingLabelError)


class Judge:
    """Holds the user's criteria, which it validates, and applies them to one sample at a time."""

    def __init__(self, num_classes: int | None, key: object, ignore_index: int | None) -> None:
        self.num_classes = None if num_classes is None else integer("num_classes", num_classes)
        self.key = validate_key(key)
        self.ignore_index = None if ignore_index is None else integer("ignore_index", ignore_index)
        if self.num_classes is not None and self.num_classes < 1:
            raise ValueError(f"num_classes must be at least 1, not {self.num_classes}.")
        if self.num_classes is None and (self.key is not None or self.ignore_index not in (None, -100)):
            name = "ignore_index" if self.key is None else "key"
            raise ValueError(
                f"{name} was given without num_classes, so no label would be checked. "
                f"Pass num_classes too, or leave {name} out if the data has no class labels."
            )

    def judge(self, index: int, sample: Any) -> Judgement:
        """Judge a sample that was read."""
        judgement = self.judge_all_but_range(index, sample)
        labels = judgement.labels
        if labels is None:
            return judgement
        ends = extremes(labels, self.ignore_index)
        bad = None if self.allows(ends) else self.find_out_of_range(index, labels)
        return Judgement(bad, judgement.nan, labels, ends)

    def judge_all_but_range(self, index: int, sample: Any) -> Judgement:
        """Judge a sample and take its labels, for a caller that checks the range of many samples at once."""
        nan = None
        try:
            if sample is None:  # Many datasets return None for a file that they could not read.
                raise TypeError("the sample is None")
            place = find_nan(sample)
            nan = None if place is None else _describe_nan(index, place)
            if self.num_classes is None:
                return Judgement(None, nan)
            return Judgement(None, nan, to_labels(find_label(sample, self.key)))
        except Exception as error:
            return self.judge_error(index, error)._replace(nan=nan)

    def allows(self, ends: tuple[int, ...]) -> bool:
        """Return True if labels with these `extremes` are all in range."""
        return not ends or self.num_classes is None or (ends[0] >= 0 and ends[-1] < self.num_classes)

    def find_out_of_range(self, index: int, labels: Labels) -> BadSample | None:
        """Return the record of a sample with these labels, if one of them is out of range."""
        if self.num_classes is None or self.allows(extremes(labels, self.ignore_index)):
            return None
        value, position, count = locate_out_of_range(labels, self.num_classes, self.ignore_index)
        return BadSample(index, value=value, position=position, count=count)

    def judge_error(self, index: int, error: Exception, remark: str = "") -> Judgement:
        """Judge a sample that raised an exception, or raise that again if the sample is not at fault."""
        if isinstance(error, _NOT_THE_SAMPLES_FAULT):
            raise error
        kind = "ValueError" if isinstance(error, MissingLabelError) else type(error).__name__
        return Judgement(BadSample(index, error=f"{kind}: {error}{remark}"), error=error)


def _describe_nan(index: int, place: NanPlace) -> BadSample:
    field = "".join(f"[{key!r}]" for key in place.keys)
    position = f" at {list(place.position)}" if place.position else ""
    others = f", the first of {place.total:,}" if place.total > 1 else ""
    error = f"NaN in sample{field}{position}{others}"
    return BadSample(index, position=place.position, count=place.total, error=error)
