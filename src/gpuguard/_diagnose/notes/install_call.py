"""Writes the `install(...)` call with which a second run would say more.

A second `install()` replaces the first, so the call repeats the settings that the user chose. Throughout, `process` is
None for a log, whose settings are unknown.
"""

import json
from collections.abc import Sequence
from typing import Any

from ..._explain.catalogue.entry import Rerun
from ..._explain.error_evidence import Evidence, ProcessFacts
from ..._settings import CACHES, GROUPS, TORCH_GROUPS, Settings, variable
from ..._torch.private.dynamo import can_check_compiled_code, compiled_graphs_ran
from .process import misplaced_launch_blocking

#: What "all" stands for in each setting.
_ALL = {"checks": GROUPS, "watch": TORCH_GROUPS, "caches": CACHES}


def _as_source(name: str, value: object) -> str:
    if name in _ALL and value == _ALL[name]:
        return '"all"'
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | tuple) else repr(value)


def _call(process: ProcessFacts | None, added: dict[str, Any]) -> str:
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
    if not added:
        return f"{call} at the top of the program"
    if process is None:
        return f"{call}, keeping any settings that you already pass"
    # Nothing reads a variable while gpuguard is off, and an argument would override it.
    if process.settings is None or chosen.keys() & added.keys():
        return call
    return f"{call}, or with {variables} in the environment"


def _settings_to_add(process: ProcessFacts | None, groups: Sequence[str], compiled: bool) -> dict[str, Any]:
    """Return the settings that would cover these groups of operators, beyond those in force."""
    settings = (process and process.settings) or Settings()
    # Without the kernel, a watched call site goes unchecked after its first calls.
    can_watch = settings.kernel == "fused"
    if process and ("kernel" in process.failed_guards or "watch" in process.failed_guards):
        can_watch = False
    covered = {*settings.checked, *(settings.watched if can_watch else ())}
    added: dict[str, Any] = {}
    if not covered.issuperset(groups):
        # Giving either setting turns off what is watched by default, so nothing less than "all" may be advised.
        name = "watch" if can_watch else "checks"
        added[name] = _ALL[name]
    if compiled and not settings.compiled:
        added["compiled"] = True
    return added


def _blocking_could_help(process: ProcessFacts | None, rerun: Rerun) -> bool:
    return not (rerun.on_the_cpu or (process and process.launch_blocking))


def _to_find_the_line(process: ProcessFacts | None, rerun: Rerun) -> str:
    if not _blocking_could_help(process, rerun):
        return ""
    advice = f"To find the real line, run again with {_call(process, {'launch_blocking': True})}"
    if process and "launch_blocking" in process.failed_guards:
        return f"{advice}, before anything starts CUDA."
    return f"{advice}."


def _compiled_code_is_suspect(process: ProcessFacts | None, rerun: Rerun, evidence: Evidence) -> bool:
    if rerun.compiled or rerun.groups:  # The assertion of an eager kernel shows that no graph is to blame.
        return rerun.compiled
    if process:
        return compiled_graphs_ran()
    return any("torchinductor" in path or "/_inductor/" in path for path in evidence.frames)


def _to_run_uncompiled(process: ProcessFacts) -> str:
    advice = "Checks in compiled code need torch 2.6 or later. To get the value, run again without torch.compile"
    added = _settings_to_add(process, TORCH_GROUPS, compiled=False)
    return f"{advice}, and with {_call(process, added)}." if added else f"{advice}."


def _has_default_watch(process: ProcessFacts | None) -> bool:
    return process is None or bool(process.settings and process.settings.watches_indexing_in_training)


def _to_name_the_value(process: ProcessFacts | None, rerun: Rerun, evidence: Evidence) -> str:
    compiled = _compiled_code_is_suspect(process, rerun, evidence)
    if compiled and process and not can_check_compiled_code():
        return _to_run_uncompiled(process)
    added = _settings_to_add(process, rerun.groups or TORCH_GROUPS, compiled)
    if process and process.settings:
        if "checks" in process.failed_guards:
            return f"gpuguard's checks failed: gpuguard.status() says why. {_to_find_the_line(process, rerun)}"
        if not added:
            covered = "Every check that could apply was on, so it came from a call that gpuguard does not check."
            return f"{covered} {_to_find_the_line(process, rerun)}"
    opening = "To get" if rerun.groups or rerun.compiled else "If an operator asserted, to get"
    advice = f"{opening} the value, its position and your line, run again with {_call(process, added)}."
    may_be_an_index = "indexing" in rerun.groups or not (rerun.groups or rerun.compiled)
    if "watch" in added and may_be_an_index and _has_default_watch(process):
        advice += " By default, x[index] is watched only once the program trains, and not under inference_mode."
    if len(rerun.groups) == 1:
        return f'The "{rerun.groups[0]}" checks cover this. {advice}'
    if not _blocking_could_help(process, rerun):
        return advice
    return f"{advice} If it still gets through, add launch_blocking=True to find the line."


def rerun_advice(rerun: Rerun, evidence: Evidence) -> str:
    """Return the sentences on how to run again, or "" if no setting would say more."""
    process = evidence.process
    if rerun.names_the_value:
        advice = _to_name_the_value(process, rerun, evidence)
    else:
        advice = _to_find_the_line(process, rerun)
    mistakes = misplaced_launch_blocking() if process and not rerun.on_the_cpu else []
    return " ".join([advice, *mistakes]).strip()
