"""Finds the failures of a log in one pass, a block of text at a time.

Most lines of a log differ only in their numbers. So a block is first reduced to its distinct lines, with every digit
set to zero, and it is searched only for the patterns whose words that short summary holds.
"""

import dataclasses
import functools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from . import log_lines, own_reports
from .catalogue import ENTRIES
from .catalogue.entry import Entry
from .error_evidence import Evidence
from .failure import Failure

_BLOCK_CHARACTERS = 2**19
_CHARACTERS_BEHIND = 2**16  # room for the tracebacks of several ranks
_CHARACTERS_AHEAD = 2**15  # room for the reports of several ranks
_MOST_OWN_LINES = 200
_LONGEST_LINE = 8000  # An endless line is read in pieces.
_REST_OF_THE_LINE = re.compile(rf"[^\r\n]{{0,{_LONGEST_LINE}}}")
_COLOUR = re.compile(r"\x1b\[[0-?]{0,64}[ -/]?[@-~]")
_PLAIN_FORM = bytes.maketrans(b"123456789\r", b"000000000\n")


class _Phrase(NamedTuple):
    entry: Entry
    pattern: str
    #: Its words as a summary has them, the longest first.
    words: list[str]


class _Hit(NamedTuple):
    """Where a block holds a phrase of the catalogue, or else the words of a crash or gpuguard's name."""

    start: int
    end: int
    entry: Entry | None = None


def _without_numbers(text: str) -> bytes:
    """Return the text in ASCII, with every digit set to zero and one kind of line ending."""
    return text.encode("ascii", "replace").translate(_PLAIN_FORM)


def _phrase(text: str, entry: Entry) -> _Phrase:
    words = _without_numbers(text).decode().split()
    return _Phrase(entry, r"\s+".join(map(re.escape, text.split())), sorted(words, key=len, reverse=True))


_PHRASES = [_phrase(text, entry) for entry in ENTRIES for text in entry.phrases.split("|")]


def _line_start(text: str, position: int) -> int:
    """Return where the line at a position starts. A progress bar ends its line with a carriage return alone."""
    limit = max(0, position - _LONGEST_LINE)
    return max(limit, text.rfind("\n", limit, position) + 1, text.rfind("\r", limit, position) + 1)


