"""`skip_bad`. torch is imported only when it is called."""

from collections.abc import Callable
from numbers import Real
from typing import Any


def skip_bad(
    dataset: Any,
    num_classes: int | None = None,
    *,
    training: bool | None = None,
    key: str | int | Callable[[Any], object] | None = None,
    ignore_index: int | None = -100,
    allow_nan: bool = False,
    limit: float = 0.01,
) -> Any:
    """Return a dataset that gives a good sample in the place of each bad one.

        dataset = gpuguard.skip_bad(dataset, 19, training=True, ignore_index=255)

    A sample is bad if it cannot be read, if a label is out of range, or if it holds a NaN. It is checked where it is
    read, in the DataLoader's worker, so it never reaches the GPU. Each process logs it once, as a warning of the
    "gpuguard" logger. The length stays the same and no random number is drawn, so all ranks take equal steps.

    The replacement is another sample of `dataset`, so split your data first, and then wrap each part.

    Args:
        dataset: A map-style or iterable dataset. Its attributes and methods stay available.
        num_classes: Labels must be in 0..num_classes-1. For token ids, give the number of rows in the table.
            Leave it out for data with no class labels.
        key: The label's name or position in a sample, or a function from a sample to its label, as for `audit`.
        ignore_index: One more value to allow, or None.
        allow_nan: Keep the samples that hold a NaN, for data that marks missing values that way.
        limit: The share of samples that may be bad. Reading raises RuntimeError, with the likely cause, once more
            than 10 samples and more than this share of those that one process has read are bad. It also raises
            after 100 bad samples in a row.
    """
    from .account import SkipRules
    from .judge import Judge
    from .skipping import check_key, wrap

    judge = Judge(num_classes, key, ignore_index)
    if not isinstance(allow_nan, bool):
        raise TypeError(f"allow_nan must be True or False, not {type(allow_nan).__name__}.")
    if isinstance(limit, bool) or not isinstance(limit, Real):
        raise TypeError(f"limit must be a share of the samples, such as 0.01, not {type(limit).__name__}.")
    if not 0 <= limit <= 1:
        raise ValueError(f"limit must be a share of the samples from 0 to 1, such as 0.01 for 1%, not {limit}.")
    wrapper = wrap(dataset, SkipRules(judge, allow_nan, float(limit)))
    check_key(dataset, judge)
    return wrapper
