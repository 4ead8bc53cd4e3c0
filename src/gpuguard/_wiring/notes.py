"""The guard that adds a note to the errors that get through. The diagnosis is imported at the first error."""

import functools
from typing import TYPE_CHECKING

from .._explain.explanation import Explanation
from .._findings.error_hooks import ExplainGuard
from .._guard import Guard
from .._settings import Settings
from . import checks, nan
from .record import recorder
from .row import Host, row

if TYPE_CHECKING:
    from .._explain.error_evidence import ProcessFacts


# Even with explain=False, it is needed to deliver asynchronous findings.
@row("explain", lambda s: True, "explain=False")
def explain(host: Host) -> ExplainGuard:
    return ExplainGuard(functools.partial(_add_note, host), _tell_torchrun)


ROWS = (explain,)


def _add_note(host: Host, guard: Guard, settings: Settings, error: BaseException, goes_to_stderr: bool) -> str:
    from .._caches import damaged_entry
    from .._diagnose.notes.annotate import Sources, annotate

    bad_value_lead = functools.partial(_find_lead, host, of_memory=False)
    sources = Sources(
        gather_facts=functools.partial(_gather_facts, host),
        late_reports=functools.partial(checks.late_reports, host),
        leads={
            "device-side assert": bad_value_lead,
            "illegal memory access": bad_value_lead,
            "GPU memory exhausted": functools.partial(_find_lead, host, of_memory=True),
        },
        note_makers=[
            damaged_entry.note,
            functools.partial(checks.note_for, host),
            functools.partial(nan.note_for, host),
        ],
    )
    return annotate(guard, settings, sources, error, goes_to_stderr)


def _find_lead(host: Host, *, of_memory: bool) -> str | None:
    record = host.active(recorder)
    if record is None:
        return None
    from .._diagnose.lead.lead import find_lead, find_memory_lead

    return (find_memory_lead if of_memory else find_lead)(record.deliveries())


def _gather_facts(host: Host) -> "ProcessFacts":
    from .._diagnose.notes.process import gather_facts

    return gather_facts(host.settings, host.chosen, host.in_scope, host.guards)


def _tell_torchrun(error: BaseException) -> None:
    from .._diagnose.notes.annotate import tell_torchrun

    tell_torchrun(error)


def annotate(host: Host, error: BaseException | None) -> None:
    """Add gpuguard's note to an error that is about to be shown."""
    guard = host.started(explain)
    if guard:
        guard.annotate(error)


def explain_error_or_log(host: Host, error_or_text: BaseException | str | bytes) -> Explanation | None:
    """Do the work of `gpuguard.explain`."""
    from .._diagnose.notes import advise

    return advise.explain_error_or_log(error_or_text, functools.partial(_gather_facts, host))
