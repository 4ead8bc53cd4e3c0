"""Lists a log's failures, one of each kind, with the first uncaught or fatal one first.

It does not judge whether the job survived an error. A log cannot show that: standard output is written late, other
ranks go on for a while, and one file may hold several runs.
"""

import re
from collections import deque
from collections.abc import Iterable

from . import log_lines, own_reports
from .catalogue.asserts import ASSERTION_LINE
from .catalogue.entry import Kind
from .failure import Failure, Severity

#: The catalogue's kinds are few, but other errors have countless names.
_MOST_UNKNOWN_ERRORS = 20
_MOST_PLACES = 3
_LONGEST_CHAIN = 8


def _detail(failure: Failure) -> tuple[object, ...]:
    """Rank the accounts of one kind. Of an assert, gpuguard's report says most, then the kernel's own line."""
    is_report = own_reports.is_report(failure)
    return failure.severity, is_report, failure.entry is ASSERTION_LINE, bool(failure.report), "\n" in failure.report


def _share_a_traceback(earlier: Failure, later: Failure) -> bool:
    return bool(earlier.evidence.traceback) and later.evidence.traceback.startswith(earlier.evidence.traceback)


class _FailureList:
    def __init__(self) -> None:
        self.by_kind: dict[str, Failure] = {}
        #: The latest exception, after those that it was raised from.
        self._chain: deque[Failure] = deque(maxlen=_LONGEST_CHAIN)

    def add(self, failure: Failure) -> None:
        latest = self._chain[-1] if self._chain and _share_a_traceback(self._chain[-1], failure) else None
        if failure.entry is own_reports.EXPLANATION:
            for kept in self.by_kind.values():
                if failure.evidence.text.endswith(kept.entry.name.lower()):
                    kept.lead = kept.lead or failure.lead
        elif failure.entry is own_reports.NOTE and latest:
            latest.report = latest.report or failure.report
            self._keep(latest)
        else:
            self._use_earlier_failures(failure, latest)
            self._keep(failure)

    def _use_earlier_failures(self, failure: Failure, in_same_traceback: Failure | None) -> None:
        if failure.entry is own_reports.BAD_VALUE_THAT_ASSERTED:  # It is about whichever fault ended the context.
            fault = next((kept for kept in self.by_kind.values() if kept.entry.fatal), failure)
            failure.entry = failure.entry._replace(name=fault.entry.name)
        elif failure.entry.name == "no GPU" and failure.severity is not Severity.WARNING:
            # torch only warns of why CUDA cannot start, and later raises that there is no GPU.
            for kept in self.by_kind.values():
                if "cuda initialization:" in kept.evidence.text:
                    kept.severity = max(kept.severity, failure.severity)

        if in_same_traceback:
            is_wrapped = failure.entry.kind is Kind.CAUSE and failure.severity is Severity.FINAL
            if is_wrapped and not in_same_traceback.known:  # Then the outer error only passes this one on.
                in_same_traceback.entry = in_same_traceback.entry._replace(kind=Kind.SECONDARY)
        elif not log_lines.is_chained(failure.evidence.traceback):
            self._chain.clear()
        elif failure.severity is Severity.FINAL:  # Then so are the errors that it was raised from.
            for cause in self._chain:
                if cause.known:
                    cause.severity = Severity.FINAL
                    self._keep(cause)
        self._chain.append(failure)

    def _keep(self, failure: Failure) -> None:
        """Keep the first of the most serious and detailed accounts of each kind, and count the others."""
        # Libraries log many errors that they catch, so an unknown one counts only if it ended the program.
        if not (failure.known or failure.report or failure.severity is Severity.FINAL):
            return
        kind = re.sub(r"\d+", "0", failure.entry.name)
        is_new_and_unknown = kind not in self.by_kind and not failure.known
        if is_new_and_unknown and sum(not kept.known for kept in self.by_kind.values()) >= _MOST_UNKNOWN_ERRORS:
            return
        kept = self.by_kind.setdefault(kind, failure)
        if kept is failure:
            return
        if failure.entry is own_reports.LINE_OF_A_NAN and kept.repeats < _MOST_PLACES:
            kept.report += f"\n{failure.report}"  # Where passes differ, each line is as likely as the first.
        better, other = (failure, kept) if _detail(failure) > _detail(kept) else (kept, failure)
        is_new = failure.location not in kept.repeated_at
        places = dict.fromkeys([*kept.repeated_at, other.location])
        better.repeated_at = [place for place in places if place != better.location][:_MOST_PLACES]
        better.repeats = kept.repeats + is_new
        better.lead = kept.lead
        if failure.severity > kept.severity:  # It takes its own place in the order, and not that of the lesser one.
            del self.by_kind[kind]
        self.by_kind[kind] = better


def list_failures(found: Iterable[Failure]) -> list[Failure]:
    """Return one failure of each kind: the uncaught and fatal ones, the other errors, and then the warnings."""
    collected = _FailureList()
    for failure in found:
        collected.add(failure)
    failures = list(collected.by_kind.values())

    def is_printed_cause(failure: Failure) -> bool:
        """What a compiler, NCCL or the system prints has no traceback, and is raised later in vaguer words."""
        return failure.entry.printed and failure.entry.kind is Kind.CAUSE and failure.severity >= Severity.ERROR

    may_hide_a_cause = any(failure.entry.fatal or is_printed_cause(failure) for failure in failures)

    def order(failure: Failure) -> tuple[bool, bool, int]:
        entry = failure.entry
        only_follows = entry.kind is Kind.SECONDARY or entry.between_ranks
        only_follows |= entry.kind is Kind.SYMPTOM and may_hide_a_cause
        is_first_hand = failure.severity is Severity.FINAL and not only_follows
        return not is_first_hand, not (is_first_hand or is_printed_cause(failure)), -failure.severity

    return sorted(failures, key=order)


def first_explainable(failures: list[Failure]) -> Failure | None:
    """Return the first failure that gpuguard has anything to say on. A warning counts only in a log with no error."""
    has_errors = any(failure.severity >= Severity.ERROR for failure in failures)
    serious = (failure for failure in failures if failure.severity >= Severity.ERROR or not has_errors)
    return next((failure for failure in serious if failure.known or failure.report), None)
