"""Adds one note to the program's own exception, and enters that error in the journal."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..._explain import exceptions, own_reports
from ..._explain.catalogue.asserts import ASSERT
from ..._explain.catalogue.entry import Kind
from ..._explain.error_evidence import ProcessFacts
from ..._explain.error_notes import FindingNote, Note, add_note, has_note
from ..._explain.explanation import Explanation
from ..._explain.failure import Failure
from ..._explain.markers import PREFIX
from ..._explain.render import has_traceback
from ..._findings.finding import Finding
from ..._findings.journal import journal
from ..._findings.torchrun import claim_root_cause
from ..._guard import Guard
from ..._settings import Settings
from ..._text import printable
from .advise import explain_failure


class Sources(NamedTuple):
    """What the rest of gpuguard knows about an error."""

    gather_facts: Callable[[], ProcessFacts]
    #: Given whether the context is lost and whether to be brief, it returns the findings that may lie behind an
    #: asynchronous error, each with whether it surely is the cause.
    late_reports: Callable[[bool, bool], list[tuple[str, bool]]]
    #: By the name of a failure, a function that returns what was unusual about the latest batches, or None.
    leads: Mapping[str, Callable[[], str | None]]
    #: Each returns what else is known of an error, starting with "gpuguard: ", or None.
    note_makers: Sequence[Callable[[BaseException], str | None]]


class _OwnNote(Note):
    """The one note that `annotate` adds."""


def annotate(guard: Guard, settings: Settings, sources: Sources, error: BaseException, goes_to_stderr: bool) -> str:
    """Add the note to an error, and return it. `guard` contains a bug in any one part, so that the others are shown.

    `goes_to_stderr` says that the error is about to be printed where asynchronous findings have been.
    """
    if has_note(error, _OwnNote) or not isinstance(getattr(error, "__notes__", []), list):
        return ""
    failure = exceptions.find_failure(error)
    if failure and own_reports.is_report(failure):  # The message holds the report of a child process.
        failure = None
    reports: list[tuple[str, bool]] = []
    if failure and failure.entry.asynchronous:
        with guard.contain_internal_errors():
            # Under tolerate, a second report would read as a second value that was not tolerated.
            reports = sources.late_reports(failure.entry.fatal, goes_to_stderr and settings.tolerate > 0)
    has_its_finding = any(is_the_cause for _, is_the_cause in reports)

    explanation = None
    if failure and settings.explain:
        with guard.contain_internal_errors():
            explanation = _explain(guard, sources, failure, has_its_finding)
    parts = [str(explanation or "")]
    for make_note in sources.note_makers if settings.explain else ():
        with guard.contain_internal_errors():
            parts.append(make_note(error) or "")

    parts = _not_yet_printed(parts, error)
    note = "\n".join([*_not_yet_printed([text for text, _ in reports], error), *parts])
    if note:
        add_note(error, _OwnNote(note))
    if parts and not has_its_finding and not _has_been_noted(error, FindingNote):
        journal.add(_as_finding(error, failure, "\n".join(parts), explanation))
    return note


def _explain(guard: Guard, sources: Sources, failure: Failure, has_its_finding: bool) -> Explanation | None:
    entry = failure.entry
    # A finding says all that can be said of the assert, and of whatever the assert broke.
    if has_its_finding and (entry.name == ASSERT.name or entry.kind is Kind.SYMPTOM):
        return None
    if entry.name in sources.leads and not has_its_finding:
        with guard.contain_internal_errors():
            failure.lead = " ".join((sources.leads[entry.name]() or "").splitlines())
    failure.report = ""  # A worker's note, which the error's message already holds.
    return explain_failure(failure, sources.gather_facts())


def _not_yet_printed(parts: list[str], error: BaseException) -> list[str]:
    """Leave out the parts that Python will print anyway, on a chained error or inside a worker's message."""
    printed = exceptions.printed_text(error) if any(parts) else ""
    return [part for part in parts if part and part.partition("\n")[0] not in printed]


def _has_been_noted(error: BaseException, kind: type[Note]) -> bool:
    """Return True if the error, or one in its chain, is gpuguard's own or has such a note."""
    return any(exceptions.is_gpuguards(link) or has_note(link, kind) for link in exceptions.printed_errors(error))


def _as_finding(error: BaseException, failure: Failure | None, note: str, explanation: Explanation | None) -> Finding:
    # The message of an unknown error may quote a sample, so only its type is given.
    quotation = failure.quotation if failure else printable(type(error).__name__)
    headline, _, rows = note.removeprefix(PREFIX).partition("\n")
    filename = lineno = None
    if failure and has_traceback(failure) and not failure.entry.asynchronous:
        for frame, number in traceback.walk_tb(error.__traceback__):
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "gpuguard"):
                filename, lineno = frame.f_code.co_filename, number
    message = f"{headline}\n  error    {quotation}\n{rows}".rstrip()
    hint = explanation.advice if explanation else None
    return Finding(kind="error", outcome="raised", message=message, hint=hint, filename=filename, lineno=lineno)


def tell_torchrun(error: BaseException) -> None:
    """Make an uncaught error torchrun's root cause, if gpuguard raised or explained it and it began on this rank."""
    if _has_been_noted(error, Note) and not exceptions.only_lost_its_peer(error):
        claim_root_cause(error)
