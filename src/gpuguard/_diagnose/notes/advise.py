"""Explains a failure with all that is known: the catalogue's words, this process's facts and the call to paste."""

import dataclasses
import io
import json
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..._cuda.blocking import VARIABLE as BLOCKING
from ..._explain import exceptions, log_files
from ..._explain.catalogue.entry import Entry, Kind, Text
from ..._explain.error_evidence import Evidence, Process
from ..._explain.explanation import Explanation
from ..._explain.failure import Failure, Severity
from ..._explain.log_scan import first_explainable
from ..._settings import CACHES, GROUPS, TORCH_GROUPS, Settings
from ..._text import without_secrets
from ..._torch.private.dynamo import can_check_compiled_code, compiled_graphs_ran

#: What "all" stands for in each setting.
_ALL = {"checks": GROUPS, "watch": TORCH_GROUPS, "caches": CACHES}
_FIND_THE_LINE = (
    "To find the real line, pass launch_blocking=True to gpuguard.install too, before anything starts CUDA, or use "
    "`gpuguard run --launch-blocking COMMAND`."
)


def _as_source(name: str, value: object) -> str:
    if name in _ALL and value == _ALL[name]:
        return '"all"'
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | tuple) else repr(value)


def _call(process: Process | None, added: dict[str, Any]) -> str:
    """Return the words that complete "run again with". Of a log, `process` is None, and the settings are not known.

    A second `install()` replaces the first, so the call repeats the settings that the user chose.
    """
    settings = {**process.chosen, **added} if process else added
    arguments = ", ".join(f"{name}={_as_source(name, value)}" for name, value in settings.items())
    if process is None:
        return f"gpuguard.install({arguments}), keeping any settings that you already pass"
    # An open scope overrides install(), so the call to change is the scope's.
    return f"gpuguard.{'guard' if process.in_scope else 'install'}({arguments})"


def _misplaced_variable() -> list[str]:
    """Return a sentence for each attempt to set CUDA_LAUNCH_BLOCKING that has no effect."""
    attempts = {
        "a Python variable": hasattr(sys.modules.get("__main__"), BLOCKING),
        "an argument of the program": any(argument.startswith(BLOCKING) for argument in sys.argv[1:]),
    }
    return [
        f"{BLOCKING} is {attempt} here, which has no effect: it must be an environment variable."
        for attempt, was_made in attempts.items()
        if was_made
    ]


def _to_name_the_value(evidence: Evidence) -> list[str]:
    """Return the sentences on the checks that were off. There are none if every check was on."""
    process = evidence.process
    settings = evidence.settings or Settings.of({})
    failed = {name for name, guard in process.guards.items() if guard.failure} if process else set()
    added: dict[str, Any] = {}
    # Without the kernel, a watched call site goes unchecked after its first calls.
    can_watch = settings.kernel == "fused" and failed.isdisjoint(("kernel", "watch"))
    if not {*settings.checked, *(settings.watched if can_watch else ())}.issuperset(TORCH_GROUPS):
        # Giving either setting turns off what is watched by default, so nothing less than "all" may be advised.
        name = "watch" if can_watch else "checks"
        added[name] = _ALL[name]

    advice = []
    may_be_compiled = "index out of bounds: " in evidence.text or (process and compiled_graphs_ran())
    if may_be_compiled and process and not can_check_compiled_code():
        advice.append("Run it without torch.compile, since checks in compiled code need torch 2.6 or later.")
    elif may_be_compiled and not settings.compiled:
        added["compiled"] = True
    if added:
        advice.append(f"To get any bad value, its position and your line, run again with {_call(process, added)}.")
    return advice


def rerun_advice(entry: Entry, evidence: Evidence) -> str:
    """Return the sentences on how to run again, or "" if no setting would say more."""
    # No check of gpuguard's finds the value behind a fault in CuPy.
    advice = _to_name_the_value(evidence) if entry.from_a_bad_value and not evidence.is_without_torch else []
    is_raised_late = entry.asynchronous and (entry.fatal or entry.from_a_bad_value)
    if is_raised_late and entry.phrases and not evidence.launches_block:  # A report of gpuguard's has the line.
        advice += [_FIND_THE_LINE, *(_misplaced_variable() if evidence.process else [])]
    return " ".join(advice)


#: Each placeholder's words on Linux and on Windows.
_PLACEHOLDERS = {
    "{system_log}": ("Xid lines in dmesg", "display resets in the Windows event log"),
    "{library_path}": ("LD_LIBRARY_PATH", "PATH"),
}


def _rules_out_expandable_segments(evidence: Evidence) -> bool:
    """They may be on already. Windows lacks them, and on WSL they can fail."""
    options = evidence.variable("PYTORCH_CUDA_ALLOC_CONF") + evidence.variable("PYTORCH_ALLOC_CONF")
    return "expandable_segments:True" in options.replace(" ", "") or evidence.on_windows or evidence.on_wsl


def _cudnn_is_off(evidence: Evidence) -> bool:
    return bool(evidence.process) and not getattr(sys.modules.get("torch.backends.cudnn"), "enabled", True)


