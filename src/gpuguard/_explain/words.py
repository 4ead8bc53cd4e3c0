"""Completes a catalogue entry with what is known of this process. Nothing here waits for the GPU."""

import os
import sys

from .._cuda import blocking, watchdog
from .._settings import GROUPS
from . import Explanation, this_process
from .catalogue import ASSERTION_LINE, ASSERTIONS, Rank
from .scan import Match

_ALL_CHECKS = 'gpuguard.install(checks="all"), or GPUGUARD_CHECKS=all'


def _is_blocking() -> bool:
    return os.environ.get(blocking.VARIABLE) == "1"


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
        if tried and not _is_blocking()
    ]


def _checks(in_this_process: bool, group: str | None) -> str:
    session = this_process.session
    if not in_this_process or not session or not (settings := session.settings):
        covered = f'The "{group}" checks cover this. ' if group else ""
        return f"{covered}To get the value, its position and your line, run with {_ALL_CHECKS}."
    sentences = []
    if (checks := session.guards.get("checks")) and checks.failure:
        sentences.append("gpuguard's checks could not start: gpuguard.status() says why.")
    if off := [name for name in GROUPS if name not in (*settings.checks, "gather")]:
        sentences.append(f"These checks were off: {', '.join(off)}. Turn them on with {_ALL_CHECKS}.")
    if not settings.compiled and "torch._inductor.compile_fx" in sys.modules:
        sentences.append("Compiled code was unchecked: add compiled=True, or GPUGUARD_COMPILED=1.")
    return " ".join(sentences) or "Every check was on, so it came from a kernel that gpuguard does not check."


def _watchdog(in_this_process: bool) -> str:
    if in_this_process and (devices := watchdog.watched_devices()) is not None:
        return f"The display watchdog is {watchdog.describe(devices)}."
    return "`gpuguard doctor`, on that machine, says whether a display watchdog is on."


def _line(match: Match, in_this_process: bool) -> str:
    if match.entry.rank is Rank.WARNING:
        return ""
    if not match.entry.late:
        return "The traceback's line can be trusted."
    if in_this_process and _is_blocking():
        return "The traceback's line can be trusted if CUDA_LAUNCH_BLOCKING=1 was set before CUDA started."
    return (
        "The traceback's line cannot be trusted: the GPU reports errors late. "
        "gpuguard.install(launch_blocking=True) finds the real one."
    )


def explanation(match: Match, *, in_this_process: bool) -> Explanation:
    entry = match.entry
    cause, advice, group = [entry.cause], [entry.advice], None
    if entry is ASSERTION_LINE:
        for words, covered_by, meaning in ASSERTIONS:
            if any(word in match.line.lower() for word in words.split("|")):
                cause.append(f"Here {meaning}.")
                group = covered_by
                break
    cause.append(_line(match, in_this_process))

    if "{" in entry.advice:
        advice = [entry.advice.format(checks=_checks(in_this_process, group), watchdog=_watchdog(in_this_process))]
    if entry.late and in_this_process:
        advice += _mistakes()
    if entry.fatal:
        advice.insert(0, "Restart the process: its CUDA context is lost.")
    elif entry.rank is not Rank.WARNING:
        advice.append("This error alone does not end the CUDA context.")
    return Explanation(entry.name, entry.fatal, " ".join(cause).strip(), " ".join(advice))
