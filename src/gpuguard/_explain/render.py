"""Writes the explanation of a failure, from its entry in the catalogue and the evidence."""

from .catalogue.entry import Kind, Text
from .error_evidence import Evidence
from .events import Failure
from .explanation import Explanation
from .selection import Selection

#: Each placeholder's words on Linux and on Windows.
_PLACEHOLDERS = {
    "{system_log}": ("Xid lines in dmesg", "display resets in the Windows event log"),
    "{library_path}": ("LD_LIBRARY_PATH", "PATH"),
}


def _fill(text: Text, evidence: Evidence) -> str:
    filled = text if isinstance(text, str) else text(evidence)
    for placeholder, (linux, windows) in _PLACEHOLDERS.items():
        filled = filled.replace(placeholder, windows if evidence.on_windows else linux)
    return filled


def _has_traceback(failure: Failure) -> bool:
    """Return False for a warning, for another program's message, and for a report, which names its own line."""
    entry = failure.entry
    if entry.rerun and entry.rerun(failure.evidence).on_the_cpu:  # Its line is in generated code.
        return False
    return not failure.report and entry.kind is not Kind.HARMLESS and (entry.fatal or not entry.printed)


def _trust_in_the_traceback(failure: Failure) -> str:
    process = failure.evidence.process
    if not failure.entry.asynchronous:
        return "The traceback's line can be trusted."
    if process and process.launch_blocking:
        return "The traceback's line can be trusted if CUDA_LAUNCH_BLOCKING=1 was set before CUDA started."
    return "The traceback's line cannot be trusted, because the GPU reports errors asynchronously."


def render(failure: Failure, selection: Selection, rerun_advice: str) -> Explanation:
    """Return the explanation of the selected failure. `rerun_advice` says how to run again to learn more."""
    entry = failure.entry
    cause = [_fill(entry.cause, failure.evidence)]
    advice = [_fill(entry.advice, failure.evidence), rerun_advice]
    reports = [failure.report]
    if _has_traceback(failure):
        cause.append(_trust_in_the_traceback(failure))
    if selection.in_doubt:
        cause.append("Progress follows it in the log. Either that was written late, or the job outlived this error.")
    rivals = [other.summary for other in selection.others if other.uncaught or not other.progress_follows]
    if rivals:
        cause.append(f"The log is ambiguous, so look also at {', '.join(rivals)}.")
    earlier = selection.earlier
    if earlier:
        cause.append(f"See also {earlier.location}. {_fill(earlier.entry.cause, earlier.evidence)}")
        advice[0] = _fill(earlier.entry.advice, earlier.evidence)
        reports.insert(0, earlier.report)
    if entry.fatal:
        advice.insert(0, "Restart the process: its CUDA context is lost.")
    elif _has_traceback(failure):
        advice.append("This error alone does not end the CUDA context.")

    summary = "\n".join(filter(None, [" ".join(cause), selection.lead]))
    text = "\n\n".join(filter(None, [summary, *reports]))
    return Explanation(entry.name, entry.fatal, text, " ".join(filter(None, advice)))


def describe_no_answer(selection: Selection, log_name: str) -> str:
    """Return one line on a log in which no known failure ended the job, with the errors that it does hold."""
    if not selection.others:
        return f"{log_name} holds no CUDA or cache failure that gpuguard knows."
    sentences = [f"no CUDA or cache failure that gpuguard knows ended the job in {log_name}."]
    survived = [other for other in selection.others if other.progress_follows]
    remaining = [other.summary for other in selection.others if not other.progress_follows]
    if survived:
        sentences.append(f"It went on after {', '.join(other.summary for other in survived)}.")
    for other in survived:
        if other.uncaught:
            sentences.append(f"If the progress after {other.summary} was only written late, this error was the cause.")
    if remaining:
        sentences.append(f"Look at {', '.join(remaining)}.")
    if survived:
        sentences.append("Pipe an error in alone to have it explained.")
    return " ".join(sentences)
