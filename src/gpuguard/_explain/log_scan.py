"""Finds the failures of a log in one pass, a line at a time."""

import dataclasses
import functools
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator

from . import log_lines, own_reports
from .catalogue import ENTRIES
from .catalogue.entry import Entry
from .error_evidence import Evidence
from .failure import Failure
from .log_lines import Line

_LINES_ABOVE = 800  # room for the tracebacks of several ranks
_LINES_BELOW = 300  # room for the reports of several ranks
_CHARACTERS_AFTER = 2**15
#: A progress bar ends its line with a carriage return alone. An endless line is read in pieces.
_LINE = re.compile(r"[^\r\n]{1,8000}[\r\n]?|[\r\n]")
_COLOUR = re.compile(r"\x1b\[[0-?]{0,64}[ -/]?[@-~]")


def _without_numbers(text: str) -> bytes:
    return text.encode("ascii", "replace").translate(None, b"0123456789")


#: Each phrase of the catalogue without its numbers, then as a pattern, and then its entry.
_PHRASES = [
    (_without_numbers(phrase).decode(), r"(?i)" + r"\s+".join(map(re.escape, phrase.split())), entry)
    for entry in ENTRIES
    for phrase in entry.phrases.split("|")
]


@functools.lru_cache(maxsize=512)
def _likely_phrases(without_numbers: bytes) -> list[tuple[str, Entry]]:
    """Return the patterns that are worth trying. Most lines of a log differ only in their numbers, hence the cache."""
    text = " ".join(without_numbers.decode().lower().split())
    return [(pattern, entry) for words, pattern, entry in _PHRASES if words in text]


def _lines(chunks: Iterable[str]) -> Iterator[Line]:
    """Yield the lines that are not blank, with their endings."""
    number = 1
    rest = ""
    for chunk in itertools.chain(chunks, ["\n\n"]):
        # NULs remain where PowerShell has appended UTF-16 to a log, or logrotate has truncated it in place.
        text = _COLOUR.sub("", rest + chunk.replace("\0", "").replace("\xa0", " "))
        *lines, rest = _LINE.findall(text) or [""]  # The last line may go on in the next chunk.
        for line in lines:
            if not line.isspace():
                yield number, line
            number += line.endswith("\n")


def _known_failure(line: str, pair: str, evidence: Evidence, location: str) -> Failure | None:
    """Return the failure that says most about a line, if the catalogue knows one. `pair` has the next line too."""
    failures: dict[tuple[int, ...], Failure] = {}
    for pattern, entry in _likely_phrases(_without_numbers(pair)):
        match = re.search(pattern, pair)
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
        number, line = below.popleft()
        pair = line + below[0][1] if below else line
        may_matter = _likely_phrases(_without_numbers(pair)) or log_lines.CRASH_WORDS.search(line)
        # Every thread of a kernel prints the same assertion, and only the first of them is read.
        is_repeated = may_matter and "gpuguard" not in line and _without_numbers(line) == _without_numbers(above[-1])
        if may_matter and not is_repeated and not log_lines.is_source_of_frame(line, above[-1]):
            after = "".join(text for _, text in below)[:_CHARACTERS_AFTER]
            evidence = Evidence(log_lines.cleaned(line), log_lines.traceback_above(reversed(above)), after)
            location = f"{label} {number}"
            if failure := (
                own_reports.read(evidence, location, below)
                or _known_failure(line, pair, evidence, location)
                or log_lines.unknown_error(evidence, location)
            ):
                yield failure
        above.append(line)
