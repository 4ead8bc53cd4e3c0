"""Asks each guard what it knows of the program's own exception, adds that as one note, and tells the journal."""

import traceback

from .._caches import damaged_entry
from .._diagnose.notes.advise import explain_failure, has_traceback
from .._explain import exceptions
from .._explain.catalogue.asserts import ASSERT
from .._explain.catalogue.entry import Kind
from .._explain.error_notes import FindingNote, Note, add_note, has_note
from .._explain.explanation import Explanation
from .._explain.failure import Failure
from .._explain.markers import PREFIX
from .._findings.finding import Finding
from .._findings.journal import journal
from .._guard import Guard
from .._text import printable
from . import guards
from .row import Host


class _OwnNote(Note):
    """The one note that is added here."""


def write_note(host: Host, guard: Guard, error: BaseException) -> str:
    """Return the note that has been added, if any. `guard` contains a bug in one part, so that the others are shown."""
    if not isinstance(getattr(error, "__notes__", []), list) or has_note(error, _OwnNote):
        return ""
    settings = guard.settings
    failure = exceptions.find_failure(error)
    if settings is None or (failure and failure.report):  # The message has a child process's report.
        return ""
    reports: list[tuple[str, bool]] = []
    if failure and failure.entry.asynchronous and (shared := host.existing(guards.shared_state)):
        with guard.contain_internal_errors():
            reports = shared.async_findings.notes_for_error(failure.entry.fatal)
    has_its_finding = any(is_the_cause for _, is_the_cause in reports)

    explanation = None
    if failure and settings.explain:
        with guard.contain_internal_errors():
            explanation = _explain(host, guard, failure, has_its_finding)
    parts = [str(explanation or "")]
    for note_for in (lambda _, error: damaged_entry.note(error), _tolerated_label_note, _distribution_note):
        with guard.contain_internal_errors():
            parts.append((settings.explain and note_for(host, error)) or "")

    parts = _not_yet_printed(parts, error)
    note = "\n".join([*_not_yet_printed([text for text, _ in reports], error), *parts])
    if note:
        add_note(error, _OwnNote(note))
    if parts and not has_its_finding and not exceptions.has_been_noted(error, FindingNote):
        journal.add(_as_finding(error, failure, "\n".join(parts), explanation))
    return note


def _explain(host: Host, guard: Guard, failure: Failure, has_its_finding: bool) -> Explanation | None:
    entry = failure.entry
    # A finding says all that can be said of the assert, and of whatever the assert broke.
    if has_its_finding and (entry.name == ASSERT.name or entry.kind is Kind.SYMPTOM):
        return None
    record = host.active(guards.recorder)
    if record and not has_its_finding and entry.name in (ASSERT.name, "illegal memory access", "GPU memory exhausted"):
        with guard.contain_internal_errors():
            from .._diagnose.lead import lead

            find_lead = lead.find_lead if entry.fatal else lead.find_memory_lead
            failure.lead = " ".join((find_lead(record.deliveries()) or "").splitlines())
    return explain_failure(failure, host)


def _tolerated_label_note(host: Host, error: BaseException) -> str | None:
    """Return a note for an error that a tolerated label may have caused."""
    guard = host.started(guards.sanitizing)
    finding = guard.latest_tolerated() if guard else None
    if finding is None:
        return None
    from .._diagnose.notes.after_tolerate import tolerated_label_note

    return tolerated_label_note(error, finding, guards.deliveries(host))


def _distribution_note(host: Host, error: BaseException) -> str | None:
    """Return a note that says where the NaN began which one of torch's distributions has refused."""
    guard = host.active(guards.nan)
    if guard and type(error) is ValueError:
        from .._diagnose.nan.distributions import refused_by_distribution

        with guard.contain_internal_errors():
            refused = refused_by_distribution(error)
            finding = refused and guards.find_origin(host, *refused, needs_graph=False)  # A rollout has none.
            return PREFIX + finding.text() if finding else None
    return None


def _not_yet_printed(parts: list[str], error: BaseException) -> list[str]:
    """Leave out the parts that Python will print anyway, on a chained error or inside a worker's message."""
    printed = "".join(traceback.format_exception(error)) if any(parts) else ""
    return [part for part in parts if part and part.partition("\n")[0] not in printed]


def _as_finding(error: BaseException, failure: Failure | None, note: str, explanation: Explanation | None) -> Finding:
    # The message of an unknown error may quote a sample, so only its type is given.
    quotation = failure.quotation if failure else printable(type(error).__name__)
    headline, _, rows = note.removeprefix(PREFIX).partition("\n")
    filename = lineno = None
    if failure and has_traceback(failure.entry) and not failure.entry.asynchronous:
        for frame, number in traceback.walk_tb(error.__traceback__):
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "gpuguard"):
                filename, lineno = frame.f_code.co_filename, number
    message = f"{headline}\n  error    {quotation}\n{rows}".rstrip()
    hint = explanation.advice if explanation else None
    return Finding(kind="error", outcome="raised", message=message, hint=hint, filename=filename, lineno=lineno)