class _Block:
    """The lines of a text from `start` to `stop`. The text around them is there for their tracebacks and reports."""

    def __init__(self, text: str, start: int, stop: int) -> None:
        self.text = text
        self.start = start
        self.stop = stop
        distinct_lines = set(_without_numbers(text[start : stop + _LONGEST_LINE]).split(b"\n"))
        self._summary = b"\n".join(distinct_lines).decode().lower()
        self._vocabulary = " ".join(set(self._summary.split()))

    @functools.cached_property
    def _lowered(self) -> str:
        # str.lower() alone would change the length of some texts, and so every position after that.
        return self.text.encode("ascii", "replace").decode().lower()

    def _line(self, start: int, end: int) -> tuple[str, int]:
        """Return the text from `start` to the end of the line that `end` is in, and where that is."""
        rest = _REST_OF_THE_LINE.match(self.text, end)
        assert rest
        return log_lines.without_control_characters(self.text[start : rest.end()]).rstrip(), rest.end()

    def _lines_above(self, start: int) -> Iterator[str]:
        """Yield the lines above a position that are not blank, from the nearest upwards."""
        limit = max(0, start - _CHARACTERS_BEHIND)
        while start > limit:
            end = start
            start = _line_start(self.text, end - 1)
            if not self.text[start:end].isspace():
                yield self.text[start:end].rstrip()

    def _is_source(self, line: str, start: int) -> bool:
        return log_lines.is_source_of_frame(line, next(self._lines_above(start), ""))

    def _search(self, pattern: str, text: str, entry: Entry | None = None) -> list[_Hit]:
        matches = re.compile(pattern).finditer(text, self.start, self.stop + _LONGEST_LINE)
        return [_Hit(*match.span(), entry) for match in matches if match.start() < self.stop]

    def _hits(self) -> list[_Hit]:
        hits = []
        for phrase in _PHRASES:
            if all(map(self._vocabulary.__contains__, phrase.words)):
                hits += self._search(phrase.pattern, self._lowered, phrase.entry)
        for word in (*log_lines.CRASH_WORDS, "gpuguard"):
            if word.lower() in self._summary:
                hits += self._search(re.escape(word), self.text)
        return sorted(hits, key=lambda hit: hit.start)

    def _known_failure(self, start: int, hits: list[_Hit], evidence: Evidence, location: str) -> Failure | None:
        """Return the failure that says most about the line at `start`, if the catalogue knows one."""
        failures: dict[tuple[int, ...], Failure] = {}
        for first, end, entry in hits:
            if entry is None:
                continue
            # A terminal may have wrapped the line in the middle of the phrase.
            whole = dataclasses.replace(evidence, line=self._line(start, end)[0])
            if entry.fits(whole) and not log_lines.is_quotation(whole.line, first - start):
                # Of equally serious entries, the first phrase in the line wins, and then the longest.
                weight = (entry.kind, entry.fatal, entry.printed, -first, end)
                severity = log_lines.severity(entry, whole, end - start)
                failures.setdefault(weight, Failure(entry, whole, severity, location))
        return failures[max(failures)] if failures else None

    def failures(self, label: str, number: int, own_lines: deque[str]) -> Iterator[Failure]:
        """Yield the block's failures. Its first line has the given number.

        `own_lines` collects the lines of gpuguard's latest messages, which quote errors and are none themselves.
        """
        position = self.start
        previous_line = b""
        pending = deque(self._hits())
        while pending:
            start = _line_start(self.text, pending[0].start)
            line, end = self._line(start, pending[0].start)
            hits = []
            while pending and pending[0].start < end:
                hits.append(pending.popleft())
            number += self.text.count("\n", position, start)
            # Every thread of a kernel prints the same assertion, and only the first of them is read.
            is_repeated = start - position <= len("\r\n") and _without_numbers(line) == previous_line
            position = end
            previous_line = _without_numbers(line)
            if is_repeated or self._is_source(line, start) or line.endswith(tuple(own_lines)):
                continue
            after = self.text[end + 1 : end + _CHARACTERS_AHEAD]
            evidence = Evidence(line, log_lines.traceback_above(self._lines_above(start)), after)
            location = f"{label} {number}"
            failure = (
                own_reports.read(evidence, location, own_lines)
                or self._known_failure(start, hits, evidence, location)
                or log_lines.unknown_error(evidence, location)
            )
            if failure:
                yield failure


def _clean(text: str) -> str:
    # NULs remain where PowerShell has appended UTF-16 to a log, or logrotate has truncated it in place.
    return _COLOUR.sub("", text.replace("\0", "").replace("\xa0", " "))


def _blocks(chunks: Iterable[str]) -> Iterator[_Block]:
    text = ""
    start = 0
    for chunk in chunks:
        text += chunk
        if len(text) - start > _BLOCK_CHARACTERS:
            text = text[:start] + _clean(text[start:])
            stop = max(start, _line_start(text, max(0, len(text) - _CHARACTERS_AHEAD)))
            yield _Block(text, start, stop)
            start = min(stop, _CHARACTERS_BEHIND)
            text = text[stop - start :]
    text = text[:start] + _clean(text[start:])
    yield _Block(text, start, len(text))


def scan(chunks: Iterable[str], label: str = "line") -> Iterator[Failure]:
    """Yield the failures of a text in their order. Each one's location is `label` and a line number."""
    number = 1
    own_lines: deque[str] = deque(maxlen=_MOST_OWN_LINES)
    for block in _blocks(chunks):
        yield from block.failures(label, number, own_lines)
        number += block.text.count("\n", block.start, block.stop)
