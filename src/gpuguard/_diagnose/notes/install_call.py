"""Writes the `install(...)` call with which a second run would say more.

A second `install()` replaces the first, so the call repeats the settings that the user chose. Those of a log are not
known, so there `process` is None.
"""

import json
import sys
from typing import Any

from ..._cuda.blocking import VARIABLE as BLOCKING
from ..._explain.catalogue.entry import Entry
from ..._explain.error_evidence import Evidence, Process
from ..._settings import CACHES, GROUPS, TORCH_GROUPS, Settings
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
    """Return the words that complete "run again with"."""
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
