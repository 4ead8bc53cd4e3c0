"""What the hints share: what the earlier batches say about a bad value, the calls to paste, and the texts' fields."""

import math

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..._text import printable

_MANY_BATCHES = 5
# If a value should have turned up this often by now, and has not, the chance that it is an ordinary class is below 1%.
_EXPECTED_SIGHTINGS = 5
_FLATTENED = 1024  # A vector this long is no batch of labels, but masks or sequences.


def _clean_batches(finding: OutOfRangeFinding) -> int:
    """A line may run many times for each batch, and a loader may have been read before training, so both limit it."""
    batches = finding.sample.earlier_batches if finding.sample else None
    return finding.clean_calls if batches is None else min(finding.clean_calls, batches)


def has_run_clean(finding: OutOfRangeFinding) -> bool:
    """Return True if so many batches were clean that the bad value must be rare, or come late in the dataset.

    With labels from 1 to 1000 and 1000 outputs, only one label in a thousand is bad. Dozens of batches pass before the
    first, and its sample is not at fault.
    """
    # Suppose that every value up to this one is a class, and that they are equally common.
    share = 1 - finding.size / (finding.value + 1) if finding.value >= finding.size else 1
    # Each row counts once, since the pixels of one mask are much alike.
    rows_seen = finding.clean_calls * math.prod(finding.shape[:1])
    return _clean_batches(finding) >= _MANY_BATCHES and rows_seen * share >= _EXPECTED_SIGHTINGS


def describe_clean_run(finding: OutOfRangeFinding) -> str:
    """Return "17 earlier batches were clean". The number is the loader's, if this line passed them all."""
    if finding.is_first and finding.sample and finding.sample.earlier_batches == _clean_batches(finding):
        return f"{_clean_batches(finding):,} earlier batches were clean"
    return "earlier calls were clean"


def looks_like_one_bad_sample(finding: OutOfRangeFinding) -> bool:
    """Return True if the fault seems to lie in one sample, after many good ones.

    A value that is one past the end may be the next class, in data that is sorted by class.
    """
    # A detector repeats a box's index for each anchor. In any other short vector, each value is another sample's.
    count = math.prod(finding.shape)
    is_one_per_sample = finding.kind is not kinds.INDEX and finding.shape[:1] == (count,) and count < _FLATTENED
    are_few = finding.stats is None or finding.stats.bad_count <= (1 if is_one_per_sample else max(1, count / 2))
    return has_run_clean(finding) and are_few and finding.value != finding.size


def _arguments(finding: OutOfRangeFinding) -> str:
    """Return the arguments with which `audit` or `skip_bad` checks a dataset as the operator checked this batch."""
    arguments = ["dataset", str(finding.size)]
    if finding.sample and finding.sample.key is not None:
        arguments.append(f"key={printable(repr(finding.sample.key))}")
    if finding.ignored not in (None, -100):
        arguments.append(f"ignore_index={finding.ignored}")
    return ", ".join(arguments)


def audit_call(finding: OutOfRangeFinding) -> str | None:
    """Return the call to paste, or None if the job has no dataset to audit."""
    return f"gpuguard.audit({_arguments(finding)})" if finding.job_has_dataset else None


def advise_skipping(finding: OutOfRangeFinding) -> str:
    """Return the sentence with the `skip_bad` call to paste, or "" unless that would be the right cure.

    Where the size is wrong, skipping would drop a whole class. Where the loop shifts the labels, the dataset's own
    values have another range than the operator's.
    """
    sample = finding.sample
    if sample is None or sample.shift or finding.size <= 1 or len(sample.classes or ()) > finding.size:
        return ""
    is_let_through = finding.value == -100 and finding.ignored is None  # skip_bad allows -100 by default.
    if is_let_through or not looks_like_one_bad_sample(finding):
        return ""
    if finding.good and finding.good[0] < 0:  # These indices count from the end, and skip_bad would take them for bad.
        return ""
    call = f"gpuguard.skip_bad({_arguments(finding)}, training={not finding.gradients_are_off})"
    advice = f"To leave such samples out, use {call} as the dataset."
    if not finding.gradients_are_off:  # Some jobs validate with gradients on, and would count samples twice.
        advice += " For validation data, pass training=False."
    if finding.low < 0 and finding.good is None:
        advice += " If -1 is meant to occur, add ignore_index=-1."
    if sample.key is not None:
        return advice
    # The field is unknown if a collate function made it, or if the labels are one column of it.
    if sample.index is not None and finding.kind is kinds.TARGET:
        return f"{advice} Unless a sample is (input, label), add key=, a function that returns its label."
    return ""


def are_just_past_the_end(finding: OutOfRangeFinding) -> bool:
    """Return True if the bad values are past the end by about as many as people add tokens to a vocabulary."""
    return finding.bad[1] - finding.size < max(4, finding.size / 100)


def holds_token_ids(finding: OutOfRangeFinding) -> bool:
    """Return True if the values came from the field in which tokenizers return their ids."""
    return finding.sample is not None and finding.sample.key == "input_ids"


def fields_of(finding: OutOfRangeFinding) -> dict[str, object]:
    """Return the values that the text of any hint may use."""
    largest = finding.bad[1]
    return {
        "op": finding.call.op,
        "value": finding.value,
        "high": finding.high,
        "size": finding.size,
        "largest": largest,
        "needed": largest + 1,
        "column": finding.position[-1] if finding.position else 0,
        "were_clean": describe_clean_run(finding),
        "skip_bad": advise_skipping(finding),
    }
