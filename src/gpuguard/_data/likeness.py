"""Whether a batch's field is what the checked tensor was made of.

On the way, labels are padded, shifted, flattened, sorted, cropped and joined, so this compares contents, not places.
"""

import itertools
from collections import Counter
from enum import IntEnum

VARIED = 4  # with fewer distinct values, two batches are often alike by chance
_STRETCH = 32  # how far a model may scale a mask's area, or a loop cut up a batch


class Likeness(IntEnum):
    UNKNOWN = 0  # the tensor is gone, or the field is different each time it is read
    SHARED = 1  # one's values are among the other's
    SAME = 2  # and in the same order


def sizes_fit(checked: int, field: int, samples: int, sequences: bool) -> bool:
    """Each is a number of values. One label for each sample is no image, and no mask is an id."""
    if checked == samples and field != samples:
        return False
    if field == samples and not sequences:
        return checked <= 4 * samples
    return field <= _STRETCH * checked and (sequences or checked <= _STRETCH * field)


def _within(part: list[float], whole: list[float], slack: int) -> bool:
    """Whether `part` is `whole` with at most `slack` values left out."""
    rest = iter(whole)
    return 0 <= len(whole) - len(part) <= slack and all(each in rest for each in part)


def compare(checked: list[float], field: list[float], bad: float, sequences: int) -> Likeness | None:
    """Neither list has the ignored value. `sequences` is how many the field has, if it is made of them."""
    has, offered = Counter(checked), Counter(field)
    if bad not in has:
        return None
    if sequences and (extra := has - offered) and (padding := max(extra, key=extra.__getitem__)) != bad:
        checked, field = ([each for each in values if each != padding] for values in (checked, field))
        del has[padding], offered[padding]
    # A shift drops one token from each sequence, and a tokenizer adds two.
    slack = sequences if len(has) >= VARIED else 0
    if has[bad] == offered[bad] and (_within(checked, field, slack) or _within(field, checked, 2 * slack)):
        return Likeness.SAME
    if has <= offered or offered <= has:
        return Likeness.SHARED
    # Masked language modelling replaces some tokens. Pairs of them tell one text from another.
    pairs = set(itertools.pairwise(field)) if sequences else set()
    if len(pairs) >= max(8, len(field) / 2) and 2 * len(pairs.intersection(itertools.pairwise(checked))) > len(pairs):
        return Likeness.SHARED
    return None
