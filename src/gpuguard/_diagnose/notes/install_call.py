"""Writes the `install(...)` call with which a second run would say more.

A second `install()` replaces the first, so the call repeats the settings that the user chose. Throughout, `session` is
None for a log, whose settings are unknown.
"""

import json
from collections.abc import Sequence
from typing import Any

from ..._explain.catalogue.entry import Rerun
from ..._explain.error_evidence import Evidence
from ..._settings import CACHES, GROUPS, TORCH_GROUPS, Settings, variable
from ..._torch.private.dynamo import can_check_compiled_code, compiled_graphs_ran
from . import process
from .process import SessionView


def _as_source(value: object) -> str:
    if value in (GROUPS, TORCH_GROUPS, CACHES):
        return '"all"'
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | tuple) else repr(value)


def _call(session: SessionView | None, added: dict[str, Any]) -> str:
    """Return the words that complete "run again with"."""
    chosen = session.chosen if session else {}
    # An open scope overrides install(), so the call to change is the scope's.
    in_scope = session is not None and session.in_scope
    settings = {name: value for name, value in {**chosen, **added}.items() if (name, value) != ("tolerate", 0)}
    arguments = ", ".join(f"{name}={_as_source(value)}" for name, value in settings.items())
    call = f"gpuguard.{'guard' if in_scope else 'install'}({arguments})"
    variables = " ".join(f"{variable(name)}={'all' if value == TORCH_GROUPS else 1}" for name, value in added.items())
    if in_scope and "launch_blocking" in added:  # A scope opens after CUDA has started, which is too late.
        return f"{variables} in the environment"
    if not added:
        return f"{call} at the top of the program"
    if session is None:
        return f"{call}, keeping any settings that you already pass"
    # Nothing reads a variable while gpuguard is off, and an argument would override it.
    if session.settings is None or chosen.keys() & added.keys():
        return call
    return f"{call}, or with {variables} in the environment"


def _settings_to_add(session: SessionView | None, groups: Sequence[str], compiled: bool) -> dict[str, Any]:
    """Return the settings that would cover these groups of operators, beyond those in force."""
    settings = (session and session.settings) or Settings()
    # Without the kernel, a watched call site goes unchecked after its first calls.
    can_watch = settings.kernel == "fused"
    if session and (process.has_failed(session, "kernel") or process.has_failed(session, "watch")):
        can_watch = False
    covered = {*settings.checked, *(settings.watched if can_watch else ())}
    added: dict[str, Any] = {}
    if not covered.issuperset(groups):
        added["watch" if can_watch else "checks"] = TORCH_GROUPS
    if compiled and not settings.compiled:
        added["compiled"] = True
    return added


def _blocking_could_help(session: SessionView | None, rerun: Rerun) -> bool:
    return not (rerun.on_the_cpu or (session and process.launches_are_blocking(session)))


def _to_find_the_line(session: SessionView | None, rerun: Rerun) -> str:
    if not _blocking_could_help(session, rerun):
        return ""
    advice = f"To find the real line, run again with {_call(session, {'launch_blocking': True})}"
    if session and process.has_failed(session, "launch_blocking"):
        return f"{advice}, before anything starts CUDA."
    return f"{advice}."


def _compiled_code_is_suspect(session: SessionView | None, rerun: Rerun, evidence: Evidence) -> bool:
    if rerun.compiled or rerun.groups:  # The assertion of an eager kernel shows that no graph is to blame.
        return rerun.compiled
    if session:
        return compiled_graphs_ran()
    return any("torchinductor" in path or "/_inductor/" in path for path in evidence.frames)


def _to_run_uncompiled(session: SessionView) -> str:
    advice = "Checks in compiled code need torch 2.6 or later. To get the value, run again without torch.compile"
    added = _settings_to_add(session, TORCH_GROUPS, compiled=False)
    return f"{advice}, and with {_call(session, added)}." if added else f"{advice}."


def _to_name_the_value(session: SessionView | None, rerun: Rerun, evidence: Evidence) -> str:
    compiled = _compiled_code_is_suspect(session, rerun, evidence)
    if compiled and session and not can_check_compiled_code():
        return _to_run_uncompiled(session)
    added = _settings_to_add(session, rerun.groups or TORCH_GROUPS, compiled)
    if session and session.settings:
        if process.has_failed(session, "checks"):
            return f"gpuguard's checks failed: gpuguard.status() says why. {_to_find_the_line(session, rerun)}"
        if not added:
            covered = "Every check that could apply was on, so it came from a call that gpuguard does not check."
            return f"{covered} {_to_find_the_line(session, rerun)}"
    opening = "If it is an assert, to get" if rerun.uncertain else "To get"
    advice = f"{opening} the value, its position and your line, run again with {_call(session, added)}."
    if len(rerun.groups) == 1:
        return f'The "{rerun.groups[0]}" checks cover this. {advice}'
    if not _blocking_could_help(session, rerun):
        return advice
    return f"{advice} If it still gets through, add launch_blocking=True to find the line."


def rerun_advice(session: SessionView | None, rerun: Rerun, evidence: Evidence) -> str:
    """Return the sentences on how to run again, or "" if no setting would say more."""
    if rerun.names_the_value:
        advice = _to_name_the_value(session, rerun, evidence)
    else:
        advice = _to_find_the_line(session, rerun)
    mistakes = process.misplaced_launch_blocking() if session and not rerun.on_the_cpu else []
    return " ".join([advice, *mistakes]).strip()
