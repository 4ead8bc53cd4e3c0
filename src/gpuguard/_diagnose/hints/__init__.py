"""The likely cause of a value that is out of range.

Each kind of value has a table of hints. The first row that fits is shown, and there may be none. A confident wrong hint
is worse than none, and advice must do no harm when it is followed, so a row gives both causes where two fit. In record
mode a finding has one value and nothing about the rest of the tensor, and a hint claims only that much.
"""

import math

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint, first_that_fits
from . import class_labels, indices
from .common import fields_of

#: These come before the table of any kind of value.
HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint(
        "garbage",
        lambda finding: isinstance(finding.value, int) and abs(finding.value) >= max(2**31 - 1, 1000 * finding.size),
        "A value this large usually comes from uninitialised or corrupt memory, or from NaN cast to an integer. "
        "Check how the tensor was made. {skip_bad}",
    ),
    Hint(
        "shifted",
        lambda finding: finding.sample and finding.sample.shift,
        "The program shifts the value that the sample holds. If that value marks entries to skip, do not shift it, and "
        "leave those entries out of the loss. If it is meant to occur, the shift or the size of {size} is wrong. "
        "Otherwise, correct the sample.",
    ),
)

#: For probabilities, weights and rates.
FLOAT_HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint(
        "all filtered",
        lambda finding: finding.kind is kinds.ROW_SUM,
        "A mask or filter may have removed every choice, or the weights underflowed.",
    ),
    Hint(
        "missing target",
        lambda finding: finding.kind is kinds.SOFT_TARGET and math.isnan(finding.value),
        "A NaN target is usually a missing value in the data. If so, leave those entries out of the loss.",
    ),
    Hint(
        "nan",
        lambda finding: math.isnan(finding.value),
        "The NaN comes from upstream, and clamping would only hide it. Look for a diverging loss, an overflow in "
        "float16, a division by zero, or NaN in the data or the weights.",
    ),
    Hint(
        "overflow",
        lambda finding: finding.value == math.inf,
        "Something upstream overflowed, often exp() or float16, or divided by zero. In place of exp(), use softmax "
        "in float32.",
    ),
    Hint(
        "logits in a loss",
        lambda finding: finding.kind is kinds.PREDICTION and (finding.bad[0] < -0.01 or finding.bad[1] > 1.01),
        "These look like logits, not probabilities. If no sigmoid has been applied, use "
        "binary_cross_entropy_with_logits, or BCEWithLogitsLoss.",
    ),
    Hint(
        "void or unscaled mask",
        lambda finding: finding.kind is kinds.SOFT_TARGET and finding.bad[1] == 255,
        "Divide by 255 only if the target is an image, or a mask of only 0 and 255. If it holds other labels, then 255 "
        "marks void entries, which must be left out of the loss, and the others must be 0 or 1.",
    ),
    Hint(
        "logits in sampling",
        lambda finding: finding.kind in (kinds.WEIGHT, kinds.PROBABILITY) and finding.bad[0] < -0.01,
        "Negative values suggest logits or log-probabilities. Turn them into probabilities first.",
    ),
)

_CLASS_LABELS = (kinds.TARGET, kinds.LABEL, kinds.CTC_LABEL, kinds.CLASS)
_INDICES = (kinds.INDEX, kinds.FLAT_INDEX)


def hint_for(finding: OutOfRangeFinding) -> str | None:
    """Return the text of the finding's hint, or None if the evidence is too weak for one."""
    sample = finding.sample
    if sample and not sample.is_fact:
        # What is known of the dataset still holds, but no hint may blame or skip a sample that is only a guess.
        finding = finding._replace(sample=sample._replace(index=None, key=None, shift=0))
    elif sample and finding.kind in _INDICES and not indices.is_label_field(sample.key):
        # A dimension such as a sequence's length changes with each batch, so audit and skip_bad are given only labels.
        finding = finding._replace(sample=sample._replace(key=None, classes=None))
    fields = fields_of(finding)
    if finding.kind in _CLASS_LABELS:
        return first_that_fits(HINTS, finding, fields) or class_labels.hint_for(finding)
    table = indices.ID_HINTS if finding.kind is kinds.ID else FLOAT_HINTS
    if finding.kind in _INDICES:
        table = indices.INDEX_HINTS
        fields["label_hint"] = class_labels.hint_for(finding)
    return first_that_fits(HINTS + table, finding, fields)
