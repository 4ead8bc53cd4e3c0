"""The likely cause of a bad value. The first row that fits speaks, and often none does:
a confident wrong hint is worse than no hint.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from . import roles
from .finding import Finding
from .roles import Role


class Hint(NamedTuple):
    name: str
    roles: tuple[Role, ...]
    fits: Callable[[Finding], object]
    text: str


_LABELS = (roles.TARGET, roles.LABEL, roles.CTC_LABEL, roles.CLASS)
_IDS = (roles.ID,)
_INDICES = (roles.INDEX, roles.FLAT_INDEX)
_FLOATS = (roles.PREDICTION, roles.SOFT_TARGET, roles.WEIGHT, roles.PROBABILITY, roles.RATE)


def _all_bad_are(found: Finding, value: int) -> bool:
    return found.bad == (value, value)


def _all_good_are(found: Finding, value: int) -> bool:
    return found.good in (None, (value, value))


def _can_ignore(found: Finding) -> bool:
    return found.ignored is not None or found.role is roles.LABEL


def _starts_at_one(found: Finding) -> bool:
    return found.good is not None and found.good[0] == 1 and _all_bad_are(found, int(found.size))


def _counts_up_from(found: Finding) -> int | None:
    return found.survey.counts_up_from if found.survey else None


def _is_position_table(found: Finding) -> bool:
    name = (found.site.module or "").rpartition(".")[2].lower()
    return name == "wpe" or "position" in name or "pos" in name.split("_")


def _beside_255(found: Finding) -> float:
    """The largest other bad value, if they are all positive and end at 255. Else 0."""
    ends_at_255 = found.bad[0] > 0 and found.bad[1] == 255
    return (ends_at_255 and found.survey and found.survey.largest_below_255) or 0


def _is_lone_outlier(found: Finding) -> bool:
    alone = found.survey is not None and found.survey.bad_count == 1 and found.good is not None
    return alone and found.value >= 3 * found.size


HINTS = (
    Hint(
        "garbage",
        (*_LABELS, *_IDS, *_INDICES, roles.POOL_INDEX),
        lambda f: abs(f.value) >= max(2**31 - 1, 1000 * f.size),
        "A value this large usually comes from uninitialised or corrupt memory, or from NaN cast to "
        "an integer. Check how the tensor was made.",
    ),
    # Class labels
    Hint(
        "binary mask",
        _LABELS,
        lambda f: f.size <= 2 and _all_bad_are(f, 255) and _all_good_are(f, 0),
        "This looks like a binary mask of 0 and 255. Map 255 to 1 when you load it.",
    ),
    Hint(
        "interpolated mask",
        _LABELS,
        lambda f: len(f.shape) >= 2 and f.size < 128 and _beside_255(f) >= min(128, 2 * f.size + 16),
        "Values between the labels and 255 suggest a mask that was resized with interpolation, or "
        "saved as JPEG. Resize with mode='nearest', then map its values to class numbers.",
    ),
    Hint(
        "void and more",
        _LABELS,
        _beside_255,
        "255 usually marks unlabelled pixels, but other labels are out of range too. Check the number of "
        "classes, and how the mask's values are mapped to them.",
    ),
    Hint(
        "void",
        _LABELS,
        lambda f: _all_bad_are(f, 255) and f.size < 255 and _can_ignore(f),
        "255 usually marks unlabelled pixels. If so, pass ignore_index=255.",
    ),
    Hint(
        "signs",
        _LABELS,
        lambda f: f.size == 2 and _all_bad_are(f, -1) and f.good == (1, 1),
        "The labels are -1 and 1. If those are the two classes, map -1 to 0. If -1 marks padding, it "
        "must be masked out or be the ignore_index.",
    ),
    Hint(
        "other marker",
        _LABELS,
        lambda f: (_all_bad_are(f, -100) or _all_bad_are(f, -1)) and _can_ignore(f),
        "{value} usually marks labels to skip, but ignore_index is {ignored}. If so, pass "
        "ignore_index={value}, or change the marker in the data.",
    ),
    Hint(
        "marker without ignore_index",
        _LABELS,
        lambda f: f.bad[0] == f.bad[1] and f.value in (-100, -1, 255) and f.value != f.size,
        "{value} usually marks void or unlabelled entries, but {op} has no ignore_index. Mask them out first.",
    ),
    Hint(
        "labels from 1",
        _LABELS,
        _starts_at_one,
        "The labels run from 1 to {size}. Either they start at 1 and need 1 subtracted, or the number "
        "of classes is one short.",
    ),
    Hint(
        "num_classes one short",
        (roles.CLASS, roles.LABEL),
        lambda f: _all_bad_are(f, int(f.size)),
        "Classes count from 0, so num_classes is one short: class {value} needs num_classes={needed}.",
    ),
    Hint(
        "head one short",
        _LABELS,
        lambda f: _all_bad_are(f, int(f.size)),
        "Labels count from 0, so the last layer may be one short: label {value} needs {needed} outputs.",
    ),
    Hint(
        "outlier",
        _LABELS,
        _is_lone_outlier,
        "Only this label is out of range, and by far. It may be a mistyped annotation: look at the "
        "sample at this position.",
    ),
    Hint(
        "class count",
        _LABELS,
        lambda f: f.bad[0] > 0,
        "The number of classes may be wrong: label {largest} needs {needed} outputs.",
    ),
    # Embedding tables
    Hint(
        "labels as input",
        _IDS,
        lambda f: f.value == -100,
        "-100 marks masked labels. Were the labels passed as input, or masked in place on the input's "
        "tensor? Clone the ids before you mask them.",
    ),
    Hint(
        "negative padding",
        _IDS,
        lambda f: f.value == -1,
        "Ids do not wrap around, even with padding_idx=-1. Pad with the number of a real row.",
    ),
    Hint(
        "token types",
        _IDS,
        lambda f: f.size == 1 and _all_bad_are(f, 1),
        "A table of one row usually holds token types, and this model knows only type 0. Leave out "
        "token_type_ids, or use the model's own tokenizer.",
    ),
    Hint(
        "offset positions",
        _IDS,
        lambda f: _counts_up_from(f) == 2,
        "The ids count up from 2, as RoBERTa's positions do, so the sequence is too long: this position "
        "table fits {usable} tokens. Truncate the input.",
    ),
    Hint(
        "positions",
        _IDS,
        lambda f: f.value > 0 and (_counts_up_from(f) in (0, 1) or _is_position_table(f)),
        "These look like positions, so the sequence is longer than the position table of {size}. "
        "Truncate the input, or enlarge the table.",
    ),
    Hint(
        "added tokens",
        _IDS,
        lambda f: f.bad[0] > 0 and f.bad[1] - f.size < max(4, f.size / 100),
        "The ids are just past the end. If tokens were added to the tokenizer, resize the table to at "
        "least {needed} rows, as with model.resize_token_embeddings(len(tokenizer)).",
    ),
    Hint(
        "larger vocabulary",
        _IDS,
        lambda f: f.bad[0] > 0,
        "The tokenizer or vocabulary is larger than the table: id {largest} needs {needed} rows. Check "
        "that they belong to the same model.",
    ),
    # Indices
    Hint(
        "full cache",
        _INDICES,
        lambda f: f.site.op.startswith("index_copy") and f.bad[0] == f.size,
        "This writes just past the end. A fixed-size cache or buffer of {size} may have been outgrown.",
    ),
    Hint(
        "one channel",
        _INDICES,
        lambda f: f.site.op == "gather" and f.size == 1 and _all_bad_are(f, 1),
        "A 0/1 mask needs two output channels, and there is one. Give the model two, or use a binary loss.",
    ),
    Hint(
        "two-class table",
        _INDICES,
        lambda f: f.site.op == "gather" and f.size == 2 and f.bad[0] > 0,
        "If this table holds a weight for each of two classes, the targets have more: class {largest} "
        "needs {needed} entries.",
    ),
    Hint(
        "indices from 1",
        _INDICES,
        _starts_at_one,
        "The indices run from 1 to {size}. If they are ids that don't start at 0, map them to 0..{high}.",
    ),
    Hint(
        "masked labels as indices",
        _INDICES,
        lambda f: _all_bad_are(f, -100),
        "-100 marks labels to skip, but {op} has no ignore_index. Replace them first, and mask the result.",
    ),
    Hint(
        "no wrapping",
        _INDICES,
        lambda f: f.low == 0 and -f.size <= f.value < 0,
        "Negative indices do not count from the end in {op}, as they do in x[index].",
    ),
    # Probabilities
    Hint(
        "nan",
        _FLOATS,
        lambda f: math.isnan(f.value),
        "The NaN comes from upstream, and clamping would only hide it. Look for a diverging loss, a "
        "division by zero, or NaN in the data.",
    ),
    Hint(
        "overflow",
        _FLOATS,
        lambda f: f.value == math.inf,
        "Something upstream overflowed, often exp() or float16. Use softmax rather than exp(), in float32.",
    ),
    Hint(
        "logits in a loss",
        (roles.PREDICTION,),
        lambda f: f.bad[0] < -0.01 or f.bad[1] > 1.01,
        "These look like logits, not probabilities. Use binary_cross_entropy_with_logits, or BCEWithLogitsLoss.",
    ),
    Hint(
        "unscaled mask",
        (roles.SOFT_TARGET,),
        lambda f: f.bad[1] == 255,
        "The target looks like an image with values up to 255. Divide it by 255.",
    ),
    Hint(
        "logits in sampling",
        (roles.WEIGHT, roles.PROBABILITY),
        lambda f: f.bad[0] < -0.01,
        "Negative values suggest logits or log-probabilities. Turn them into probabilities first.",
    ),
    Hint(
        "all filtered",
        (roles.ROW_SUM,),
        lambda f: True,
        "A mask or filter may have removed every choice, or the weights underflowed.",
    ),
)


def hint_for(found: Finding) -> Hint | None:
    return next((hint for hint in HINTS if found.role in hint.roles and hint.fits(found)), None)
