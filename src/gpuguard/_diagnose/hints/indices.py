"""Hints for an embedding's ids and for indices. These can mean anything, so each piece of advice names its meaning."""

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint
from . import class_labels
from .common import are_just_past_the_end, holds_token_ids

_SHORTEST_SEQUENCE = 8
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


def _count_up(finding: OutOfRangeFinding) -> bool:
    """Return True if the bad value's row counts up as positions do: from 0, from 1, or in RoBERTa from 2."""
    if finding.stats is None or holds_token_ids(finding):
        return False
    may_be_sequence = finding.kind is kinds.ID or finding.size >= _SHORTEST_SEQUENCE
    return may_be_sequence and finding.stats.counts_up_from in (0, 1, 2)


#: For ids and indices alike.
_POSITIONS = Hint(
    "positions",
    _count_up,
    "The values seem to count up. If they are positions, the sequence is longer than the position table allows: "
    "truncate it to {column}. If they number rows or categories, {largest} needs a size of {needed}.",
)

#: Tokens, positions and categories need different cures.
ID_HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint(
        "labels as input",
        lambda finding: finding.value == -100,
        "-100 marks masked labels. Were the labels passed as input, or masked in place on the input's tensor? Clone "
        "the ids before you mask them.",
    ),
    Hint(
        "negative id",
        lambda finding: finding.bad[0] < 0,
        "Ids count from 0 and do not wrap around, even with padding_idx=-1. If {value} marks padding or an unknown "
        "category, give it a row of its own and use that row's number. If not, look for an offset that was "
        "subtracted, or an integer type too small to hold the ids. {skip_bad}",
    ),
    Hint(
        "one row",
        lambda finding: finding.size <= 1,
        "A table of fewer than two rows tells no ids apart, so its size is probably wrong. num_embeddings, the first "
        "argument of nn.Embedding, must be above the largest id. Only a table of token types has one row on purpose, "
        "and then you must leave out token_type_ids.",
    ),
    _POSITIONS,
    Hint(
        "just past the end",
        are_just_past_the_end,
        "Id {value} is just past the end. If tokens were added to the tokenizer, resize the table to match, as with "
        "model.resize_token_embeddings(len(tokenizer)). If it is a real category, or the ids count from 1, size the "
        "table by the largest id plus 1. If it is a position, the sequence is too long for the table.",
    ),
    Hint(
        "far past the end",
        lambda finding: True,
        "Id {largest} is far past the end. If the ids are tokens, check that the tokenizer belongs to this model. If "
        "they are codes with gaps, map them to 0..{high}. Enlarge the table only if the id is not corrupt. {skip_bad}",
    ),
)

INDEX_HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint("label field", lambda finding: finding.sample and is_label_field(finding.sample.key), _MAY_BE_LABELS),
    _POSITIONS,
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
