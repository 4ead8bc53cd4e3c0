"""Chooses which of a log's errors ended the job, and lists the others that may have.

One error is the best explanation so far. Each later error is compared with it, by three questions in this order:

1. `_merge`: do the two tell of the same failure? Then they become one.
2. `_was_survived`: does the later one show that the job went on? Then it takes the earlier one's place.
3. `_weight`: which of the two explains more? The other is listed, unless it merely follows (`_are_related`).
"""

import dataclasses
from typing import NamedTuple

from . import own_reports
from .catalogue.asserts import ASSERT, ASSERTION_LINE
from .catalogue.entry import Kind
from .events import STEPS_THAT_PROVE_LIFE, Event, Failure, Lead, Progress, Severity

_MOST_LISTED = 100


class Candidate(NamedTuple):
    """An error of the log that was not chosen."""

    #: Its location and its name, such as "line 12 (GPU memory exhausted)".
    summary: str
    uncaught: bool
    progress_follows: bool
    #: Whether it is a warning or a launcher's error. Those are worth a look only if nothing is explained.
    minor: bool = False


class Selection(NamedTuple):
    failure: Failure | None
    #: The other errors, one of each kind.
    others: tuple[Candidate, ...] = ()
    #: Whether the failure looks uncaught, and yet progress follows it. A script's top level may have caught it.
    in_doubt: bool = False
    lead: str = ""
    #: An earlier finding of gpuguard's from which the failure may follow.
    earlier: Failure | None = None


@dataclasses.dataclass
class _Suspect:
    """An error, and what the log has shown since."""

    failure: Failure
    steps: int = 0
    retried: bool = False
    #: Whether a launcher or another rank has told of a process that died.
    confirmed: bool = False
    lead: str = ""

    @property
    def progress_follows(self) -> bool:
        return self.steps >= STEPS_THAT_PROVE_LIFE

    @property
    def in_doubt(self) -> bool:
        is_certain = self.failure.context_lost or self.confirmed
        return self.failure.uncaught and self.progress_follows and not is_certain


def _detail(failure: Failure) -> tuple[bool, bool, bool]:
    """Rank the accounts of one assert: gpuguard's after and before the context was lost, the kernel's, and torch's."""
    return own_reports.says_context_is_lost(failure.report), bool(failure.report), failure.entry is ASSERTION_LINE


def _may_tell_of_an_assert(failure: Failure) -> bool:
    return failure.entry.name == ASSERT.name or own_reports.was_printed(failure)


def _merge(best: _Suspect, later: Failure) -> Failure | None:
    """If both tell of the same failure, return the account that says more."""
    earlier = best.failure
    # torch only warns of why CUDA cannot start, and later raises that there is no GPU.
    if "cuda initialization:" in earlier.evidence.text and later.entry.name == "no GPU":
        return dataclasses.replace(earlier, severity=later.severity)
    # Buffered progress can lie between the accounts of one assert. If an account is repeated, it is another run's.
    if best.progress_follows and (not earlier.context_lost or _detail(earlier) == _detail(later)):
        return None
    sticky = earlier if earlier.context_lost else later
    is_note_on_earlier = earlier.context_lost and own_reports.says_context_is_lost(later.report)
    is_one_assert = sticky.context_lost and _may_tell_of_an_assert(earlier) and _may_tell_of_an_assert(later)
    if not (is_note_on_earlier or is_one_assert):
        return None
    detailed = max(earlier, later, key=_detail)
    entry = own_reports.BAD_VALUE_THAT_ASSERTED._replace(name=sticky.entry.name) if detailed.report else detailed.entry
    return dataclasses.replace(detailed, entry=entry, severity=Severity.FINAL)


def _are_related(best: _Suspect, later: Failure) -> bool:
    """Return True if one of the two errors follows from the other."""
    earlier = best.failure
    if not earlier.known or Severity.WARNING in (earlier.severity, later.severity):
        return False
    if best.progress_follows:
        return earlier.uncaught and later.entry.between_ranks
    if later.known:
        return later.chained or Kind.SYMPTOM in (earlier.entry.kind, later.entry.kind)
    # What a compiler or a library prints is followed by an exception in other words.
    return later.chained or later.entry.between_ranks or earlier.entry.printed


