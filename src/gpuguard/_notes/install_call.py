"""The one call with which to run again. A second install() replaces the first, so it repeats what the user chose."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from .._cuda import blocking
from .._explain import this_process
from .._explain.error_evidence import Evidence
from .._settings import CACHES, GROUPS, Settings, variable

_ALL_CHECKS: dict[str, Any] = {"checks": GROUPS}
_WATCH_ALL: dict[str, Any] = {"watch": GROUPS}


def _spelled(value: object) -> str:
    if value in (GROUPS, CACHES):
        return '"all"'
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | tuple) else repr(value)


def _call(evidence: Evidence, more: dict[str, Any]) -> str:
    session = this_process.session if evidence.in_this_process else None
    chosen = session.chosen if session else {}
    # A scope would override install(), but it opens too late for launch_blocking.
    scoped = session and session.in_scope
    settings = {name: value for name, value in {**chosen, **more}.items() if (name, value) != ("tolerate", 0)}
    arguments = ", ".join(f"{name}={_spelled(value)}" for name, value in settings.items())
    variables = " ".join(f"{variable(name)}={'all' if value == GROUPS else 1}" for name, value in more.items())
    if scoped and "launch_blocking" in more:
        return f"{variables} in the environment"
    call = f"gpuguard.{'guard' if scoped else 'install'}({arguments})"
    if not more:
        return f"{call} at the top of the program"
    if not evidence.in_this_process:
        return f"{call}, keeping any settings that you already pass"
    # An argument would beat the variable, and with gpuguard off nothing reads it.
    by_variable = session and session.settings and not chosen.keys() & more.keys()
    return f"{call}, or with {variables} in the environment" if by_variable else call


def _has_failed(name: str) -> bool:
    guard = this_process.session and this_process.session.guards.get(name)
    return bool(guard and guard.failure)


def _compiled_graphs_ran(evidence: Evidence) -> bool:
    if evidence.in_this_process:
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        return "torch._inductor.compile_fx" in sys.modules and bool(counters.get("stats", {}).get("unique_graphs"))
    return any("torchinductor" in path or "/_inductor/" in path for path in evidence.frames)


def _missing(evidence: Evidence, settings: Settings, groups: Sequence[str], compiled: bool) -> dict[str, Any]:
    covered = set(settings.checks) | ({"gather"} if "indexing" in settings.checks else set())
    # Without the kernel, a watched call site goes unchecked after its first calls.
    can_watch = settings.kernel == "fused"
    if evidence.in_this_process and (_has_failed("kernel") or _has_failed("watch")):
        can_watch = False
    if can_watch:
        covered |= set(settings.watch) | ({"gather"} if "indexing" in settings.watch else set())
    more = {} if covered >= set(groups) else _WATCH_ALL if can_watch else _ALL_CHECKS
    return more | ({"compiled": True} if compiled and not settings.compiled else {})


def to_name_the_value(
    evidence: Evidence, groups: Sequence[str] = GROUPS, *, compiled: bool = False, lead: str = "To get"
) -> str:
    """For an assert that one of these groups of checks would have caught."""
    settings = this_process.session.settings if evidence.in_this_process and this_process.session else None
    if settings and _has_failed("checks"):
        return f"gpuguard's checks failed: gpuguard.status() says why. {to_find_the_line(evidence)}"
    # An eager kernel's own assertion shows that no compiled graph is to blame.
    compiled = compiled or (groups is GROUPS and _compiled_graphs_ran(evidence))
    more = _missing(evidence, settings or Settings(), groups, compiled)
    if settings and not more:
        covered = "Every check that could apply was on, so it came from a call that gpuguard does not check."
        return f"{covered} {to_find_the_line(evidence)}"
    advice = f"{lead} the value, its position and your line, run again with {_call(evidence, more)}."
    if len(groups) == 1:
        return f'The "{groups[0]}" checks cover this. {advice}'
    if is_blocking(evidence):
        return advice
    return f"{advice} If it still gets through, add launch_blocking=True to find the line."


def is_blocking(evidence: Evidence) -> bool:
    guard = this_process.session and this_process.session.guards.get("launch_blocking")
    was_set = os.environ.get(blocking.VARIABLE) == "1" or getattr(guard, "driver_has_it", False)
    return evidence.in_this_process and was_set


def to_find_the_line(evidence: Evidence) -> str:
    if is_blocking(evidence):
        return ""
    early = ", before anything starts CUDA" * (evidence.in_this_process and _has_failed("launch_blocking"))
    return f"To find the real line, run again with {_call(evidence, {'launch_blocking': True})}{early}."
