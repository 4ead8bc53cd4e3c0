"""The questions that several tables of hints ask about a finding, and the fields and rows that they share."""

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint
from .earlier_batches import advise_skipping, advise_skipping_nan, describe_clean_run

_SHORTEST_SEQUENCE = 8


def shift_of(finding: OutOfRangeFinding) -> int:
    """Return what the loop added to the dataset's value, as in `labels - 1`."""
    return finding.sample.shift if finding.sample else 0


def are_just_past_the_end(finding: OutOfRangeFinding) -> bool:
    """Return True if the bad values are past the end by about as many as people add tokens to a vocabulary."""
    return finding.bad[1] - finding.size < max(4, finding.size / 100)


def _count_up(finding: OutOfRangeFinding) -> bool:
    """Return True if the bad value's row counts up as positions do: from 0, from 1, or in RoBERTa from 2."""
    if finding.stats is None or holds_token_ids(finding):
        return False
    may_be_sequence = finding.kind is kinds.ID or finding.size >= _SHORTEST_SEQUENCE
    return may_be_sequence and finding.stats.counts_up_from in (0, 1, 2)


def holds_token_ids(finding: OutOfRangeFinding) -> bool:
    """Return True if the values came from the field in which tokenizers return their ids."""
    return finding.sample is not None and finding.sample.key == "input_ids"


def fields_of(finding: OutOfRangeFinding) -> dict[str, object]:
    """Return the values that the text of any hint may use."""
    largest = finding.bad[1]
    shift = shift_of(finding)
    return {
        "op": finding.call.op,
        "value": finding.value,
        "high": finding.high,
        "size": finding.size,
        "largest": largest,
        "needed": largest + 1,
        "column": finding.position[-1] if finding.position else 0,
        "held": finding.value - shift,
        "shifts": f"adds {shift} to" if shift > 0 else f"subtracts {-shift} from",
        "were_clean": describe_clean_run(finding),
        "skip_bad": advise_skipping(finding),
        "skip_nan": advise_skipping_nan(finding),
    }


#: For ids and indices alike.
POSITIONS = Hint(
    "positions",
    _count_up,
    "The values seem to count up. If they are positions, the sequence is longer than the position table allows: "
    "truncate it to {column}. If they number rows or categories, {largest} needs a size of {needed}.",
)
