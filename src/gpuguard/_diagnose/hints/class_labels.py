"""Hints for class labels. The causes that an audit can see too are in `label_hints`, and the others are here."""

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.class_list import advise_on_stray_folders, describe_classes
from ..labels.hint import Hint, first_that_fits
from ..labels.label_hints import LabelFacts, hint_by_classes, hint_by_range, hint_by_value
from .common import (
    advise_skipping,
    are_just_past_the_end,
    audit_call,
    fields_of,
    has_run_clean,
    holds_token_ids,
    looks_like_one_bad_sample,
)

_LOSSES_OF_TOKENS = ("liger_fused_linear_cross_entropy", "cut_cross_entropy", "trl_chunked_logprob")
# Even a vocabulary of single characters has about this many.
_FEWEST_TOKENS = 28


def label_facts(finding: OutOfRangeFinding) -> LabelFacts:
    """Describe the finding's values as class labels."""
    stats = finding.stats
    takes_ignore_index = finding.ignored is not None or finding.kind is kinds.LABEL
    return LabelFacts(
        num_classes=int(finding.size),
        bad=(int(finding.bad[0]), int(finding.bad[1])),
        good=(int(finding.good[0]), int(finding.good[1])) if finding.good else None,
        bad_count=stats.bad_count if stats else None,
        largest_below_255=int(stats.largest_below_255) if stats and stats.largest_below_255 else None,
        ignore_index=finding.ignored,
        has_ignored=stats is not None and stats.has_ignored,
        may_be_mask=len(finding.shape) >= 2,
        may_be_sequence=finding.size >= _FEWEST_TOKENS,  # A language model's loss gets its labels flattened.
        is_language_model=holds_token_ids(finding) or finding.call.op in _LOSSES_OF_TOKENS,
        classes=(finding.sample and finding.sample.classes) or (),
        op_without_ignore_index=None if takes_ignore_index else finding.call.op,
        has_head=finding.kind not in (kinds.CLASS, kinds.LABEL),
        audit_call=audit_call(finding),
    )


#: For labels that are past the end.
HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint(
        "few after clean batches",
        lambda finding: finding.stats and looks_like_one_bad_sample(finding),
        "Few values are bad and {were_clean}, so look at this sample first. If {value} is a real class, {head} is "
        "too small. {audit_tells_which}",
    ),
    Hint(
        "after clean batches",
        has_run_clean,
        "Since {were_clean}, look at this batch's data first. If {value} is a real class that comes late or rarely, "
        "{head} is too small. {audit_tells_which}",
    ),
    Hint(
        "no room for the blank",
        lambda finding: finding.kind is kinds.CTC_LABEL and finding.bad == (finding.size, finding.size),
        "The blank takes one of the {size} classes. If the alphabet has {size} symbols besides, {needs}.",
    ),
)


def _hint_by_place(finding: OutOfRangeFinding, labels: LabelFacts) -> str:
    """Return the causes that fit where the bad labels lie and how many they are, and show the dataset's classes."""
    hint = None
    if labels.bad[0] >= 0 and not labels.may_be_tokens:
        hint = first_that_fits(HINTS, finding, fields_of(finding) | labels.fields)
    hint = hint or hint_by_range(labels)
    if labels.classes:
        return f"{hint} {advise_on_stray_folders(labels.classes) or describe_classes(labels.classes)}"
    return hint


def hint_for(finding: OutOfRangeFinding) -> str:
    """Return the hint for values that are class labels."""
    labels = label_facts(finding)
    hint = hint_by_classes(labels) or hint_by_value(labels) or _hint_by_place(finding, labels)
    # Skipping would drop every mask that has a foreground, or every text that uses a token which was added.
    if labels.may_be_binary_mask or (labels.may_be_tokens and are_just_past_the_end(finding)):
        return hint
    return f"{hint} {advise_skipping(finding)}".rstrip()
