"""Completes a catalogue entry with the evidence. Nothing here waits for the GPU."""

import os
import sys

from .._cuda import blocking
from .._notes import install_call as rerun
from . import Explanation
from .catalogue.entry import Rank, Words
from .error_evidence import Evidence
from .selection import Match

_BY_SYSTEM = {
    "{system_log}": ("Xid lines in dmesg", "display resets in the Windows event log"),
    "{library_path}": ("LD_LIBRARY_PATH", "PATH"),
}


def _fill(words: Words, evidence: Evidence) -> str:
    text = words if isinstance(words, str) else words(evidence)
    for blank, fillings in _BY_SYSTEM.items():
        text = text.replace(blank, fillings[evidence.on_windows]) if blank in text else text
    return text


def _mistakes() -> list[str]:
    """Attempts to set the variable that have no effect."""
    name = blocking.VARIABLE
    attempts = {
        "a Python variable": hasattr(sys.modules.get("__main__"), name),
        "an argument of the program": any(argument.startswith(name) for argument in sys.argv[1:]),
    }
    return [
        f"{name} is {what} here, which has no effect: it must be an environment variable."
        for what, tried in attempts.items()
        if tried and os.environ.get(name) != "1"
    ]


def explanation(match: Match) -> Explanation:
    entry, evidence = match.entry, match.evidence
    cause, advice = [_fill(entry.cause, evidence)], [_fill(entry.advice, evidence)]
    # A report has its own line, and a warning or another program's message has no traceback.
    of_a_traceback = not match.report and entry.rank is not Rank.WARNING and (entry.fatal or not entry.printed)
    if of_a_traceback and entry.late:
        if rerun.is_blocking(evidence):
            cause.append("The traceback's line can be trusted if CUDA_LAUNCH_BLOCKING=1 was set before CUDA started.")
        else:
            cause.append("The traceback's line cannot be trusted: the GPU reports errors late.")
        advice.append((entry.rerun or rerun.to_find_the_line)(evidence))
        advice += _mistakes() if evidence.in_this_process else []
    elif of_a_traceback:
        cause.append("The traceback's line can be trusted.")
    if match.in_doubt:
        cause.append("Progress follows it in the log. Either that was written late, or the job outlived this error.")
    if entry.fatal:
        advice.insert(0, "Restart the process: its CUDA context is lost.")
    elif of_a_traceback:
        advice.append("This error alone does not end the CUDA context.")
    report = f"\n\n{match.report}" if match.report else ""
    return Explanation(entry.name, entry.fatal, " ".join(cause) + report, " ".join(filter(None, advice)).strip())
