"""Finds a log's events in a stream of UTF-8, in linear time and constant memory."""

import collections
import functools
import re
from collections.abc import Iterable, Iterator

from . import log_lines as lines
from . import own_reports as reports
from .catalogue import ENTRIES
from .catalogue.entry import Entry
from .error_evidence import Evidence
from .selection import Match, Tone, Verdict

CHUNK_BYTES = 2**20
_BEHIND, _AHEAD = 2**16, 2**13  # room for a traceback, and for a report
_REACH = 1500  # from a match to either end of its line, which may be endless
_REPEATS = 8  # of lines that differ only in their numbers, this many in a chunk are read, and the last
_GAP = rb"\s{1,200}"
_DIGITS = b"0123456789"
_COLOUR = re.compile(rb"\x1b\[[0-?]{0,64}[ -/]?[@-~]")
_LOWER_CASE = bytes.maketrans(bytes(range(65, 91)) + b"\r", bytes(range(97, 123)) + b"\n")


@functools.cache
def _phrases() -> dict[tuple[bytes, ...], list[Entry]]:
    found = collections.defaultdict(list)
    for entry in (*ENTRIES, reports.REPORT):
        for spelling in entry.spellings.split("|"):
            found[tuple(spelling.encode().split())].append(entry)
    return found


def _fits(entry: Entry, evidence: Evidence) -> bool:
    if entry.unless and re.search(entry.unless, evidence.text):
        return False
    if re.search(entry.near, evidence.text):
        return True
    return entry.or_raised_in and any(re.search(entry.near, path) for path in evidence.frames[:1])


def _printable(line: str) -> str:
    return line if line.isprintable() else "".join(each if each.isprintable() else " " for each in line)


class _Window:
    """The lines that start between two offsets of a text, with the text around them."""

    def __init__(self, text: bytes, start: int, stop: int) -> None:
        self.text, self.start, self.stop = text, start, stop
        self.lowered = text.translate(_LOWER_CASE)
        # Most lines of a log differ only in their numbers, so this is far shorter and has the same words.
        forms = set(self.lowered[start : stop + _REACH].translate(None, _DIGITS).split(b"\n"))
        self.words = b" ".join({word for form in forms for word in form.split()})

    def _line(self, start: int, end: int) -> tuple[int, int]:
        first, last = max(0, start - _REACH), min(end + _REACH, len(self.text))
        newline = self.lowered.find(b"\n", end, last)
        return max(first, self.lowered.rfind(b"\n", first, start) + 1), last if newline < 0 else newline

    def _text(self, start: int, stop: int) -> str:
        return self.text[max(0, start) : stop].decode(errors="replace")

    def _previous(self, start: int) -> str:
        return self._text(start - 400, start).rstrip("\r\n").rpartition("\n")[2]

    def _hits(self, pattern: re.Pattern[bytes], text: bytes) -> Iterator[tuple[int, int]]:
        """The first in each line, but not in each of a flood of like lines."""
        seen, last = collections.Counter[bytes](), {}
        at = self.start
        while (found := pattern.search(text, at, self.stop + _REACH)) and found.start() < self.stop:
            start, stop = self._line(*found.span())
            at = stop if stop < found.end() + _REACH else stop - _REACH // 2
            seen[form := text[start:stop].translate(None, _DIGITS)] += 1
            if seen[form] <= _REPEATS:
                yield found.span()
            else:
                last[form] = found.span()
        yield from last.values()

    def candidates(self) -> list[tuple[int, list[tuple[int, int, Entry | None]]]]:
        """By the start of its line: where each spelling is, with its entry. None stands for any other error."""
        found = collections.defaultdict[int, list[tuple[int, int, Entry | None]]](list)
        for words, entries in _phrases().items():
            if all(word.translate(None, _DIGITS) in self.words for word in sorted(words, key=len, reverse=True)):
                for start, end in self._hits(re.compile(_GAP.join(map(re.escape, words))), self.lowered):
                    found[self._line(start, end)[0]] += [(start, end, entry) for entry in entries]
        for word in lines.ERROR_WORDS:
            if word.lower().split()[0] in self.words:
                for start, end in self._hits(re.compile(word), self.text):
                    found[self._line(start, end)[0]].append((start, end, None))
        return sorted(found.items())

    def match(self, spellings: list[tuple[int, int, Entry | None]], in_this_process: bool) -> Match | None:
        """The entry that says most about one line."""
        best, weight = None, None
        traceback = functools.cache(lambda start: lines.traceback_above(self._text(start - _BEHIND, start)))
        for first, end, entry in spellings:
            start, stop = self._line(first, end)
            evidence = Evidence(_printable(self._text(start, stop)), in_this_process=in_this_process)
            if entry is None or not (entry.or_raised_in or _fits(entry, evidence)):
                continue
            evidence.traceback = traceback(start)
            if lines.is_quotation(evidence.line, self._text(start, first), self._previous(start)):
                continue
            if _fits(entry, evidence):
                new = (entry is reports.REPORT, entry.rank, entry.fatal, entry.printed, -first, end)
                if weight is None or new > weight:
                    evidence.after = self._text(stop, stop + _AHEAD - _REACH)
                    best, weight = Match(entry, evidence, tone=lines.tone(entry, evidence, self._text(start, end))), new
        if best:
            best.chained = lines.is_chained(best.evidence.traceback)
            if best.entry is reports.REPORT:
                _read_report(best)
        return best

    def unknown_error(self, first: int, end: int) -> tuple[str, bool, bool] | None:
        """The line, whether it ended the program, and whether it was raised on account of the error before it."""
        start, stop = self._line(first, end)
        if not lines.is_unknown_error(line := self._text(start, stop).rstrip(), self._previous(start)):
            return None
        traceback = lines.traceback_above(self._text(start - _BEHIND, start))
        if lines.is_ignored_at_exit(traceback):
            return None
        return _printable(line), lines.is_uncaught(traceback), lines.is_chained(traceback)

    def report_progress(self, start: int, stop: int, verdict: Verdict) -> None:
        if verdict.wants_progress and start < stop and any(word in self.words for word in lines.PROGRESS_WORDS):
            previous = ""
            for found in re.compile(rb"[^\r\n]{1,2000}").finditer(self.text, start, stop):
                verdict.progress(lines.progress(line := found[0].decode(errors="replace"), previous))
                previous = line
                if not verdict.wants_progress:
                    start = found.end()
                    break
        # A batch script says "finished" after a crash too, but then no progress comes between.
        if verdict.in_doubt and lines.FINISHED.search(self._text(start, stop)):
            verdict.set_aside()

    def end_of(self, spellings: list[tuple[int, int, Entry | None]]) -> int:
        return self._line(*max(spelling[:2] for spelling in spellings))[1]


