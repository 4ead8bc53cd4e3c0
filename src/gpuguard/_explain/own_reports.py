"""Reads gpuguard's own messages back from a log, whatever a launcher or a logger put before each of their lines.

A message is known by its shape: a headline, indented rows with a label each, and closing sentences. A word or two of
the headline tell what it is about.
"""

import re
from collections import deque
from collections.abc import Iterator

from .._text import without_secrets
from . import catalogue, log_lines, markers
from .catalogue.asserts import ASSERT
from .catalogue.entry import Entry, Kind
from .error_evidence import Evidence
from .failure import Failure, Severity
from .log_lines import Line

# A logger may write its name, "gpuguard: ", before the message's own prefix.
_HEADLINE = re.compile(
    r"(?:(?:gpuguard\.)?(?P<error>OutOfRangeError|NonFiniteError)(?:: |\(['\"])"
    rf"|{markers.PREFIX}(?!.{{0,60}}{markers.PREFIX})|(?={markers.SAW}|{markers.SUMMARY}))(?P<text>.*)"
)
#: A label is followed by two spaces or more, unless it has eight letters. A long row goes on below its text.
_FIRST_ROW = re.compile(r"  (?:[a-z]+  +|[a-z]{8} )\S")
_ROW = re.compile(rf"{_FIRST_ROW.pattern}| {{11}}\S")
_LEAD_ROW = re.compile(r"^  lead +(.*(?:\n {11}.*)*)", re.MULTILINE)
#: A launcher's label for a rank. Other numbers in a prefix, such as the time, change from one line to the next.
_RANK = re.compile(r"(?:rank|default|pid=)\W?(\d+)|^ *(\d+): ", re.IGNORECASE)
_SHORTEST_WRAPPED_LINE = 60  # A terminal of 80 columns breaks no line that is shorter.
_MOST_WRAPPED_LINES = 2


def _report(name: str, found: str, advice: str, kind: Kind = Kind.CAUSE) -> Entry:
    return Entry(name, "", f"gpuguard {found}. Its report follows.", advice, kind=kind)


_CORRECT_THE_VALUE = "Correct the value at its source. The report gives its position and your line."
_FOLLOW_THE_NAN = (
    "Follow the report to where the value began, and fix it there. If the optimizer has stepped on it, go back to an "
    "earlier checkpoint."
)
_BAD_VALUE = _report("bad value", "found a value out of range", _CORRECT_THE_VALUE)
BAD_VALUE_THAT_ASSERTED = _report(ASSERT.name, "recorded a value out of range", _CORRECT_THE_VALUE)._replace(
    fatal=True, asynchronous=True
)
_NON_FINITE = _report("NaN or infinity", "found a NaN or an infinity", _FOLLOW_THE_NAN)
LINE_OF_A_NAN = _report("line of a NaN", "found the line of an earlier NaN", _FOLLOW_THE_NAN, Kind.HARMLESS)
_SKIPPED = _report("skipped sample", "kept a bad sample from the model", "Correct or remove it.", Kind.HARMLESS)
_TOLERATED = _report(
    "tolerated label",
    "tolerated a bad label in the loss, but other code, such as a metric, still got it",
    "Correct the sample, or keep it out of the batch with gpuguard.skip_bad(dataset, num_classes, training=True).",
)
NOTE = Entry("note on an error", "", "gpuguard added the following note to an error.", "", kind=Kind.UNKNOWN)
#: A message that only repeats what the log has elsewhere: an explanation, apart from its lead, or the summary.
EXPLANATION = NOTE._replace(name="explanation")

#: What the headline of a printed message shows it to be. The first row that fits counts.
_HEADLINES = {
    markers.SUMMARY: EXPLANATION,
    "|".join(f"{re.escape(entry.name)}$" for entry in catalogue.ENTRIES): EXPLANATION,
    markers.SAW: NOTE,
    "skip_bad": _SKIPPED,
    f".*{markers.LATER_PASS}": LINE_OF_A_NAN,
    ".*tolerated.* got ": _TOLERATED,
    r"[^\s:]+( [^\s:]+)? got ": _BAD_VALUE,
    r".*\b(NaN|inf|infinite|infinity|not finite)\b": _NON_FINITE,
}


def _without_prefix(headline: re.Match[str], lines: list[Line]) -> Iterator[tuple[Line, str]]:
    """Yield each line that may be from the headline's rank, with its text after the prefix."""
    width = headline.start()
    rank = _RANK.findall(headline.string, 0, width)
    own = (line for line in lines if _RANK.findall(line[1], 0, headline.start()) in (rank, []))
    for index, line in enumerate(own):
        # A logger may add words to the headline alone, so the first row shows how wide the other lines' prefix is.
        if index == 0 and (first_row := _FIRST_ROW.search(line[1])):
            width = min(width, first_row.start())
        yield line, log_lines.cleaned(line[1])[width:]


def _take_message(headline: re.Match[str], below: deque[Line]) -> list[str]:
    """Return a message's lines without their prefix. They are taken out of `below`, since they only quote errors."""
    if "\\n  " in headline["text"]:  # A repr and a log in JSON hold the whole message in one line.
        text = re.sub(r"""['"][)},][^\\]*$""", "", headline["text"])
        return re.sub(r"\\(.)", lambda escape: escape[1].replace("n", "\n"), text).split("\n")
    message = [headline["text"]]
    wrapped: list[str] = []  # These belong to the line above them only if more of the message follows.
    is_mid_sentence = False
    for line, text in _without_prefix(headline, list(below)):
        is_row = _ROW.match(text)
        if _HEADLINE.match(text):
            break
        if is_row or is_mid_sentence or text.startswith(markers.CLOSING_LINE_STARTS):
            message += [*wrapped, text]
            wrapped = []
            is_mid_sentence = not is_row and not text.endswith(".")
            below.remove(line)
        elif len(message[-1]) >= _SHORTEST_WRAPPED_LINE and len(wrapped) < _MOST_WRAPPED_LINES:
            wrapped.append(text)
        else:
            break
    return message


def _classify(headline: re.Match[str], message: list[str], evidence: Evidence) -> Entry | None:
    if markers.RESTART_NEEDED in " ".join(" ".join(message).split()):
        return BAD_VALUE_THAT_ASSERTED
    if headline["error"] == "NonFiniteError":
        return _NON_FINITE
    if headline["error"]:  # TensorFlow has an error of the same name.
        return _BAD_VALUE if " got " in message[0] else None
    otherwise = NOTE if log_lines.ends_in_an_error(evidence.traceback) else None
    return next((entry for words, entry in _HEADLINES.items() if re.match(words, message[0])), otherwise)


def read(evidence: Evidence, location: str, below: deque[Line]) -> Failure | None:
    """Return the message of gpuguard's that starts in a line, if one does."""
    headline = _HEADLINE.search(evidence.line)
    if headline is None or log_lines.is_quotation(evidence.line, headline.start()):
        return None
    message = _take_message(headline, below)
    entry = _classify(headline, message, evidence)
    if entry is None:
        return None
    report = without_secrets("\n".join(message))
    lead = _LEAD_ROW.search(report) if entry is EXPLANATION else None
    failure = Failure(entry, evidence, Severity.ERROR, location, report, " ".join(lead[1].split()) if lead else "")
    ends_a_traceback = headline["error"] or entry is NOTE
    if entry.fatal or (ends_a_traceback and log_lines.is_uncaught(evidence.line, evidence.traceback)):
        failure.severity = Severity.FINAL
    elif entry.kind is Kind.HARMLESS:
        failure.severity = Severity.WARNING
    return failure
