"""Lays out an audit's report, and the error of `skip_bad`, as a headline and named rows of several lines."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .._diagnose.labels.conclusion import Survey, conclude
from .bad_sample import BadSample

if TYPE_CHECKING:
    from .audit import Audit

_NAME_WIDTH = 14
_TEXT_WIDTH = 100
_SHOWN_LABELS = 24
_SHOWN_SAMPLES = 10


def format_rows(headline: str, rows: Mapping[str, list[str]]) -> str:
    """Return the headline and the rows. A row with no lines is left out."""
    lines = [headline]
    for name, row in rows.items():
        lines += [f"  {'' if number else name:<{_NAME_WIDTH}}{line}" for number, line in enumerate(row)]
    return "\n".join(lines)


def wrap_row(text: str) -> list[str]:
    return textwrap.wrap(text, _TEXT_WIDTH, break_on_hyphens=False, break_long_words=False)


def format_audit(audit: "Audit") -> str:
    headline = f"{len(audit.bad):,} of {audit._size:,} {'sample' if audit._size == 1 else 'samples'}"
    headline += " is bad" if len(audit.bad) == 1 else " are bad"
    conclusion = conclude_audit(audit)
    if not audit.complete:
        headline = f"The audit is incomplete, since an exception stopped the stream. Up to there, {headline}"
        conclusion = "The rest of the stream was not read, and nothing is known about it."
    elif audit.non_finite:
        conclusion += " Unless the NaNs or infinities are meant, leave out the samples in .non_finite too."
    rows = {
        **_label_rows(audit),
        "bad samples": format_samples(audit.bad, "in .bad"),
        "not finite": format_samples(audit.non_finite, "in .non_finite"),
        "conclusion": wrap_row(" ".join([conclusion, *audit._remarks])),
    }
    return format_rows(headline, rows)


def conclude_audit(audit: "Audit") -> str:
    unreadable = sum(bad.error is not None for bad in audit.bad)
    readable, out_of_range = audit._size - unreadable, len(audit.bad) - unreadable
    classes = audit._class_names or ()
    return conclude(Survey(audit.counts, audit._classes, audit._ignored, readable, out_of_range, classes))


def format_samples(samples: list[BadSample], where: str) -> list[str]:
    lines = [str(sample) for sample in samples[:_SHOWN_SAMPLES]]
    if len(samples) > _SHOWN_SAMPLES:
        lines.append(f"and {len(samples) - _SHOWN_SAMPLES:,} more, {where}")
    return lines


def _label_rows(audit: "Audit") -> dict[str, list[str]]:
    if audit._classes is None:
        return {}
    allowed = f"0..{audit._classes - 1}"
    if audit._ignored is not None:
        allowed += f", or ignore_index={audit._ignored}"
    groups: dict[str, dict[int, int]] = {"in range": {}, "ignored": {}, "out of range": {}}
    for label, count in audit.counts.items():
        if label == audit._ignored:
            groups["ignored"][label] = count
        else:
            groups["in range" if 0 <= label < audit._classes else "out of range"][label] = count
    return {"allowed": [allowed], **{name: _format_counts(counts) for name, counts in groups.items()}}


def _format_counts(counts: Mapping[int, int]) -> list[str]:
    """Return lines of "label: count" pairs. A long list keeps both of its ends."""
    # An underscore stands for a space at which the line must not be wrapped.
    pairs = [f"{label}:_{count:,}" for label, count in counts.items()]
    if len(pairs) > _SHOWN_LABELS:
        half = _SHOWN_LABELS // 2
        pairs[half:-half] = [f"({len(pairs) - _SHOWN_LABELS:,}_more,_in_.counts)"]
    return [line.replace("_", " ") for line in wrap_row("  ".join(pairs))]
