"""Hints for probabilities and weights."""

import math

from ..._report import kinds as roles
from ..._report.out_of_range import Finding
from .common import Hint, all_bad_are


def covers(found: Finding) -> bool:
    return found.role in (
        roles.PREDICTION, roles.SOFT_TARGET, roles.WEIGHT, roles.ROW_SUM, roles.PROBABILITY, roles.RATE
    )  # fmt: skip


def _may_be_labels_and_void(found: Finding) -> bool:
    """An image would have shades all the way up to 255, or nothing but 0 and 255."""
    if found.survey is None:
        return all_bad_are(found, 255)
    beside = found.survey.largest_below_255 or (found.good and found.good[1]) or 0
    return found.bad[1] == 255 and 0 < beside < 128


HINTS = (
    Hint(
        "all filtered",
        lambda f: f.role is roles.ROW_SUM,
        "A mask or filter may have removed every choice, or the weights underflowed.",
    ),
    Hint(
        "missing target",
        lambda f: f.role is roles.SOFT_TARGET and math.isnan(f.value),
        "A NaN target is usually a missing value in the data. If so, leave those entries out of the loss.",
    ),
    # A finding has a model only if its value is not finite.
    Hint(
        "broken parameter",
        lambda f: f.model and f.model.not_finite,
        "In {model.name}, which runs in {model.dtype}, {model.not_finite} is already not finite. Unless that is "
        "meant, the cause lies earlier: training diverged, or the weights were damaged or overflowed when they were "
        "loaded. Go back to finite weights. Clamping here would only hide it.",
    ),
    Hint(
        "float16",
        lambda f: f.model and f.model.dtype == "float16",
        "{model.name} runs in float16, which overflows above 65,504{finite}. Try bfloat16 or float32. If the {value} "
        "stays, look for it in the data, or for a mask that hides a whole row.",
    ),
    Hint(
        "nan in forward",
        lambda f: f.model and math.isnan(f.value),
        "{model.name} runs in {model.dtype}{finite}. Look for NaN in the data, a division by zero, or a mask that "
        "hides a whole row. The NaN comes from upstream, and clamping would only hide it.",
    ),
    Hint(
        "nan",
        lambda f: math.isnan(f.value),
        "The NaN comes from upstream, and clamping would only hide it. Look for a diverging loss, an overflow in "
        "float16, a division by zero, or NaN in the data.",
    ),
    Hint(
        "overflow",
        lambda f: f.value == math.inf,
        "Something upstream overflowed, often exp() or float16, or divided by zero. In place of exp(), use softmax "
        "in float32.",
    ),
    Hint(
        "logits in a loss",
        lambda f: f.role is roles.PREDICTION and (f.bad[0] < -0.01 or f.bad[1] > 1.01),
        "These look like logits, not probabilities. If no sigmoid has been applied, use "
        "binary_cross_entropy_with_logits, or BCEWithLogitsLoss.",
    ),
    Hint(
        "void or unscaled mask",
        lambda f: f.role is roles.SOFT_TARGET and _may_be_labels_and_void(f),
        "Divide by 255 only if the target is an image that runs from 0 to 255. If it holds labels, then 255 "
        "marks void entries, which must be left out of the loss, and the others must be 0 or 1.",
    ),
    Hint(
        "unscaled mask",
        lambda f: f.role is roles.SOFT_TARGET and f.bad[1] == 255,
        "The target looks like an image with values up to 255. Divide it by 255.",
    ),
    Hint(
        "logits in sampling",
        lambda f: f.role in (roles.WEIGHT, roles.PROBABILITY) and f.bad[0] < -0.01,
        "Negative values suggest logits or log-probabilities. Turn them into probabilities first.",
    ),
)
