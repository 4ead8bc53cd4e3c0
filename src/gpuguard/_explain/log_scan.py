"""Finds the failures of a log in one pass, and lists one of each kind, with the first uncaught or fatal one first.

It does not judge whether the job survived an error. A log cannot show that: standard output is written late, other
ranks go on for a while, and one file may hold several runs.
"""

import dataclasses
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator

from . import log_lines, own_reports
from .catalogue import ENTRIES
from .catalogue.entry import Kind
from .error_evidence import Evidence
from .failure import Failure, Severity
from .log_lines import Line, Phrase

_BLOCK_CHARACTERS = 2**17
_LONGEST_LINE = 8000
_LONGEST_PHRASE = 500  # characters, even if a terminal has wrapped and padded it
_LINES_ABOVE = 800  # room for the tracebacks of several ranks
_LINES_BELOW = 300  # room for the reports of several ranks
_CHARACTERS_AFTER = 2**15
#: A progress bar ends its line with a carriage return alone. An endless line is read in pieces.
_LINE = re.compile(rf"[^\r\n]{{1,{_LONGEST_LINE}}}[\r\n]?|[\r\n]")
_COLOUR = re.compile(r"\x1b\[[0-?]{0,64}[ -/]?[@-~]")


def _without_numbers(text: str) -> bytes:
    return text.encode("ascii", "replace").translate(None, b"0123456789")


#: Each phrase's words without their numbers, the longest first, then its pattern, and then its entry.
_PHRASES = [
    (sorted(_without_numbers(text).split(), key=len)[::-1], r"\s+".join(map(re.escape, text.split())), entry)
    for entry in ENTRIES
    for text in entry.phrases.split("|")
]


def _blocks(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the text without its colours, in blocks that end where a line does."""
    text = ""
    for chunk in chunks:
        # NULs remain where PowerShell has appended UTF-16 to a log, or logrotate has truncated it in place.
        text += chunk.replace("\0", "").replace("\xa0", " ")
        if len(text) > _BLOCK_CHARACTERS:
            text = _COLOUR.sub("", text)
            end = max(text.rfind("\n"), text.rfind("\r"), len(text) - _LONGEST_LINE) + 1
            yield text[:end]
            text = text[end:]
    yield _COLOUR.sub("", text)


def _survey(text: str) -> tuple[list[Phrase], bool]:
    """Return the phrases that a text holds, and whether it may hold any failure at all."""
    # Most lines of a log differ only in their numbers, so its distinct words are few, and quick to search.
    distinct_lines = b"\n".join(set(_without_numbers(text).splitlines()))
    vocabulary = b" ".join(set(distinct_lines.lower().split()))
    likely = [(pattern, entry) for words, pattern, entry in _PHRASES if all(map(vocabulary.__contains__, words))]
    lowered = text.lower() if likely else ""
    phrases = [(pattern, entry) for pattern, entry in likely if re.search(pattern, lowered)]
    return phrases, bool(phrases or log_lines.CRASH_WORDS.search(distinct_lines.decode()))


def _lines(chunks: Iterable[str]) -> Iterator[Line]:
    """Yield the lines that are not blank, with their endings, of each block that matters and of its two neighbours."""
    first_number = 1
    waiting: deque[tuple[int, str, list[Phrase]]] = deque(maxlen=2)
    previous_matters = False
    for block, following in itertools.pairwise(itertools.chain(_blocks(chunks), [""])):
        phrases, matters = _survey(block + following[:_LONGEST_PHRASE])
        waiting.append((first_number, block, phrases))
        while waiting and (matters or previous_matters):
            number, text, phrases = waiting.popleft()
            for line in _LINE.findall(text):
                if not line.isspace():
                    yield number, line, phrases
                number += line.endswith("\n")
        first_number += block.count("\n")
        previous_matters = matters


def _known_failure(line: str, pair: str, phrases: list[Phrase], evidence: Evidence, location: str) -> Failure | None:
    """Return the failure that says most about a line, if the catalogue knows one. `pair` has the next line too."""
    failures: dict[tuple[int, ...], Failure] = {}
    for pattern, entry in phrases:
        match = re.search(pattern, pair, re.IGNORECASE)
        if match is None or match.start() >= len(line):
            continue
        whole = evidence
        if match.end() > len(line):  # A terminal has wrapped the line in the middle of the phrase.
            whole = dataclasses.replace(evidence, line=log_lines.cleaned(pair))
        if entry.fits(whole) and not log_lines.is_quotation(whole.line, match.start()):
            # Of equally serious entries, the first phrase in the line wins, and then the longest.
            weight = (entry.kind, entry.fatal, entry.printed, -match.start(), match.end())
            failures.setdefault(weight, Failure(entry, whole, log_lines.severity(entry, whole, match.end()), location))
    return failures[max(failures)] if failures else None


def scan(chunks: Iterable[str], label: str = "line") -> Iterator[Failure]:
    """Yield the failures of a text in their order. Each one's location is `label` and a line number."""
    lines = _lines(chunks)
    above = deque([""], maxlen=_LINES_ABOVE)
    below: deque[Line] = deque()
    while True:
        below.extend(itertools.islice(lines, _LINES_BELOW - len(below)))
        if not below:
            return
        number, line, in_block = below.popleft()
        pair = line + below[0][1] if below else line
        phrases = in_block and [(pattern, entry) for pattern, entry in in_block if re.search(pattern, pair.lower())]
        may_matter = phrases or log_lines.CRASH_WORDS.search(line)
        # Every thread of a kernel prints the same assertion, and only the first of them is read.
        is_repeated = may_matter and "gpuguard" not in line and _without_numbers(line) == _without_numbers(above[-1])
        if may_matter and not is_repeated and not log_lines.is_source_of_frame(line, above[-1]):
            after = "".join(text for _, text, _ in below)[:_CHARACTERS_AFTER]
            evidence = Evidence(log_lines.cleaned(line), log_lines.traceback_above(reversed(above)), after)
            location = f"{label} {number}"
            if failure := (
                own_reports.read(evidence, location, below)
                or _known_failure(line, pair, phrases, evidence, location)
                or log_lines.unknown_error(evidence, location)
            ):
                yield failure
        above.append(line)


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
