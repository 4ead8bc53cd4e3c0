"""Hints for class labels."""

import math
import re

from ..._report import kinds as roles
from ..._report.out_of_range import Finding
from ..._where import frames as places
from .common import BY_CLASS, Hint, all_bad_are, has_run_clean, has_zero, is_marker, is_one_past, may_be_binary_mask

_ROLES = (roles.TARGET, roles.LABEL, roles.CTC_LABEL, roles.CLASS)
# Label smoothing, focal and Dice losses and metrics gather or scatter by label. The index follows the dimension.
_BY_LABEL = re.compile(r"""(gather|scatter).*([(,]\s*-?\d,\s*|index=)[\w.\["']*(label|target|y_true)s?\b(?!\()""")


def covers(found: Finding) -> bool:
    if found.role is roles.INDEX and found.site.op in BY_CLASS:
        return not found.in_graph_layer and bool(_BY_LABEL.search(places.source(found.site.place)))
    return found.role in _ROLES


def _can_ignore(found: Finding) -> bool:
    return found.ignored is not None or found.role is roles.LABEL


def _has_no_label(found: Finding) -> bool:
    return found.survey is not None and found.good is None


def _beside_255(found: Finding) -> float:
    """The largest other bad value, if they are all positive and end at 255. Else 0."""
    ends_at_255 = found.bad[0] > 0 and found.bad[1] == 255
    return (ends_at_255 and found.survey and found.survey.largest_below_255) or 0


def _are_few(found: Finding, share: float) -> bool:
    return found.survey is not None and found.survey.bad_count <= share * math.prod(found.shape)


def _is_alone(found: Finding) -> bool:
    return found.survey is not None and found.survey.bad_count == 1


def _may_be_signs(found: Finding) -> bool:
    short = found.good is None and (found.survey is None or found.survey.bad_count < 8)
    return found.size == 2 and all_bad_are(found, -1) and (found.good == (1, 1) or short)


HINTS = (
    # Masks
    Hint(
        "perhaps a binary mask",
        lambda f: may_be_binary_mask(f) and (f.survey is None or has_run_clean(f)),
        "If the mask holds only 0 and 255, then 255 is its foreground: map it to 1. Look at its other values first. "
        "{audit} counts them.",
    ),
    Hint(
        "binary mask, one channel",
        lambda f: may_be_binary_mask(f) and f.size == 1,
        "This looks like a binary mask of 0 and 255. Map 255 to 1 when you load it, and give the model two output "
        "channels or use a binary loss.",
    ),
    Hint(
        "binary mask",
        may_be_binary_mask,
        "This looks like a binary mask of 0 and 255. Map 255 to 1 when you load it.",
    ),
    Hint(
        "interpolated mask",
        lambda f: len(f.shape) >= 2 and f.size < 128 and _beside_255(f) >= min(128, 2 * f.size + 16),
        "Values between the labels and 255 suggest a mask that was resized with interpolation, saved as JPEG, or "
        "drawn in shades of grey. Resize with mode='nearest', then map its values to class numbers.",
    ),
    Hint(
        "void and more",
        lambda f: f.size < 250 and _beside_255(f),
        "255 usually marks unlabelled pixels, but other labels are out of range too. Check the number of classes, "
        "and how the mask's values are mapped to them. {audit} counts them.",
    ),
    # Markers for "no label"
    Hint(
        "signs",
        _may_be_signs,
        "If the two classes are -1 and 1, map -1 to 0. If -1 marks a missing label, leave those entries out.",
    ),
    Hint(
        "unlabelled",
        lambda f: is_marker(f) and _has_no_label(f),
        "This batch has no labels at all, only {value}, as in a test split whose labels are withheld. Leave such "
        "data out of the loss: with every label ignored, its mean would be NaN.",
    ),
    Hint(
        "perhaps unlabelled",
        lambda f: f.survey is None and f.value == -1 and _can_ignore(f),
        "If -1 marks some labels to skip, pass ignore_index=-1. If a whole split has no labels, leave it out of the "
        "loss, whose mean would be NaN. If -1 is a class, add 1 to every label. {audit} tells which.",
    ),
    Hint(
        "two markers",
        lambda f: is_marker(f) and f.survey and f.survey.has_ignored,
        "{value} usually marks labels to skip, and this batch also has {ignored} for that. Only one value can be "
        "ignored, so if both mean the same, map {value} to {ignored}.",
    ),
    Hint(
        "marker or shift",
        lambda f: all_bad_are(f, -1) and _can_ignore(f) and f.good and f.good[1] < f.high,
        "Either -1 marks labels to skip, which takes ignore_index=-1, or it is a class and every label needs 1 "
        "added. {audit} tells which: in the second case, {high} never occurs.",
    ),
    Hint(
        "void",
        lambda f: is_marker(f) and f.value == 255 and _can_ignore(f),
        "255 usually marks unlabelled pixels. If so, pass ignore_index=255.",
    ),
    Hint(
        "other marker",
        lambda f: is_marker(f) and _can_ignore(f),
        "{value} usually marks labels to skip, but ignore_index is {ignored}. If so, pass ignore_index={value}, or "
        "change the marker in the data.",
    ),
    Hint(
        "marker without ignore_index",
        is_marker,
        "{value} usually marks void or unlabelled entries, but {op} has no ignore_index. If so, replace them with 0 "
        "first, and mask them out of the result.",
    ),
    Hint(
        "negative",
        lambda f: f.bad[0] < 0,
        "Labels count from 0. Either a few samples are corrupt, or the labels must be mapped to 0..{high}. {audit} "
        "tells which.",
    ),
    # Past the end. A larger head silences each of these, and so is never advised alone.
    Hint(
        "few after clean batches",
        lambda f: has_run_clean(f) and (_is_alone(f) or _are_few(f, 0.1)),
        "Few values are bad and {clean:,} earlier batches were clean, so look at this sample first. If {value} is a "
        "real class, {head} is too small. {audit} tells which.",
    ),
    Hint(
        "after clean batches",
        has_run_clean,
        "{clean:,} earlier batches were clean, so look at this batch's data first. If {value} is a real class that "
        "comes late or rarely, {head} is too small. {audit} tells which.",
    ),
    Hint(
        "outlier",
        lambda f: _are_few(f, 0.01) or (_is_alone(f) and f.good and f.value >= 2 * f.size + 1),
        "Few values are bad, so look at this position first: it may be a mistyped annotation. If {value} is a real "
        "class, {head} is too small. {audit} tells which.",
    ),
    Hint(
        "no room for the blank",
        lambda f: f.role is roles.CTC_LABEL and is_one_past(f),
        "The blank takes one of the {size} classes. If the alphabet has {size} symbols besides, {needs}.",
    ),
    Hint(
        "one short",
        lambda f: is_one_past(f) and has_zero(f),
        "Labels count from 0, so {head} may be one short: {needs}. Or {value} is no class, but padding or a mistake "
        "in the data. {audit} tells which.",
    ),
    Hint(
        "labels from 1",
        is_one_past,
        "Either the labels start at 1 and need 1 subtracted, or {head} is one short and {needs}. {audit} tells which.",
    ),
    Hint(
        "class count",
        lambda f: True,
        "Either there are more classes than {size}, and {needs}, or the labels are corrupt, or are codes that must be "
        "mapped to 0..{high}. {audit} tells which.",
    ),
)
