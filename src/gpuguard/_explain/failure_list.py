"""Lists a log's failures, one of each kind, with the first uncaught or fatal one first.

It does not judge whether the job survived an error. A log cannot show that: standard output is written late, other
ranks go on for a while, and one file may hold several runs.
"""

import re
from collections.abc import Iterable

from . import own_reports
from .catalogue.entry import Kind
from .failure import Failure, Severity

#: The catalogue's kinds are few, but other errors have countless names.
_MOST_UNKNOWN_ERRORS = 20
_MOST_PLACES = 3


def _detail(failure: Failure) -> tuple[object, ...]:
    """Rank the accounts of one kind. Of an assert, gpuguard's report says most, then the kernel's own line."""
    return failure.severity, bool(failure.report), failure.entry.printed, "\n" in failure.report


def _keep(by_kind: dict[str, Failure], failure: Failure) -> None:
    """Keep the first of the most serious and detailed accounts of each kind, and note where the others are."""
    # Libraries log many errors that they catch, so an unknown one counts only if it ended the program.
    if not (failure.known or failure.report or failure.severity is Severity.FINAL):
        return
    kind = re.sub(r"\d+", "0", failure.entry.name)
    is_new_and_unknown = kind not in by_kind and not failure.known
    if is_new_and_unknown and sum(not kept.known for kept in by_kind.values()) >= _MOST_UNKNOWN_ERRORS:
        return
    kept = by_kind.setdefault(kind, failure)
    if kept is failure:
        return
    if failure.entry is own_reports.LINE_OF_A_NAN and len(kept.also_at) < _MOST_PLACES:
        kept.report += f"\n{failure.report}"  # Where passes differ, each line is as likely as the first.
    better, other = (failure, kept) if _detail(failure) > _detail(kept) else (kept, failure)
    places = dict.fromkeys([*kept.also_at, other.location])
    better.also_at = [place for place in places if place != better.location][:_MOST_PLACES]
    better.lead = kept.lead
    if failure.severity > kept.severity:  # It takes its own place in the order, and not that of the lesser one.
        del by_kind[kind]
    by_kind[kind] = better


def _collect(found: Iterable[Failure]) -> list[Failure]:
    """Return one failure of each kind, with what later lines have added to it."""
    by_kind: dict[str, Failure] = {}
    for failure in found:
        if failure.entry is own_reports.EXPLANATION:
            for kept in by_kind.values():
                if failure.evidence.text.endswith(kept.entry.name.lower()):
                    kept.lead = kept.lead or failure.lead
            continue
        if failure.entry is own_reports.BAD_VALUE_THAT_ASSERTED:  # It is about whichever fault ended the context.
            fault = next((kept for kept in by_kind.values() if kept.entry.fatal), failure)
            failure.entry = failure.entry._replace(name=fault.entry.name)
        _keep(by_kind, failure)
    return list(by_kind.values())


def list_failures(found: Iterable[Failure]) -> list[Failure]:
    """Return one failure of each kind: the uncaught and fatal ones, the other errors, and then the warnings."""
    failures = _collect(found)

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
