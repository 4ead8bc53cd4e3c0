"""The likely cause of a bad value. The first row that fits speaks, and often none does.

A confident wrong hint is worse than none, and advice must do no harm when it is followed. So where two causes
fit, a row gives both. A finding that comes late has one value and no survey, and its rows claim only that much.
"""

from ..._report.out_of_range import Finding
from . import class_labels as labels
from . import floats, ids, indices
from .common import Hint

_GARBAGE = Hint(
    "garbage",
    lambda f: isinstance(f.value, int) and abs(f.value) >= max(2**31 - 1, 1000 * f.size),
    "A value this large usually comes from uninitialised or corrupt memory, or from NaN cast to an integer. "
    "Check how the tensor was made.",
)
_TABLES = (labels, ids, indices, floats)

HINTS = (_GARBAGE, *(hint for table in _TABLES for hint in table.HINTS))


def hint_for(found: Finding) -> Hint | None:
    rows = next(((_GARBAGE, *table.HINTS) for table in _TABLES if table.covers(found)), ())
    return next((hint for hint in rows if hint.fits(found)), None)
