"""Turns a finding into words.

Values appear one at a time, since token ids are people's text. The words "CUDA error" and
"out of memory" never appear, since some trainers catch errors by them.
"""

import math
import os
import textwrap

from .._errors import OutOfRangeError, error_class
from .finding import Finding
from .hints import hint_for

NOT_RUN = "The operation was not run."
CUDA_SURVIVED = f"{NOT_RUN} CUDA is still usable."
LATE_AND_FATAL = "This is reported late: the operation ran, and its assert ends the CUDA context. Restart needed."
LATE_AND_SILENT = "This is reported late: the operation ran out of bounds, so its results cannot be trusted."

_ONE_RANK = "Do not skip the batch on this rank alone: the other ranks would wait for it."
_WIDTH = 110


def _number(found: Finding) -> str:
    """The value in few digits, but enough that it is seen to be out of range."""
    if isinstance(found.value, int):
        return str(found.value)
    spellings = (f"{found.value:.{digits}g}" for digits in range(4, 18))
    return next((text for text in spellings if not found.low <= float(text) <= found.high), str(found.value))


def _fill(template: str, found: Finding) -> str:
    s, es, are = ("", "", "is") if found.size == 1 else ("s", "es", "are")
    return template.format(
        op=found.site.op, value=_number(found), low=found.low, high=found.high, ignored=found.ignored,
        size=found.size, usable=found.size - 2, largest=found.bad[1], needed=found.bad[1] + 1,
        s=s, es=es, are=are,
    )  # fmt: skip


def _hint(found: Finding) -> str | None:
    hint = hint_for(found)
    return _fill(hint.text, found) if hint else None


def _allowed(found: Finding) -> str:
    allowed = _fill(found.role.allowed, found) if found.low <= found.high else "nothing"
    return allowed if found.ignored is None else f"{allowed}, or ignore_index={found.ignored}"


def _found(found: Finding) -> str:
    place = found.role.argument + (str(list(found.position)) if found.position else "")
    if found.survey is None:
        return f"a bad value at {place}; there may be more"
    count, total = found.survey.bad_count, math.prod(found.shape)
    if count == 1:
        return f"1 of {total:,} value{'s' * (total > 1)} is bad: {place}"
    return f"{count:,} of {total:,} values are bad; the first is {place}"


def _where(found: Finding) -> str | None:
    site = found.site
    return site.filename and f"{os.path.basename(site.filename)}:{site.lineno} in {site.function}"


def describe(found: Finding, outcome: str | None) -> str:
    rows = {
        "allowed": _allowed(found),
        "found": _found(found),
        "tensors": found.tensors,
        "module": found.site.module,
        "where": _where(found),
        "rank": found.site.rank and f"{found.site.rank}. {_ONE_RANK}",
        "hint": _hint(found),
    }
    lines = [f"{found.site.op} got {_fill(found.role.problem, found)}"]
    for label, text in rows.items():
        if text:
            wrapped = textwrap.wrap(text, _WIDTH, break_on_hyphens=False) if label == "hint" else [text]
            lines.append(f"  {label:<9}" + f"\n{'':11}".join(wrapped))
    return "\n".join([*lines, outcome] if outcome else lines)


def to_error(found: Finding, outcome: str | None, *, index_error: bool = False) -> OutOfRangeError:
    return error_class(index_error)(
        describe(found, outcome),
        op=found.site.op,
        value=found.value,
        position=found.position,
        count=found.survey.bad_count if found.survey else None,
        filename=found.site.filename,
        lineno=found.site.lineno,
        hint=_hint(found),
    )
