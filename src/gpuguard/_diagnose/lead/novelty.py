"""Judges whether a batch's extreme value is a break with the batches before it, or only the next in a long tail.

Innocent data sets new records all the time: an id column at every step, and rare tokens or rare classes now and then.
So a record counts only if the earlier range had settled, and if the jump is one that its tail would hardly produce.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence

#: How many of the largest earlier values describe the tail. It is also the fewest earlier batches that will do.
TAIL = 8
_MIN_REPEATS = 3
# A set of labels that is complete is still given some chance of one more member.
_DISCOUNT_FOR_COMPLETE_SET = 0.05


def chance_of_jump(value: float, earlier_maxima: Sequence[float], floor: float, seen: Counter[float] | None) -> float:
    """Return the chance that a new record is as far out as `value`, if the data is as it was.

    Args:
        value: The new record.
        earlier_maxima: The largest value of each earlier batch, oldest first.
        floor: The smallest earlier value.
        seen: For whole numbers, in how many earlier batches each has occurred.
    """
    if len(earlier_maxima) < TAIL:
        return 1.0
    top = sorted(earlier_maxima, reverse=True)[:TAIL]
    jump = value - top[0]
    half = len(earlier_maxima) // 2
    if abs(max(earlier_maxima[:half]) - max(earlier_maxima[half:])) >= jump:
        return 1.0  # The range was still moving, as it does in sorted data.

    # This is the Hill estimator, which takes the tail for a power law. That is the heaviest tail that data has.
    spacing = _spacing(seen) if seen else 0.0

    def height(number: float) -> float:
        # The integers are subtracted first, since a float cannot tell neighbouring hashes or timestamps apart.
        return (number - floor) + max(spacing, 1e-9)

    spread = sum(math.log((height(maximum) + spacing / 2) / height(top[-1])) for maximum in top)
    reach = math.log(height(value) / height(top[0]))
    chance = (spread / (spread + reach)) ** TAIL if reach > 0 else 1.0
    is_complete = seen is not None and min(seen.values()) >= _MIN_REPEATS
    return chance * _DISCOUNT_FOR_COMPLETE_SET if is_complete else chance


def _spacing(seen: Collection[float]) -> float:
    """Return how far apart the largest values lie. Where few of many classes have occurred, that is far."""
    largest = sorted(seen)[-TAIL:]
    return (largest[-1] - largest[0]) / (len(largest) - 1) if len(largest) > 1 else 1.0
