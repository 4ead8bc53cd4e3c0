"""Turns a finding into words.

Values appear one at a time, since token ids are people's text. The words "CUDA error" and
"out of memory" never appear, since some trainers catch errors by them.
"""

import math
import re
import textwrap

from .._ranges.hints import hint_for
from .._where import frames as places
from . import kinds as roles
from .out_of_range import Finding

NOT_RUN = "The operation was not run."
CUDA_SURVIVED = f"{NOT_RUN} CUDA is still usable."
LATE = "This is reported late: the operation has run on this value, so its results cannot be trusted."
LATE_AND_FATAL = "This is reported late: the operation ran, and its assert ends the CUDA context. Restart needed."
LATE_AND_SUSPECT = "This is reported late: the operation ran, and may be what ended the CUDA context. Restart needed."
LATE_AND_MENDED = (
    "This is reported late: the operation ran, and on a mended copy, but the CUDA context ended before backward "
    "did.\nSomething else probably used the same value. Restart needed."
)

RAN = "The operation ran"
AFTER_BACKWARD = (
    f"{RAN} with a stand-in for each bad value. CUDA is still usable. The gradients hold that batch, so\n"
    "zero them. An optimizer that is fused into backward, and other ranks, may have stepped on it."
)
NO_BACKWARD_CAME = (
    f"{RAN} with a stand-in for each bad value, and this is reported late. CUDA is still usable.\n"
    "Discard that batch's results, and zero any gradients that came from them."
)
TOLERATED = f"{RAN} with these targets ignored, and training goes on."

NOT_TOLERATED = "It was not tolerated, because {}."
NO_STAND_IN = "a stand-in for an id would train a real row of the table"
NO_IGNORE_INDEX = "only the class targets of cross_entropy and nll_loss can be ignored"
LIMIT_REACHED = "the limit of tolerate={} is used up"
NOTHING_LEFT = "no valid target is left, so the mean loss would be NaN"
NO_BACKWARD = "gradients are off here, as under no_grad, so a metric would change in silence"
NO_HOOK = (
    "tolerate needs an eager cross_entropy or nll_loss on plain CPU or CUDA tensors, outside\n"
    "torch.compile, torch.func, dispatch modes and custom autograd functions, and torch 2.9 or later"
)

_ONE_RANK = "Do not skip the batch on this rank alone: the other ranks would wait for it."
_WIDTH = 110


def _number(found: Finding) -> str:
    """The value in few digits, but enough that it is seen to be out of range."""
    if isinstance(found.value, int):
        return str(found.value)
    spellings = (f"{found.value:.{digits}g}" for digits in range(4, 18))
    return next((text for text in spellings if not found.low <= float(text) <= found.high), str(found.value))


def _audit(found: Finding) -> str:
    ignored = "" if found.ignored in (None, -100) else f", ignore_index={found.ignored}"
    return f"gpuguard.audit(dataset, {found.size}{ignored})"


def _fill(template: str, found: Finding) -> str:
    s, es, are = ("", "", "is") if found.size == 1 else ("s", "es", "are")
    largest, needed, model = found.bad[1], found.bad[1] + 1, found.model
    head, needs = "the head", f"label {largest} needs {needed} outputs"
    if found.role in (roles.CLASS, roles.LABEL):
        head, needs = "num_classes", f"class {largest} needs num_classes={needed}"
    return template.format(
        op=found.site.op, value=_number(found), low=found.low, high=found.high, ignored=found.ignored,
        size=found.size, usable=found.size - 2, largest=largest, needed=needed, head=head, needs=needs,
        column=found.position and found.position[-1], clean=found.clean_calls, audit=_audit(found),
        model=model, finite=", and its parameters are finite" if model and model.is_finite else "",
        s=s, es=es, are=are,
    )  # fmt: skip


def hint(found: Finding) -> str | None:
    row = hint_for(found)
    return _fill(row.text, found) if row else None


def _allowed(found: Finding) -> str:
    allowed = _fill(found.role.allowed, found) if found.low <= found.high else "nothing"
    return allowed if found.ignored is None else f"{allowed}, or ignore_index={found.ignored}"


def _found(found: Finding) -> str:
    place = (found.name or found.role.argument) + (str(list(found.position)) if found.position else "")
    if found.survey is None:
        return f"a bad value at {place}; there may be more"
    count, total = found.survey.bad_count, math.prod(found.shape)
    if count == 1:
        return f"1 of {total:,} value{'s' * (total > 1)} is bad: {place}"
    return f"{count:,} of {total:,} values are bad; the first is {place}"


def _where(found: Finding) -> str | None:
    place, caller = found.site.place, found.site.caller
    if not (first := caller or place):
        return None
    text = f"{places.short_name(first)} in {first.function}"
    return f"{text}, through {places.short_name(place)}" if place and place != first else text


def _wrapped(text: str) -> list[str]:
    """A call stays on one line, so that it can be pasted."""
    glued = re.sub(r"\w\(.*?\)", lambda call: call[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(glued, _WIDTH, break_on_hyphens=False, break_long_words=False)
    return [line.replace("\0", " ") for line in lines]


def describe(found: Finding, hint: str | None, outcome: str | None) -> str:
    rows = {
        "allowed": _allowed(found),
        "found": _found(found),
        "sample": found.sample and found.sample.text,
        "tensors": found.tensors,
        "module": found.site.module,
        "where": _where(found),
        "rank": found.site.rank and found.site.rank + f". {_ONE_RANK}" * (outcome != TOLERATED),
        "hint": hint,
    }
    lines = [f"{found.site.op} got {_fill(found.role.problem, found)}"]
    for name, text in rows.items():
        if text:
            wrapped = _wrapped(text) if name == "hint" else [text]
            lines.append(f"  {name:<9}" + f"\n{'':11}".join(wrapped))
    return "\n".join([*lines, outcome] if outcome else lines)
