"""What the counts of a dataset's labels suggest.

Counts show how common a bad label is, which one batch cannot. The hints here use that to settle on one cause, and to
tell apart several causes in one dataset. All else is worded and judged in `label_hints`, as it is for a finding.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from .class_list import advise_on_stray_folders
from .hint import Hint, first_that_fits
from .label_hints import LabelFacts, hint_by_classes, hint_by_range, hint_by_value, is_interpolated, is_marker

# A label is rare if a typical class is more than this many times as common.
_RARE = 4
_MOST_OUTLIERS = 5


@dataclass(frozen=True, kw_only=True)
class _Counts:
    """How often each label occurs, in a dataset that has bad ones. The ignored label is neither good nor bad."""

    good: Mapping[int, int]
    bad: Mapping[int, int]
    num_classes: int
    ignore_index: int | None
    has_ignored: bool
    classes: Sequence[str]
    #: How many samples could be read, and how many of those have a bad label.
    samples: int
    bad_samples: int
    has_many_labels_per_sample: bool

    @cached_property
    def labels(self) -> LabelFacts:
        """The facts that a batch of these labels would show too."""
        return LabelFacts(
            num_classes=self.num_classes,
            bad=(min(self.bad), max(self.bad)),
            good=(min(self.good), max(self.good)) if self.good else None,
            bad_count=sum(self.bad.values()),
            largest_below_255=max((label for label in self.bad if label < 255), default=None),
            ignore_index=self.ignore_index,
            has_ignored=self.has_ignored,
            may_be_mask=self.has_many_labels_per_sample,
            may_be_sequence=self.has_many_labels_per_sample,
            classes=self.classes,
        )

    @cached_property
    def typical_count(self) -> float:
        """How often a typical class occurs."""
        return statistics.median(self.good.values() or [0])

    def is_rare(self, count: float) -> bool:
        return _RARE * count < self.typical_count

    def with_only(self, labels: Sequence[int]) -> Self:
        """Return the counts as if these were the only bad labels."""
        bad = {label: self.bad[label] for label in labels}
        return replace(self, bad=bad, bad_samples=min(self.bad_samples, sum(bad.values())))

    @property
    def few_samples_are_bad(self) -> bool:
        return self.bad_samples <= max(3, self.samples / 20) and 2 * self.bad_samples < self.samples

    @property
    def bad_labels_follow_on(self) -> bool:
        """Whether the bad labels carry on from the last class, with few gaps."""
        if is_interpolated(self.labels):  # Its shades of grey fill every gap up to 255.
            return False
        return min(self.bad) > 0 and max(self.bad) < self.num_classes + 2 * len(self.bad)

    @property
    def bad_labels_are_common(self) -> bool:
        """Whether the bad labels occur about as often as real classes do."""
        is_as_common = not self.is_rare(statistics.median(self.bad.values()))
        return not self.few_samples_are_bad or (is_as_common and self.bad_samples > 1)

    @property
    def may_start_at_one(self) -> bool:
        return self.num_classes in self.bad and not self.labels.has_zero

    @property
    def has_every_label_from_one(self) -> bool:
        """Whether each label from 1 to `num_classes` occurs, and 0 does not."""
        return self.may_start_at_one and len(self.good) == self.num_classes - 1 > 0 and min(self.bad) > 0


def _has_rare_zero(counts: _Counts) -> bool:
    """Return True if the labels would start at 1, but for a few that are 0."""
    is_one_past = counts.labels.only_bad_label_is(counts.num_classes)
    return is_one_past and counts.bad_labels_are_common and 0 in counts.good and counts.is_rare(counts.good[0])


def _are_more_classes(counts: _Counts) -> bool:
    is_enough_to_tell = counts.bad_samples > 3 or not counts.few_samples_are_bad
    look_like_classes = counts.bad_labels_follow_on and counts.bad_labels_are_common and not counts.labels.may_be_tokens
    return look_like_classes and is_enough_to_tell and counts.labels.has_zero


def _is_rare_marker(counts: _Counts) -> bool:
    return counts.few_samples_are_bad and counts.labels.only_marker_is_bad and not counts.labels.may_be_binary_mask


def _may_be_rare_classes(counts: _Counts) -> bool:
    is_just_past = counts.bad_labels_follow_on and not counts.may_start_at_one
    return counts.few_samples_are_bad and is_just_past and not counts.labels.may_be_tokens


def _look_corrupt(counts: _Counts) -> bool:
    has_other_cause = counts.bad_labels_follow_on or counts.may_start_at_one or counts.labels.may_be_binary_mask
    return counts.few_samples_are_bad and not has_other_cause


BY_COUNT: tuple[Hint[_Counts], ...] = (
    Hint(
        "labels start at 1",
        lambda counts: counts.has_every_label_from_one and len(counts.bad) == 1 and counts.bad_labels_are_common,
        "The labels start at 1: they run from 1 to {num_classes}, and 0 never occurs. Subtract 1 from each that is not "
        "ignored.",
    ),
    Hint(
        "labels start at 1, and go on",
        lambda counts: counts.has_every_label_from_one and len(counts.bad) > 1 and counts.bad_labels_follow_on,
        "The labels start at 1, since 0 never occurs. Subtract 1 from each that is not ignored. Some also go beyond "
        "{num_classes}, up to {largest}: either those samples are bad, or there are {largest} classes.",
    ),
    Hint(
        "rare zero",
        _has_rare_zero,
        "{largest} is common and 0 is rare. Either the labels start at 1 and the samples that hold 0 are bad, or there "
        "is one more class, and {needs}.",
    ),
    Hint("more classes", _are_more_classes, "There are more classes than the {num_classes} given: {needs}."),
    Hint("rare marker", _is_rare_marker, "Few samples hold {marker}, so they may be corrupt. {hint_by_value}"),
    Hint(
        "rare classes",
        _may_be_rare_classes,
        "Few samples are bad, and their labels are just past the end. Either they are corrupt, or these are rare "
        "classes, and {needs}.",
    ),
    Hint(
        "corrupt samples",
        _look_corrupt,
        "A few samples look corrupt, and the rest fit the class count. Correct them, or leave them out.",
    ),
)


def _one_cause(counts: _Counts) -> str:
    """Return the likely cause, if all the bad labels have the same."""
    labels = counts.labels
    by_value = hint_by_value(labels)
    by_count = first_that_fits(BY_COUNT, counts, labels.fields | {"hint_by_value": by_value})
    return hint_by_classes(labels) or by_count or by_value or hint_by_range(labels)


def _outliers(counts: _Counts) -> list[int]:
    """Return the few rare bad labels that occur beside common ones, and so have another cause."""
    rare = [
        label
        for label, count in counts.bad.items()
        if counts.is_rare(count) and label not in range(len(counts.classes))
    ]
    # Many rare labels do have one cause, such as masks that were resized with interpolation.
    return rare if len(rare) <= _MOST_OUTLIERS and len(rare) < len(counts.bad) else []


def _describe_outliers(counts: _Counts, first_samples: Mapping[int, int]) -> str:
    places = [
        f"{label} in dataset[{first_samples[label]}]" if label in first_samples else str(label) for label in counts.bad
    ]
    if sum(counts.bad.values()) == 1:
        return f"One sample is bad besides, unless its label is a very rare class: {places[0]}."
    return f"A few samples are bad besides, unless their labels are very rare classes: {', '.join(places)}."


def _marker_among_others(counts: _Counts) -> int | None:
    """Return a marker for "no label" that is common, and stands well apart from the other bad labels."""
    for label in counts.bad:
        others = [other for other in counts.bad if other != label]
        are_near_classes = all(0 < other < min(2 * counts.num_classes + 16, 250) for other in others)
        if others and are_near_classes and not counts.few_samples_are_bad and is_marker(label, counts.num_classes):
            return label
    return None


def _causes(counts: _Counts, first_samples: Mapping[int, int]) -> list[str]:
    """Return the causes of the bad labels. One corrupt label must not hide what is wrong with all the others."""
    outliers = _outliers(counts)
    if outliers:
        common = counts.with_only([label for label in counts.bad if label not in outliers])
        return [*_causes(common, first_samples), _describe_outliers(counts.with_only(outliers), first_samples)]
    marker = _marker_among_others(counts)
    # With two classes, labels such as -1 and 2, or 0, 2 and 255, say too little to be taken one by one.
    if marker is not None and counts.num_classes > 2:
        others = counts.with_only([label for label in counts.bad if label != marker])
        return [_one_cause(counts.with_only([marker])), "Other labels are out of range too.", _one_cause(others)]
    return [_one_cause(counts)]


def conclude(
    counts: Mapping[int, int],
    *,
    num_classes: int | None,
    ignore_index: int | None,
    samples: int,
    out_of_range: int,
    unreadable: int,
    classes: Sequence[str] | None = None,
    first_samples: Mapping[int, int] | None = None,
) -> str:
    """Return what the counts of a dataset's labels say about the cause of the bad ones.

    Args:
        counts: How often each label occurs, bad and ignored ones included.
        num_classes: Labels must be below this. None if they were not checked.
        ignore_index: One more label that is allowed.
        samples: How many samples were looked at.
        out_of_range: How many of them have a label that is out of range.
        unreadable: How many of them could not be read.
        classes: The dataset's own `classes`, if it has them.
        first_samples: For a bad label, the index of the first sample that holds it.
    """
    counted = {label: count for label, count in counts.items() if label != ignore_index}
    good = {label: count for label, count in counted.items() if 0 <= label < (num_classes or 0)}
    bad = {label: count for label, count in sorted(counted.items()) if label not in good}
    if num_classes is None:
        sentences = ["No label was checked, since num_classes was not given."]
    elif not counted:
        sentences = ["No label was found to check."]
        if unreadable:
            sentences.append("See the errors above, and check `key`.")
    elif not bad:
        sentences = ["Every label that could be read is in range." if unreadable else "Every label is in range."]
    else:
        facts = _Counts(
            good=good,
            bad=bad,
            num_classes=num_classes,
            ignore_index=ignore_index,
            has_ignored=ignore_index in counts,
            classes=classes or (),
            samples=samples - unreadable,
            bad_samples=out_of_range,
            has_many_labels_per_sample=sum(counts.values()) > samples,
        )
        sentences = _causes(facts, first_samples or {})

    conclusion = " ".join(sentences)
    # With a head that is large enough for it, a folder that is no class is trained on in silence.
    stray_folders = advise_on_stray_folders(classes or ())
    if stray_folders and stray_folders not in conclusion:
        return f"{conclusion} {stray_folders}"
    return conclusion
