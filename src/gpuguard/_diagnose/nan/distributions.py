"""Recognises the error by which torch's distributions refuse an argument. That is how a NaN ends most RL jobs."""

import traceback

from torch import Tensor

from ..._text import printable
from ..._torch.private.graph import DISTRIBUTION_MODULE


def refused_by_distribution(error: BaseException) -> tuple[Tensor, str] | None:
    """Return the tensor that was refused, and words such as "the logits argument of Categorical"."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or frames[-1].f_globals.get("__name__") != DISTRIBUTION_MODULE:
        return None
    variables = frames[-1].f_locals
    value = variables.get("value")
    if not isinstance(value, Tensor):
        return None
    argument = variables.get("param", "value")  # The check of a sample has no such variable.
    return value, printable(f"the {argument} argument of {type(variables.get('self')).__name__}")
