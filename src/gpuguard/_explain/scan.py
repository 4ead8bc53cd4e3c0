"""Finds the first real failure in a stream of bytes, in linear time and constant memory."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from .catalogue import ASSERT, ASSERTION_LINE, CACHE, ENTRIES, Entry, Rank

CHUNK_BYTES = 2**20
_OVERLAP = 4096  # a match, and the traceback before it, may straddle two chunks
_REACH = 400  # from a match to either end of its line, which may be endless
_TRACEBACK_LINES = 14
_GAP = rb"\s{1,200}"
_COLOUR = re.compile(rb"\x1b\[[0-?]{0,64}[ -/]?[@-~]")
_LOWER_CASE = bytes.maketrans(bytes(range(65, 91)) + b"\r", bytes(range(97, 123)) + b"\n")


class Match(NamedTuple):
    entry: Entry
    line_number: int
    line: str  # printable characters only


def _digest(text: bytes) -> bytes:
    """Most lines of a log differ only in their numbers, so this is far shorter and has the same words."""
    return b"\n".join(set(text.translate(None, b"0123456789").split(b"\n")))


@functools.cache
def _patterns(spellings: str) -> list[tuple[bytes, re.Pattern[bytes]]]:
    """Each spelling's longest word, which is quick to rule out in a digest, and its pattern."""
    phrases = [spelling.encode().split() for spelling in spellings.split("|")]
    return [(_digest(max(words, key=len)), re.compile(_GAP.join(map(re.escape, words)))) for words in phrases]


def _line_around(lowered: bytes, start: int, end: int) -> slice:
    first, last = max(0, start - _REACH), end + _REACH
    newline = lowered.find(b"\n", end, last)
    return slice(max(first, lowered.rfind(b"\n", first, start) + 1), last if newline < 0 else newline)


def _with_traceback(lowered: bytes, line: slice) -> bytes:
    before = lowered[max(0, line.start - _OVERLAP // 2) : line.start]
    frames = [text for text in before.split(b"\n") if text][-_TRACEBACK_LINES:] if b'file "' in before else []
    return b"\n".join([lowered[line], *(text for text in frames if b'file "' in text)])


def _first_line(entry: Entry, lowered: bytes, digest: bytes) -> slice | None:
    patterns = [pattern for word, pattern in _patterns(entry.spellings) if word in digest]
    near = [word for word in entry.near.encode().split(b"|") if patterns and word in lowered]
    lines = []
    for pattern in patterns if near else ():
        for found in pattern.finditer(lowered):
            line = _line_around(lowered, *found.span())
            context = _with_traceback(lowered, line) if entry.near.startswith(CACHE) else lowered[line]
            if any(word in context for word in near):
                lines.append((found.start(), line))
                break
    return min(lines, key=lambda pair: pair[0])[1] if lines else None


def first_failure(chunks: Iterable[bytes]) -> Match | None:
    best, text, lines_before = None, b"", 0
    for chunk in chunks:
        lines_before += text.count(b"\n", 0, max(0, len(text) - _OVERLAP))
        # Without its NULs, PowerShell's UTF-16 is ASCII, even where another program appended to it.
        text = _COLOUR.sub(b"", text[-_OVERLAP:] + chunk.replace(b"\0", b"")).replace(b"\xc2\xa0", b" ")
        lowered = text.translate(_LOWER_CASE)
        wanted = [entry for entry in ENTRIES if best is None or entry.rank > best.entry.rank]
        digest = _digest(lowered)
        found = {entry: line for entry in wanted if (line := _first_line(entry, lowered, digest))}
        if not found:
            continue
        entry = min(found, key=lambda entry: (-entry.rank, found[entry].start))
        if entry is ASSERT and ASSERTION_LINE in found:  # it says more, and stderr may have come second
            entry = ASSERTION_LINE
        quote = text[found[entry]].decode(errors="ignore")
        printable = "".join(character if character.isprintable() else " " for character in quote)
        best = Match(entry, lines_before + text.count(b"\n", 0, found[entry].start) + 1, printable.strip())
        if entry.rank is Rank.REAL:
            break
    return best
