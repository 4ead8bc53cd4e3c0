"""What the counts of a dataset's labels suggest.

Counts show how common a bad label is, which one batch cannot. That settles three causes: a few corrupt samples, labels
that start at 1, and more classes than were given. Any other is left to `label_hints`, as it is for a finding.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .class_list import advise_on_stray_folders
from .label_hints import LabelFacts, hint_by_classes, hint_by_range, hint_by_value

# A label is rare if a typical class is more than this many times as common.
_RARE = 4
_MOST_OUTLIERS = 5
# So many bad samples are few in any dataset that is mostly good.
_FEW = 3


class Survey(NamedTuple):
    """What was learnt of a dataset's labels."""

    #: How often each label occurs, bad and ignored ones included.
    counts: Mapping[int, int]
    #: It is None if the labels were not checked.
    num_classes: int | None
    ignore_index: int | None
    #: How many samples could be read, and how many of those have a label that is out of range.
    samples: int
    bad_samples: int
    #: The dataset's own `classes`, if it has them.
    classes: Sequence[str]


def conclude(survey: Survey) -> str:
    """Return what the counts say about the cause of the bad labels."""
    counted = {label: count for label, count in survey.counts.items() if label != survey.ignore_index}
    good = {label: count for label, count in counted.items() if 0 <= label < (survey.num_classes or 0)}
    bad = {label: count for label, count in counted.items() if label not in good}
    if survey.num_classes is None:
        conclusion = "No label was checked, since num_classes was not given."
    elif not counted:
        conclusion = "No label was found to check."
    elif not bad:
        conclusion = "Every label that was read is in range."
    else:
        rare_below = statistics.median(good.values() or [0]) / _RARE
        # One corrupt label must not hide what is wrong with all the others. Many rare labels do have one cause, such
        # as masks that were resized with interpolation.
        outliers = [label for label in bad if bad[label] < rare_below and label not in range(len(survey.classes))]
        if len(outliers) > _MOST_OUTLIERS or len(outliers) == len(bad):
            outliers = []
        others = {label: count for label, count in bad.items() if label not in outliers}
        conclusion = _cause(survey, survey.num_classes, good, others, rare_below)
        if outliers:
            conclusion += f" Rare labels are out of range too, and may be corrupt: {', '.join(map(str, outliers))}."

    # With a head that is large enough for it, a folder that is no class is trained on in silence.
    stray_folders = advise_on_stray_folders(survey.classes)
    return f"{conclusion} {stray_folders}" if stray_folders and stray_folders not in conclusion else conclusion


def _cause(survey: Survey, num_classes: int, good: dict[int, int], bad: dict[int, int], rare_below: float) -> str:
    """Return the likely cause, if all these bad labels have the same."""
    # Where the labels start at 1, a few corrupt ones may still be 0.
    seen = [label for label, count in good.items() if label != 0 or count >= rare_below]
    has_many_labels_per_sample = sum(survey.counts.values()) > survey.samples
    labels = LabelFacts(
        num_classes=num_classes,
        bad=(min(bad), max(bad)),
        good=(min(seen), max(seen)) if seen else None,
        bad_count=sum(bad.values()),
        largest_below_255=max((label for label in bad if label < 255), default=None),
        ignore_index=survey.ignore_index,
        has_ignored=survey.ignore_index in survey.counts,
        may_be_mask=has_many_labels_per_sample,
        may_be_sequence=has_many_labels_per_sample,
        classes=survey.classes,
    )
    are_few = survey.bad_samples <= max(_FEW, survey.samples / 20) and 2 * survey.bad_samples < survey.samples
    are_common = not are_few or (survey.bad_samples > 1 and statistics.median(bad.values()) >= rare_below)
    labels_between = sum(num_classes <= label <= max(bad) for label in survey.counts)
    follow_the_last_class = min(bad) > 0 and max(bad) < num_classes + 2 * labels_between
    may_start_at_one = num_classes in bad and not labels.has_zero

    if by_classes := hint_by_classes(labels):
        return by_classes
    if are_few and not (follow_the_last_class or may_start_at_one or labels.only_marker_is_bad):
        return "A few samples look corrupt, and the rest fit the class count. Correct them, or leave them out."
    if by_value := hint_by_value(labels):
        return by_value
    if are_common and may_start_at_one and len(bad) == 1 and 0 not in good and len(good) == num_classes - 1:
        return (
            f"The labels start at 1: they run from 1 to {num_classes}, and 0 never occurs. Subtract 1 from each that "
            "is not ignored."
        )
    is_enough_to_tell = are_common and (survey.bad_samples > _FEW or not are_few)
    if is_enough_to_tell and follow_the_last_class and labels.has_zero and not labels.may_be_tokens:
        return f"There are more classes than the {num_classes} given: {labels.fields['needs']}."
    return hint_by_range(labels)
