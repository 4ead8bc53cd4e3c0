"""Hints for probabilities and weights."""

import math

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint

HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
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
