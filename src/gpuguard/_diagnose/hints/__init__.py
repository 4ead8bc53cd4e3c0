"""The likely cause of a value that is out of range.

Each kind of value has a table of hints. The first row that fits is shown, and there may be none. A confident wrong hint
is worse than none, and advice must do no harm when it is followed, so a row gives both causes where two fit. In record
mode a finding has one value and nothing about the rest of the tensor, and a hint claims only that much.
"""

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint, first_that_fits
from . import class_labels, floats, indices
from .common import fields_of

#: These come before the table of any kind of value.
HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint(
        "garbage",
        lambda finding: isinstance(finding.value, int) and abs(finding.value) >= max(2**31 - 1, 1000 * finding.size),
        "A value this large usually comes from uninitialised or corrupt memory, or from NaN cast to an integer. "
        "Check how the tensor was made. {skip_bad}",
    ),
    Hint(
        "shifted",
        lambda finding: finding.sample and finding.sample.shift,
        "The program shifts the value that the sample holds. If that value marks entries to skip, do not shift it, and "
        "leave those entries out of the loss. If it is meant to occur, the shift or the size of {size} is wrong. "
        "Otherwise, correct the sample.",
    ),
)

_CLASS_LABELS = (kinds.TARGET, kinds.LABEL, kinds.CTC_LABEL, kinds.CLASS)
_INDICES = (kinds.INDEX, kinds.FLAT_INDEX)


def hint_for(finding: OutOfRangeFinding) -> str | None:
    """Return the text of the finding's hint, or None if the evidence is too weak for one."""
    sample = finding.sample
    if sample and not sample.is_fact:
        # What is known of the dataset still holds, but no hint may blame or skip a sample that is only a guess.
        finding = finding._replace(sample=sample._replace(index=None, key=None, shift=0))
    elif sample and finding.kind in _INDICES and not indices.is_label_field(sample.key):
        # A dimension such as a sequence's length changes with each batch, so audit and skip_bad are given only labels.
        finding = finding._replace(sample=sample._replace(key=None, classes=None))
    fields = fields_of(finding)
    if finding.kind in _CLASS_LABELS:
        return first_that_fits(HINTS, finding, fields) or class_labels.hint_for(finding)
    table = indices.ID_HINTS if finding.kind is kinds.ID else floats.HINTS
    if finding.kind in _INDICES:
        table = indices.INDEX_HINTS
        fields["label_hint"] = class_labels.hint_for(finding)
    return first_that_fits(HINTS + table, finding, fields)
