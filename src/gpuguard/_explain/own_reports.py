"""Reads gpuguard's own messages back from a log, whatever a launcher or a logger put before each of their lines.

A message is known by its shape: a headline, indented rows with a label each, and closing sentences. A word or two of
the headline tell what it is about.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator

from .._text import without_secrets
from . import catalogue, log_lines, markers
from .catalogue.asserts import ASSERT
from .catalogue.entry import Entry, Kind
from .error_evidence import Evidence
from .failure import Failure, Severity

# A logger may write its name, "gpuguard: ", before the message's own prefix.
_HEADLINE = re.compile(
    r"(?:(?:gpuguard\.)?(?P<error>OutOfRangeError|NonFiniteError)(?:: |\(['\"])"
    rf"|{markers.PREFIX}(?!.{{0,60}}{markers.PREFIX})|(?={markers.SAW}|{markers.SUMMARY}))(?P<text>.*)"
)
_ROW = re.compile(r"  (?=[a-z ]{9}\S)[a-z]+ +\S| {11}\S")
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
#: A note that belongs to the error above it.
NOTE = Entry("other error", "", "gpuguard added a note to this error. The note follows.", "", kind=Kind.UNKNOWN)
#: A message that only repeats what the log has elsewhere: an explanation, apart from its lead, or the summary.
EXPLANATION = NOTE._replace(name="explanation")

#: What the headline of a printed message shows it to be. The first row that fits counts.
_HEADLINES = (
    (
        re.compile("|".join([markers.SUMMARY, *(f"{re.escape(entry.name)}$" for entry in catalogue.ENTRIES)])),
        EXPLANATION,
    ),
    (re.compile(markers.SAW), NOTE),
    (re.compile("skip_bad"), _SKIPPED),
    (re.compile(f".*{markers.LATER_PASS}"), LINE_OF_A_NAN),
    (re.compile(".*tolerated.* got "), _TOLERATED),
    (re.compile(r"[^\s:]+( [^\s:]+)? got "), _BAD_VALUE),
    (re.compile(r".*\b(NaN|inf|infinite|infinity|not finite)\b"), _NON_FINITE),
)


def _without_prefix(lines: list[str], prefix: str) -> Iterator[str]:
    """Strip a prefix from the lines that have it, and leave out the lines of other ranks."""
    any_numbers = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", prefix))))
    for line in map(str.rstrip, filter(str.strip, lines)):
        match = any_numbers.match(line)
        if match is None:
            yield line
        elif _RANK.findall(match[0]) == _RANK.findall(prefix):
            yield line[match.end() :]


def _take_message(headline: str, lines: Iterable[str]) -> list[str]:
    """Return the headline, and those of the following lines that belong to its message."""
    row = re.compile(r"  \S") if headline.startswith(markers.SUMMARY) else _ROW
    message = [headline]
    wrapped: list[str] = []  # These belong to the row above them only if more of the message follows.
    in_rows = True
    for line in lines:
        previous = (wrapped or message)[-1]
        if not row.match(line) and _HEADLINE.search(line):
            break
        if line.startswith(markers.CLOSING_LINE_STARTS):
            in_rows = line.startswith(markers.ALSO_FOUND)
        elif in_rows and not row.match(line):
            if len(previous) < _SHORTEST_WRAPPED_LINE or len(wrapped) == _MOST_WRAPPED_LINES or row is not _ROW:
                break
            wrapped.append(line)
            continue
        elif not in_rows and previous.endswith("."):
            break
        message += [*wrapped, line]
        wrapped = []
    return message


def _read_from(headline: re.Match[str], after: str) -> list[str]:
    text = headline["text"]
    if "\\n  " in text:  # A repr and a log in JSON hold the whole message in one line.
        text = re.sub(r"""['"][)},][^\\]*$""", "", text)
        first, *lines = re.sub(r"\\(.)", lambda escape: escape[1].replace("n", "\n"), text).split("\n")
        return _take_message(first, lines)
    lines = after.splitlines()
    # A logger may add its own words to the launcher's prefix, on the first line alone, and rich's pads the other lines
    # instead. The right prefix is the one that gives the longest message.
    prefix = headline.string[: headline.start()]
    starts = (prefix[: gap.end()] for gap in re.finditer(r"[ :\]] ?", prefix[:80]))
    prefixes = sorted({prefix, "", " " * len(prefix), *starts})
    return max((_take_message(text.rstrip(), _without_prefix(lines, start)) for start in prefixes), key=len)


def _classify(headline: re.Match[str], message: list[str], evidence: Evidence) -> Entry | None:
    if markers.RESTART_NEEDED in " ".join(" ".join(message).split()):
        return BAD_VALUE_THAT_ASSERTED
    if headline["error"] == "NonFiniteError":
        return _NON_FINITE
    if headline["error"]:  # TensorFlow has an error of the same name.
        return _BAD_VALUE if " got " in message[0] else None
    is_below_an_error = log_lines.ends_in_an_error(evidence.traceback)
    return next((entry for words, entry in _HEADLINES if words.match(message[0])), NOTE if is_below_an_error else None)


def read(evidence: Evidence, location: str, own_lines: deque[str]) -> Failure | None:
    """Return the message of gpuguard's that starts in a line, if one does. Add its other lines to `own_lines`."""
    headline = _HEADLINE.search(evidence.line)
    if headline is None or log_lines.is_quotation(evidence.line, headline.start()):
        return None
    message = [log_lines.without_control_characters(line) for line in _read_from(headline, evidence.after)]
    entry = _classify(headline, message, evidence)
    if entry is None:
        return None
    own_lines.extend(line for line in message[1:] if line.startswith((" ", *markers.CLOSING_LINE_STARTS)))
    report = without_secrets("\n".join(message))
    lead = _LEAD_ROW.search(report) if entry is EXPLANATION else None
    failure = Failure(entry, evidence, Severity.ERROR, location, report, " ".join(lead[1].split()) if lead else "")
    ends_a_traceback = headline["error"] or entry is NOTE
    if entry.fatal or (ends_a_traceback and log_lines.is_uncaught(evidence.line, evidence.traceback)):
        failure.severity = Severity.FINAL
    elif entry.kind is Kind.HARMLESS:
        failure.severity = Severity.WARNING
    return failure


def is_report(failure: Failure) -> bool:
    """Return True if the failure is a finding of gpuguard's, as against an entry of the catalogue."""
    return failure.known and not failure.entry.phrases