def _read_report(match: Match) -> None:
    line = match.evidence.line
    match.report = "\n".join(map(_printable, reports.read(line, match.evidence.after).split("\n")))
    if reports.says_context_is_lost(match.report):
        match.entry, match.tone = reports.FATAL_REPORT, max(match.tone, Tone.RAISED)
    elif "OutOfRangeError" not in line:
        match.tone = Tone.MENTIONED


def _windows(chunks: Iterable[bytes]) -> Iterator[tuple[_Window, int]]:
    """Each with the number of lines before its text."""
    text, start, lines_before = b"", 0, 0
    for chunk in chunks:
        # PowerShell appends UTF-16 to any file, and without its NULs that is ASCII.
        kept = max(start, len(text) - 80)  # an escape sequence may straddle two chunks
        text = text[:kept] + _COLOUR.sub(b"", text[kept:] + chunk.replace(b"\0", b"")).replace(b"\xc2\xa0", b" ")
        if len(text) - start >= 2 * _AHEAD + CHUNK_BYTES // 2:
            stop = len(text) - _AHEAD
            stop = text.rfind(b"\n", stop - _REACH, stop) + 1 or stop
            yield _Window(text, start, stop), lines_before
            dropped = max(0, stop - _BEHIND)
            text, start, lines_before = text[dropped:], stop - dropped, lines_before + text.count(b"\n", 0, dropped)
    yield _Window(text, start, len(text)), lines_before


def scan(chunks: Iterable[bytes], verdict: Verdict, place: str = "") -> None:
    for window, lines_before in _windows(chunks):
        read, counted = window.start, 0
        for start, spellings in window.candidates():
            match = window.match(spellings, in_this_process=False)
            unknown = None if match else window.unknown_error(*spellings[-1][:2])
            if not match and not unknown:
                continue
            window.report_progress(read, start, verdict)
            read = max(read, window.end_of(spellings))
            lines_before, counted = lines_before + window.text.count(b"\n", counted, start), start
            if match:
                match.place = f"{place}line {lines_before + 1}"
                verdict.failure(match)
            elif unknown:
                verdict.unknown_error(*unknown)
        window.report_progress(read, window.stop, verdict)


def matches(message: str) -> Iterator[Match]:
    """Those in an exception's text. It was raised, whatever its words sound like."""
    for window, _ in _windows([message.encode(errors="replace")]):
        for _, spellings in window.candidates():
            if match := window.match(spellings, in_this_process=True):
                match.tone = Tone.MENTIONED if match.is_late_finding else Tone.RAISED
                match.chained = True
                yield match
