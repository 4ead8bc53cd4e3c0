"""Hints for indices. An index can mean anything, so these name the meaning that each piece of advice is for."""

import re

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint, first_that_fits
from . import class_labels
from .common import POSITIONS, fields_of, is_one_past_the_end

KINDS = (kinds.INDEX, kinds.FLAT_INDEX, kinds.POOL_INDEX)

# Label smoothing, focal and Dice losses and metrics pass class labels to these operators as indices.
_OPS_THAT_TAKE_LABELS = ("gather", "scatter", "scatter_")
_MAY_BE_LABELS = "These indices may be class labels. {label_hint}"
# Words in the name of a sample's field that holds labels, as in DETR's class_labels.
_LABEL_WORDS = {"label", "labels", "target", "targets", "class", "classes", "cls", "category", "mask", "masks"}


def _field(finding: OutOfRangeFinding) -> str | int | None:
    """Return the name or the position of the sample's field that held the index."""
    return finding.sample.key if finding.sample else None


def _are_labels(finding: OutOfRangeFinding) -> bool:
    """Return True if the indices came straight from the labels of a dataset."""
    field = _field(finding)
    if isinstance(field, str):
        return not _LABEL_WORDS.isdisjoint(re.findall("[a-z]+", field.lower()))
    return field is not None and finding.sample is not None and finding.sample.classes is not None


def _would_wrap_around(finding: OutOfRangeFinding) -> bool:
    """Return True if `x[index]` would accept the index and this operator does not. -100 is rather a label to skip."""
    return finding.low == 0 and -finding.size <= finding.value < 0 and finding.value != -100


def _may_be_labels(finding: OutOfRangeFinding) -> bool:
    is_marker = class_labels.label_facts(finding).only_marker_is_bad
    is_second_field = _field(finding) == 1  # Most datasets return (input, label).
    return is_marker or ((is_second_field or finding.call.op in _OPS_THAT_TAKE_LABELS) and finding.bad[0] > 0)


HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint(
        "pooling",
        lambda finding: finding.kind is kinds.POOL_INDEX,
        "If the indices come from pooling an input whose size was rounded down, pass that size as output_size.",
    ),
    Hint("labels as indices", _are_labels, "The indices are the dataset's labels. {label_hint}"),
    Hint("label position", lambda finding: finding.in_label_position, _MAY_BE_LABELS),
    Hint(
        "full cache",
        lambda finding: finding.call.op.startswith("index_copy") and finding.bad[0] == finding.size,
        "This writes just past the end. A fixed-size cache or buffer of {size} may have been outgrown.",
    ),
    *POSITIONS,
    Hint(
        "no wrapping",
        _would_wrap_around,
        "Negative indices do not count from the end in {op}, as they do in x[index]. If {value} should, add {size}. "
        "If it marks padding, replace it with 0 and mask it out of the result.",
    ),
    Hint(
        "one entry",
        lambda finding: finding.size <= 1 and not class_labels.label_facts(finding).may_be_binary_mask,
        "A dimension of size {size} leaves nothing to choose between, so its size is probably wrong, or it is the "
        "wrong dimension, such as one that keepdim or unsqueeze left. If the indices are a 0/1 mask, it needs two "
        "output channels: give the model two, or use a binary loss.",
    ),
    Hint(
        "one past the end",
        is_one_past_the_end,
        "Index {value} is one past the end. If the indices are class labels or ids, check their count: {value} needs a "
        "size of {needed}, unless they count from 1. If they are lengths, subtract 1. Only if one is computed from a "
        "coordinate that lies exactly on the far edge, as of an image, clamp it to {high}. {skip_bad}",
    ),
    Hint("indices as labels", _may_be_labels, _MAY_BE_LABELS),
)


def hint_for(finding: OutOfRangeFinding) -> str | None:
    """Return the hint for indices, if one fits."""
    # A dimension such as a sequence's length changes with each batch, so only a field that may hold labels is given to
    # audit and skip_bad.
    if finding.sample and isinstance(_field(finding), str) and not _are_labels(finding):
        finding = finding._replace(sample=finding.sample._replace(key=None, classes=None))
    fields = fields_of(finding) | {"label_hint": class_labels.hint_for(finding)}
    return first_that_fits(HINTS, finding, fields)
