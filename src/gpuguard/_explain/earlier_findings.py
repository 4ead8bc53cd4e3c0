"""Connects the end of a job with a finding that did not stop it: a NaN that was reported, or a tolerated label."""

import dataclasses
import re

from .._text import printable
from . import own_reports
from .catalogue.asserts import ASSERT, matching_assertions
from .catalogue.entry import Kind
from .events import Event, Failure, Progress, Severity
from .selection import Candidate, Selection

#: What a label that is out of range raises in code that does not expect it.
_RAISED_BY_A_BAD_LABEL = re.compile(r"\b(Runtime|Index|Value|Assertion)Error\b")
_GOT_A_NAN = re.compile(r".* got \D*\b(nan|inf)\b", re.IGNORECASE)


def _may_be_an_assert(failure: Failure) -> bool:
    entry = failure.entry
    return entry.name == ASSERT.name or (entry.asynchronous and entry.kind is Kind.SYMPTOM)


def _may_follow_from_a_nan(failure: Failure) -> bool:
    if failure.report:
        return bool(_GOT_A_NAN.match(failure.report))
    return _may_be_an_assert(failure) and all(row.fails_on_nan for row in matching_assertions(failure.evidence))


def _listing(selection: Selection, finding: Failure, *, progress_follows: bool = False) -> Selection:
    candidate = Candidate(f"{finding.location} ({finding.entry.name})", False, progress_follows)
    return selection._replace(others=(candidate, *selection.others))


class EarlierFindings:
    """Keeps a log's first NaN, its last tolerated label, and the error that it ends with.

    Progress lines prove nothing here. Python flushes its standard output just before it prints a traceback, so they
    can lie between a finding and a crash of the same step. And a deferred finding can be printed after the crash.
    """

    def __init__(self) -> None:
        self._nan: Failure | None = None
        self._nans_seen = 0
        self._tolerated: Failure | None = None
        self._crash: Failure | None = None

    def take(self, event: Event) -> bool:
        """Note an event. Return True if it is such a finding, which is then no candidate for the job's failure."""
        if not (self._crash and self._crash.uncaught):
            if isinstance(event, Progress):
                self._crash = None
            elif isinstance(event, Failure) and not event.known:
                self._crash = event
        if not isinstance(event, Failure):
            return False
        if event.entry is own_reports.TOLERATED:
            # Its closing sentence says that training goes on, which gpuguard could not know.
            self._tolerated = dataclasses.replace(event, report=own_reports.without_closing(event.report))
        elif event.entry is own_reports.NON_FINITE and own_reports.was_printed(event):
            self._nan = self._nan or dataclasses.replace(event, report=own_reports.without_closing(event.report))
            self._nans_seen += 1
        elif event.entry is own_reports.LINE_OF_A_NAN:
            if self._nan and self._nans_seen == 1:
                self._nan.report += "\n" + event.report.partition("\n")[2]
        else:
            return False
        return True

    def connect(self, selection: Selection) -> Selection:
        """Return the selection with these findings in their place: as the answer, as its cause, or in the list."""
        if self._tolerated:
            selection = self._connect_tolerated(selection, self._tolerated)
        if self._nan:
            selection = self._connect_nan(selection, self._nan)
        return selection

    def _connect_tolerated(self, selection: Selection, tolerated: Failure) -> Selection:
        failure = selection.failure
        if failure and failure.severity >= Severity.ERROR:
            may_follow = _may_be_an_assert(failure) and not failure.report
            return selection._replace(earlier=tolerated) if may_follow else selection
        crash = self._crash
        if (
            crash is None
            or crash.entry.kind is Kind.SECONDARY
            or not _RAISED_BY_A_BAD_LABEL.search(crash.evidence.line)
        ):
            return _listing(selection, tolerated, progress_follows=crash is None)
        error = printable(crash.evidence.line.strip())
        cause = f"The job ended at {crash.location}, with {error}. {tolerated.entry.cause}"
        others = tuple(other for other in selection.others if not other.summary.startswith(f"{crash.location} "))
        return Selection(dataclasses.replace(tolerated, entry=tolerated.entry._replace(cause=cause)), others)

    def _connect_nan(self, selection: Selection, nan: Failure) -> Selection:
        failure = selection.failure
        if failure is None or failure.severity is Severity.WARNING:
            return Selection(nan, selection.others)
        if not _may_follow_from_a_nan(failure):
            return _listing(selection, nan)
        # A second run would only show that the bad value is a NaN.
        failure = dataclasses.replace(failure, entry=failure.entry._replace(rerun=None))
        earlier = dataclasses.replace(nan, entry=own_reports.NON_FINITE_BEFORE_A_FAILURE)
        return selection._replace(failure=failure, earlier=earlier)
