"""The likely cause of a value that is out of range.

Each kind of value has a table of hints. The first row that fits is shown, and there may be none. A confident wrong hint
is worse than none, and advice must do no harm when it is followed, so a row gives both causes where two fit. In record
mode a finding has one value and nothing about the rest of the tensor, and a hint claims only that much.
"""

from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint, first_that_fits
from ..labels.label_hints import is_marker
from . import class_labels, floats, ids, indices
from .common import fields_of


def _is_huge(finding: OutOfRangeFinding) -> bool:
    return isinstance(finding.value, int) and abs(finding.value) >= max(2**31 - 1, 1000 * finding.size)


def _shift(finding: OutOfRangeFinding) -> int:
    """Return what the loop added to the dataset's value, as in `labels - 1`."""
    return finding.sample.shift if finding.sample else 0


#: These come before the table of any kind of value.
HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint(
        "garbage",
        _is_huge,
        "A value this large usually comes from uninitialised or corrupt memory, or from NaN cast to an integer. "
        "Check how the tensor was made. {skip_bad}",
    ),
    Hint(
        "shifted marker",
        lambda finding: _shift(finding) and is_marker(finding.value - _shift(finding), finding.size),
        "The dataset holds {held}, which usually marks entries to skip, and the program {shifts} it too. If so, shift "
        "only the other values, and leave the entries that hold {held} out of the loss.",
    ),
    Hint(
        "shifted",
        _shift,
        "The program {shifts} each value, so only {lowest_held}..{highest_held} fit, and this sample holds {held}. "
        "Correct the sample. Only if {held} is meant to occur, the shift or the size of {size} is wrong.",
    ),
)


def _hint_for_any_kind(finding: OutOfRangeFinding) -> str | None:
    shift = _shift(finding)
    fields = fields_of(finding) | {
        "held": finding.value - shift,
        "lowest_held": -shift,
        "highest_held": finding.high - shift,
        "shifts": f"adds {shift} to" if shift > 0 else f"subtracts {-shift} from",
    }
    return first_that_fits(HINTS, finding, fields)


def hint_for(finding: OutOfRangeFinding) -> str | None:
    """Return the text of the finding's hint, or None if the evidence is too weak for one."""
    if finding.sample and not finding.sample.is_fact:
        # What is known of the dataset still holds, but no hint may blame or skip a sample that is only a guess.
        finding = finding._replace(sample=finding.sample._replace(index=None, key=None, shift=0))
    if finding.kind in class_labels.KINDS:
        return _hint_for_any_kind(finding) or class_labels.hint_for(finding)
    if finding.kind in indices.KINDS:
        return _hint_for_any_kind(finding) or indices.hint_for(finding)
    for table in (ids, floats):
        if finding.kind in table.KINDS:
            return _hint_for_any_kind(finding) or first_that_fits(table.HINTS, finding, fields_of(finding))
    return None
