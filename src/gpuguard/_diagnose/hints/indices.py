"""Hints for indices. An index can mean anything, so these name the meaning that each piece of advice is for."""

from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint
from . import class_labels
from .common import POSITIONS

# Label smoothing, focal and Dice losses and metrics pass class labels to these operators as indices.
_OPS_THAT_TAKE_LABELS = ("gather", "scatter", "scatter_")
_MAY_BE_LABELS = "These indices may be class labels. {label_hint}"
# Words in the name of a sample's field that holds labels, as in DETR's class_labels.
_LABEL_WORDS = ("label", "target", "class", "cls", "category", "mask")


def is_label_field(key: str | int | None) -> bool:
    """Return True if a sample's field may hold labels. Most datasets return (input, label)."""
    return key == 1 or any(word in str(key).lower() for word in _LABEL_WORDS)


def _may_be_labels(finding: OutOfRangeFinding) -> bool:
    is_marker = class_labels.label_facts(finding).only_marker_is_bad
    return is_marker or (finding.call.op in _OPS_THAT_TAKE_LABELS and finding.bad[0] > 0)


HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint("label field", lambda finding: finding.sample and is_label_field(finding.sample.key), _MAY_BE_LABELS),
    POSITIONS,
    # In CuPy's `probabilities[rows, labels]`, the labels index a later axis than the first.
    Hint("label axis", lambda finding: finding.axis, _MAY_BE_LABELS),
    Hint(
        "no wrapping",
        # -100 is rather a label to skip.
        lambda finding: finding.low == 0 and -finding.size <= finding.value < 0 and finding.value != -100,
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
        lambda finding: finding.bad == (finding.size, finding.size),
        "Index {value} is one past the end. If the indices are class labels or ids, check their count: {value} needs a "
        "size of {needed}, unless they count from 1. If they are lengths, subtract 1. If they are places in a cache, "
        "it has been outgrown. Only if one is computed from a coordinate that lies exactly on the far edge, as of an "
        "image, clamp it to {high}.",
    ),
    Hint("indices as labels", _may_be_labels, _MAY_BE_LABELS),
)
