"""Writes the `install(...)` call with which a second run would say more.

A second `install()` replaces the first, so the call repeats the settings that the user chose. Those of a log are not
known, so there `process` is None.
"""

import json
import os
import sys
from typing import Any

from ..._cuda.blocking import VARIABLE as BLOCKING
from ..._explain.catalogue.entry import Rerun
from ..._explain.error_evidence import Evidence, Process
from ..._settings import CACHES, GROUPS, TORCH_GROUPS, Settings, variable
from ..._torch.private.dynamo import can_check_compiled_code, compiled_graphs_ran

#: What "all" stands for in each setting.
_ALL = {"checks": GROUPS, "watch": TORCH_GROUPS, "caches": CACHES}


def _as_source(name: str, value: object) -> str:
    if name in _ALL and value == _ALL[name]:
        return '"all"'
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | tuple) else repr(value)


def _call(process: Process | None, added: dict[str, Any]) -> str:
    """Return the words that complete "run again with"."""
    chosen = process.chosen if process else {}
    # An open scope overrides install(), so the call to change is the scope's.
    in_scope = process is not None and process.in_scope
    settings = {name: value for name, value in {**chosen, **added}.items() if (name, value) != ("tolerate", 0)}
    arguments = ", ".join(f"{name}={_as_source(name, value)}" for name, value in settings.items())
    call = f"gpuguard.{'guard' if in_scope else 'install'}({arguments})"
    variables = " ".join(f"{variable(name)}={'all' if name in _ALL else 1}" for name, value in added.items())
    if in_scope and "launch_blocking" in added:  # A scope opens after CUDA has started, which is too late.
        return f"{variables} in the environment"
    if process is None:
        return f"{call}, keeping any settings that you already pass"
    # Nothing reads a variable while gpuguard is off, and an argument would override it.
    if not added or process.settings is None or chosen.keys() & added.keys():
        return call
    return f"{call}, or with {variables} in the environment"


def _to_find_the_line(evidence: Evidence) -> str:
    if evidence.launches_block:
        return ""
    call = _call(evidence.process, {"launch_blocking": True})
    return f"To find the real line, run again with {call}. That must come before anything starts CUDA."


def _misplaced_variable() -> list[str]:
    """Return a sentence for each attempt to set CUDA_LAUNCH_BLOCKING that has no effect."""
    attempts = {
        "a Python variable": hasattr(sys.modules.get("__main__"), BLOCKING),
        "an argument of the program": any(argument.startswith(BLOCKING) for argument in sys.argv[1:]),
    }
    return [
        f"{BLOCKING} is {attempt} here, which has no effect: it must be an environment variable."
        for attempt, was_made in attempts.items()
        if was_made and os.environ.get(BLOCKING) != "1"
    ]


def _to_name_the_value(rerun: Rerun, evidence: Evidence) -> str:
    process = evidence.process
    settings = evidence.settings or Settings.of({})
    failed = {name for name, guard in process.guards.items() if guard.failure} if process else set()
    if evidence.settings and "checks" in failed:
        return f"gpuguard's checks failed: gpuguard.status() says why. {_to_find_the_line(evidence)}"

    added: dict[str, Any] = {}
    # Without the kernel, a watched call site goes unchecked after its first calls.
    can_watch = settings.kernel == "fused" and failed.isdisjoint(("kernel", "watch"))
    if not {*settings.checked, *(settings.watched if can_watch else ())}.issuperset(rerun.groups or TORCH_GROUPS):
        # Giving either setting turns off what is watched by default, so nothing less than "all" may be advised.
        name = "watch" if can_watch else "checks"
        added[name] = _ALL[name]
    # The assertion of an eager kernel shows that no graph is to blame.
    may_be_compiled = rerun.compiled or (not rerun.groups and process is not None and compiled_graphs_ran())
    must_not_compile = may_be_compiled and process is not None and not can_check_compiled_code()
    if may_be_compiled and not must_not_compile and not settings.compiled:
        added["compiled"] = True
    if evidence.settings and not added and not must_not_compile:
        covered = "Every check that could apply was on, so it came from a call that gpuguard does not check."
        return f"{covered} {'' if rerun.on_the_cpu else _to_find_the_line(evidence)}"

    opening = "To get" if rerun.groups or rerun.compiled else "If an operator asserted, to get"
    advice = [f"{opening} the value, its position and your line, run again with {_call(process, added)}."]
    if must_not_compile:
        advice.append("Do so without torch.compile, since checks in compiled code need torch 2.6 or later.")
    if "watch" in added and settings.watches_indexing_in_training and not rerun.compiled:
        advice.append("By default, x[index] is watched only once the program trains, and not under inference_mode.")
    if not (rerun.groups or rerun.on_the_cpu or evidence.launches_block):
        advice.append("If it still gets through, add launch_blocking=True to find the line.")
    return " ".join(advice)


def rerun_advice(rerun: Rerun, evidence: Evidence) -> str:
    """Return the sentences on how to run again, or "" if no setting would say more."""
    # No check of gpuguard's finds the value behind a fault in CuPy.
    names_the_value = rerun.names_the_value and not evidence.is_without_torch
    advice = _to_name_the_value(rerun, evidence) if names_the_value else _to_find_the_line(evidence)
    mistakes = _misplaced_variable() if evidence.process and not rerun.on_the_cpu else []
    return " ".join([advice, *mistakes]).strip()
