"""Finds the failures of a log in one pass, a line at a time. Long stretches with none are passed over."""

import dataclasses
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator

from . import log_lines, own_reports
from .catalogue import ENTRIES
from .error_evidence import Evidence
from .failure import Failure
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
