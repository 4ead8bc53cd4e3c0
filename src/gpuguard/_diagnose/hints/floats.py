"""Hints for probabilities and weights."""

import math

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint
from .common import only_bad_value_is

KINDS = (kinds.PREDICTION, kinds.SOFT_TARGET, kinds.WEIGHT, kinds.ROW_SUM, kinds.PROBABILITY, kinds.RATE)


def _may_be_labels_and_void(finding: OutOfRangeFinding) -> bool:
    """Return True if the values are 255 and a few small ones.

    An image would have shades all the way up to 255, and a binary mask nothing but 0 and 255.
    """
    if finding.stats is None:
        return only_bad_value_is(finding, 255)
    largest_good = finding.good[1] if finding.good else 0
    largest_other = finding.stats.largest_below_255 or largest_good
    return finding.bad[1] == 255 and 0 < largest_other < 128


HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint(
        "all filtered",
        lambda finding: finding.kind is kinds.ROW_SUM,
        "A mask or filter may have removed every choice, or the weights underflowed.",
    ),
    Hint(
        "missing target",
        lambda finding: finding.kind is kinds.SOFT_TARGET and math.isnan(finding.value),
        "A NaN target is usually a missing value in the data. If so, leave those entries out of the loss. {skip_nan}",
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
        lambda finding: finding.kind is kinds.SOFT_TARGET and _may_be_labels_and_void(finding),
        "Divide by 255 only if the target is an image that runs from 0 to 255. If it holds labels, then 255 "
        "marks void entries, which must be left out of the loss, and the others must be 0 or 1.",
    ),
    Hint(
        "unscaled mask",
        lambda finding: finding.kind is kinds.SOFT_TARGET and finding.bad[1] == 255,
        "The target looks like an image with values up to 255. Divide it by 255.",
    ),
    Hint(
        "logits in sampling",
        lambda finding: finding.kind in (kinds.WEIGHT, kinds.PROBABILITY) and finding.bad[0] < -0.01,
        "Negative values suggest logits or log-probabilities. Turn them into probabilities first.",
    ),
)
