"""Hints for probabilities and weights."""

import math

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..._text import printable
from ..labels.hint import Hint, first_that_fits
from .common import fields_of, only_bad_value_is
from .earlier_batches import advise_skipping_nan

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
    # A finding has a model only if its value is not finite.
    Hint(
        "broken parameter",
        lambda finding: finding.model and finding.model.not_finite,
        "In {model}, which runs in {dtype}, {parameter} is already not finite. Unless that is "
        "meant, the cause lies earlier: training diverged, or the weights were damaged or overflowed when they were "
        "loaded. Go back to finite weights. Clamping here would only hide it.",
    ),
    Hint(
        "float16",
        lambda finding: finding.model and finding.model.dtype == "float16",
        "{model} runs in float16, which overflows above 65,504{and_is_finite}. Try bfloat16 or float32. If the "
        "{value} stays, look for it in the data, or for a mask that hides a whole row.",
    ),
    Hint(
        "nan in forward",
        lambda finding: finding.model and math.isnan(finding.value),
        "{model} runs in {dtype}{and_is_finite}. Look for NaN in the data, a division by zero, or a mask "
        "that hides a whole row. The NaN comes from upstream, and clamping would only hide it.",
    ),
    Hint(
        "nan",
        lambda finding: math.isnan(finding.value),
        "The NaN comes from upstream, and clamping would only hide it. Look for a diverging loss, an overflow in "
        "float16, a division by zero, or NaN in the data.",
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


def hint_for(finding: OutOfRangeFinding) -> str | None:
    """Return the hint for probabilities or weights, if one fits."""
    fields = fields_of(finding) | {"skip_nan": advise_skipping_nan(finding)}
    if finding.model:
        fields |= {
            "model": printable(finding.model.name),
            "dtype": finding.model.dtype,
            "parameter": printable(finding.model.not_finite or ""),
            "and_is_finite": ", and its parameters are finite" if finding.model.is_finite else "",
        }
    return first_that_fits(HINTS, finding, fields)
