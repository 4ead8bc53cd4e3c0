"""Writes the explanation of a failure, from its entry in the catalogue and the evidence."""

from collections.abc import Sequence

from .._text import without_secrets
from .catalogue.entry import Kind, Text
from .error_evidence import Evidence
from .explanation import Explanation
from .failure import Failure, Severity

#: Each placeholder's words on Linux and on Windows.
_PLACEHOLDERS = {
    "{system_log}": ("Xid lines in dmesg", "display resets in the Windows event log"),
    "{library_path}": ("LD_LIBRARY_PATH", "PATH"),
}


def _fill(text: Text, evidence: Evidence) -> str:
    filled = text if isinstance(text, str) else text(evidence)
    for placeholder, (linux, windows) in _PLACEHOLDERS.items():
        filled = filled.replace(placeholder, windows if evidence.on_windows else linux)
    return without_secrets(filled)


def has_traceback(failure: Failure) -> bool:
    """Return False for a warning, for another program's message, and for a report, which names its own line."""
    entry = failure.entry
    if entry.from_a_bad_value and not entry.asynchronous:  # Its line is in code that Inductor made for the CPU.
        return False
    return bool(entry.phrases) and entry.kind is not Kind.HARMLESS and (entry.fatal or not entry.printed)


def _trust_in_the_traceback(failure: Failure) -> str:
    if not failure.entry.asynchronous:
        return "The traceback's line can be trusted."
    if failure.evidence.launches_block:
        return "The traceback's line can be trusted if CUDA_LAUNCH_BLOCKING=1 was set before CUDA started."
    return "The traceback's line cannot be trusted, because the GPU reports errors asynchronously."


def describe_briefly(failure: Failure) -> str:
    """Return a failure's place and its name, such as "line 12 (GPU memory exhausted, a warning)"."""
    remark = {Severity.WARNING: ", a warning", Severity.FINAL: ", fatal" if failure.entry.fatal else ", uncaught"}
    return f"{failure.location} ({failure.entry.name}{remark.get(failure.severity, '')})"


def render(failure: Failure, rerun_advice: str, others: Sequence[Failure] = ()) -> Explanation:
    """Return the explanation of a failure. `others` are the log's other failures, whose reports are repeated too."""
    entry = failure.entry
    cause = [_fill(entry.cause, failure.evidence)]
    # Beside torch, an asynchronous error may be either library's.
    is_cupys = failure.evidence.is_without_torch if entry.asynchronous else failure.evidence.comes_from_cupy
    advice = [_fill((is_cupys and entry.cupy_advice) or entry.advice, failure.evidence), rerun_advice]
    if has_traceback(failure):
        cause.append(_trust_in_the_traceback(failure))
    if others:
        cause.append(f"This is {failure.location}. The log also holds {', '.join(map(describe_briefly, others))}.")
    if entry.fatal:
        advice.insert(0, "Restart the process: its CUDA context is lost.")
    elif has_traceback(failure):
        advice.append("This error alone does not end the CUDA context.")

    summary = "\n".join(filter(None, [" ".join(cause), failure.lead]))
    text = "\n\n".join(filter(None, [summary, failure.report, *(other.report for other in others)]))
    return Explanation(entry.name, entry.fatal, text, " ".join(filter(None, advice)))