def _was_survived(best: _Suspect, later: Failure) -> bool:
    """Return True if the later error shows that the job went on after the earlier one."""
    if not best.failure.uncaught:
        return best.progress_follows or (later.severity >= Severity.ERROR and not _are_related(best, later))
    # Progress alone does not clear an uncaught error: standard output is buffered, and other ranks go on for a while.
    if not best.progress_follows or later.severity is Severity.WARNING:
        return False
    is_another_run = later.entry.kind is Kind.CAUSE and (later.uncaught or later.entry.printed)
    # No handler can bring back a lost context.
    was_handled = later.entry.kind is Kind.UNKNOWN or (best.retried and later.known)
    return is_another_run or (was_handled and not best.failure.context_lost)


def _weight(failure: Failure) -> tuple[bool, Kind, bool, bool]:
    return failure.severity >= Severity.ERROR, failure.entry.kind, failure.context_lost, failure.uncaught


class FailureSelector:
    """Takes a log's events in their order, and keeps the best explanation so far."""

    def __init__(self) -> None:
        self._best: _Suspect | None = None
        self._others: dict[str, Candidate] = {}

    def add(self, event: Event) -> None:
        best = self._best
        if isinstance(event, Failure):
            # Libraries log many errors that they catch, so an unknown one counts only if it ended the program.
            if event.known or event.uncaught:
                self._best = self._compare(best, event) if best else _Suspect(event)
        elif best and isinstance(event, Lead):
            best.lead = best.lead or event.text
        # A batch script prints "finished" after a crash too, but then no steps come between the two.
        elif best and event is Progress.FINISHED and best.in_doubt:
            self._list(best)
            self._best = None
        elif best:
            best.retried |= event is Progress.RETRY and not best.progress_follows
            best.steps += 1 if event is Progress.STEP else STEPS_THAT_PROVE_LIFE

    def _compare(self, best: _Suspect, later: Failure) -> _Suspect:
        """Return the better explanation of the two."""
        if best.failure.entry.kind is Kind.UNKNOWN and not best.progress_follows:
            later.evidence.earlier_error = best.failure.evidence.line
        merged = _merge(best, later)
        if merged:
            return _Suspect(merged, confirmed=best.confirmed, lead=best.lead)
        new = _Suspect(later)
        if _was_survived(best, later):
            self._list(best)
            return new
        winner, loser = (new, best) if _weight(later) > _weight(best.failure) else (best, new)
        related = _are_related(best, later)
        if related:
            winner.failure.severity = max(winner.failure.severity, loser.failure.severity)
            winner.confirmed |= loser.failure.entry.between_ranks
        if not related or loser.failure.entry.kind is Kind.CAUSE:
            self._list(loser)
        return winner

    def _list(self, suspect: _Suspect) -> None:
        """List an error. Of each kind, the first that was uncaught is kept, or else the last."""
        failure = suspect.failure
        name = failure.entry.name
        is_listed = name in self._others and self._others[name].uncaught
        # Only unknown errors have countless names, so a known one always has room.
        is_full = len(self._others) >= _MOST_LISTED and not failure.known
        if is_listed or is_full or failure.entry.kind is Kind.HARMLESS:
            return
        minor = failure.severity is Severity.WARNING or failure.entry.kind is Kind.SECONDARY
        self._others[name] = Candidate(
            f"{failure.location} ({name})", failure.uncaught, suspect.progress_follows, minor
        )

    def finish(self) -> Selection:
        best = self._best
        if best is None:
            return Selection(None, tuple(self._others.values()))
        failure = best.failure
        was_survived = best.progress_follows and not failure.uncaught and failure.entry.kind is not Kind.HARMLESS
        if was_survived or not failure.known:
            self._list(best)
            return Selection(None, tuple(self._others.values()))
        others = [other for name, other in self._others.items() if name != failure.entry.name and not other.minor]
        return Selection(failure, tuple(others), best.in_doubt, best.lead)
