"""`skip_bad`. torch is imported only when it is called."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from .audit import audit

_SAY_WHAT_FOR = (
    "skip_bad must be told what the data is for. Pass training=True for training data: a good sample of the same batch "
    "takes each bad one's place, so shapes and steps stay as they are. Pass training=False for validation, testing and "
    "prediction: bad samples are left out, and no sample counts twice."
)


def skip_bad(
    dataset: Any,
    num_classes: int | None = None,
    *,
    training: bool | None = None,
    key: str | int | Callable[[Any], object] | None = None,
    ignore_index: int | None = -100,
    allow_nan: bool = False,
    limit: float = 0.01,
    num_workers: int = 0,
    process_group: Any = None,
) -> Any:
    """Return a dataset that gives no bad sample.

        train = gpuguard.skip_bad(train, 19, training=True, ignore_index=255)
        valid = gpuguard.skip_bad(valid, 19, training=False, ignore_index=255)

    A sample is bad if it cannot be read, if a label is out of range, or if it holds a NaN or an infinity. Each is
    printed once, and is listed by `findings()`. Split your data first, and then wrap each part.

    Args:
        dataset: A map-style or iterable dataset.
        num_classes: Labels must be in 0..num_classes-1. For token ids, give the number of rows in the table.
            Leave it out for data with no class labels.
        training: It must be given. With True, a good sample of the same batch, or a stream's next one, takes each bad
            one's place, so all ranks take equal steps. With False, bad samples are left out. A map-style dataset is
            then read once, now, and the result's `indices` says which samples it holds.
        key: The label's name or position in a sample, or a function from a sample to its label, as for `audit`.
        ignore_index: One more value to allow, or None.
        allow_nan: Keep the samples that hold a NaN or an infinity, for data that marks missing values that way.
        limit: The share of samples that may be bad. Past it, or if a whole class is out of range, RuntimeError is
            raised with the likely cause.
        num_workers, process_group: Who does the reading when a map-style dataset is read now, as for `audit`.
    """
    if not isinstance(training, bool):
        raise TypeError(_SAY_WHAT_FOR)
    if not isinstance(allow_nan, bool):
        raise TypeError(f"allow_nan must be True or False, not {type(allow_nan).__name__}.")
    if isinstance(limit, bool) or not isinstance(limit, Real):
        raise TypeError(f"limit must be a share of the samples, such as 0.01, not {type(limit).__name__}.")
    if not 0 <= limit <= 1:
        raise ValueError(f"limit must be a share of the samples from 0 to 1, such as 0.01 for 1%, not {limit}.")

    import torch  # noqa: F401  (Its import starts the guards, which must not find one of our modules half imported.)

    from .good_samples import keep_good, refuse_repeats
    from .judge import Judge
    from .limits import SkipRules
    from .reading import by_position, is_map_style
    from .wrapping import wrap

    rules = SkipRules(Judge(num_classes, key, ignore_index), training, allow_nan, float(limit))
    if not training:
        refuse_repeats(dataset)
    if is_map_style(dataset, "skip_bad") and not training:
        report = audit(
            dataset,
            num_classes,
            key=key,
            ignore_index=ignore_index,
            num_workers=num_workers,
            process_group=process_group,
        )
        return keep_good(by_position(dataset), report, rules)
    if num_workers or process_group is not None:
        raise ValueError(
            "num_workers and process_group apply only to a map-style dataset with training=False, which skip_bad reads "
            "at once. This one is checked as your DataLoader reads it, so leave them out."
        )
    return wrap(dataset, rules)