#: The words by which the catalogue advises a step, and the test of whether that would change nothing. Each step
#: has a sentence of its own, and the rest of the advice must read well without it.
STEPS: dict[str, Callable[[Evidence], object]] = {
    "expandable_segments:True": _rules_out_expandable_segments,
    "cudnn.enabled = False": lambda evidence: evidence.is_without_torch or _cudnn_is_off(evidence),
    "Set CUDA_LAUNCH_BLOCKING=1": lambda evidence: evidence.launches_block,
    "NCCL_DEBUG=INFO": lambda evidence: evidence.variable("NCCL_DEBUG").upper() in ("WARN", "INFO", "TRACE"),
    "NCCL_SHM_DISABLE=1": lambda evidence: evidence.variable("NCCL_SHM_DISABLE") == "1",
    "PYTHONFAULTHANDLER=1": lambda evidence: evidence.variable("PYTHONFAULTHANDLER"),
    "a copy in FLASHINFER_CUBIN_DIR": lambda evidence: evidence.variable("FLASHINFER_CUBIN_DIR"),
    "out of LD_LIBRARY_PATH": lambda evidence: evidence.process and not evidence.variable("LD_LIBRARY_PATH"),
    "context=True": lambda evidence: evidence.is_without_torch or (evidence.settings and evidence.settings.context),
}


def _without_steps_taken(advice: str, evidence: Evidence) -> str:
    taken = [words for words, is_taken in STEPS.items() if words in advice and is_taken(evidence)]
    sentences = re.split(r"(?<=\.) ", advice)
    return " ".join(sentence for sentence in sentences if not any(words in sentence for words in taken))


def _fill(text: Text, evidence: Evidence) -> str:
    filled = text if isinstance(text, str) else text(evidence)
    for placeholder, (linux, windows) in _PLACEHOLDERS.items():
        filled = filled.replace(placeholder, windows if evidence.on_windows else linux)
    return without_secrets(filled)


def has_traceback(entry: Entry) -> bool:
    """Return False for a warning, for another program's message, and for a report, which names its own line."""
    if entry.from_a_bad_value and not entry.asynchronous:  # Its line is in code that Inductor made for the CPU.
        return False
    return bool(entry.phrases) and entry.kind is not Kind.HARMLESS and (entry.fatal or not entry.printed)


def _trust_in_the_traceback(entry: Entry, evidence: Evidence) -> str:
    if not entry.asynchronous:
        return "The traceback's line can be trusted."
    if evidence.launches_block:
        return "The traceback's line can be trusted if CUDA_LAUNCH_BLOCKING=1 was set before CUDA started."
    return "The traceback's line cannot be trusted, because the GPU reports errors asynchronously."


def describe_briefly(failure: Failure) -> str:
    """Return a failure's place and its name, such as "line 12 (GPU memory exhausted, a warning)"."""
    remark = {Severity.WARNING: ", a warning", Severity.FINAL: ", fatal" if failure.entry.fatal else ", uncaught"}
    return f"{failure.location} ({failure.entry.name}{remark.get(failure.severity, '')})"


def explain_failure(failure: Failure, process: Process | None = None, others: Sequence[Failure] = ()) -> Explanation:
    """Pass `process` only if it raised the error. `others` are a log's other failures, whose reports are repeated."""
    entry = failure.entry
    evidence = dataclasses.replace(failure.evidence, process=process)
    cause = [_fill(entry.cause, evidence)]
    # Beside torch, an asynchronous error may be either library's.
    is_cupys = evidence.is_without_torch if entry.asynchronous else evidence.comes_from_cupy
    remedy = _fill((is_cupys and entry.cupy_advice) or entry.advice, evidence)
    advice = [_without_steps_taken(remedy, evidence), rerun_advice(entry, evidence)]
    if has_traceback(entry):
        cause.append(_trust_in_the_traceback(entry, evidence))
    if others:
        cause.append(f"This is {failure.location}. The log also holds {', '.join(map(describe_briefly, others))}.")
    if entry.fatal:
        advice.insert(0, "Restart the process: its CUDA context is lost.")
    elif has_traceback(entry):
        advice.append("This error alone does not end the CUDA context.")

    summary = "\n".join(filter(None, [" ".join(cause), failure.lead]))
    text = "\n\n".join(filter(None, [summary, failure.report, *(other.report for other in others)]))
    return Explanation(entry.name, entry.fatal, text, " ".join(filter(None, advice)))


def explain_error_or_log(error_or_text: object, process: Process) -> Explanation | None:
    """Do the work of `gpuguard.explain`. A log may come from any process, so this one is not used for it."""
    if isinstance(error_or_text, BaseException):
        failure = exceptions.find_failure(error_or_text)
        return explain_failure(failure, process) if failure else None
    if isinstance(error_or_text, str):
        failures = log_files.read_text(iter([error_or_text.removeprefix("\ufeff")]))
    elif isinstance(error_or_text, bytes):
        failures, _ = log_files.read_file(io.BufferedReader(io.BytesIO(error_or_text)))
    else:
        raise TypeError(f"explain takes an exception or a log's text, not {type(error_or_text).__name__}.")
    failure = first_explainable(failures)
    others = [other for other in failures if other is not failure]
    return explain_failure(failure, others=others) if failure else None
