"""Reads gpuguard's own reports back from a log, whatever a launcher or a logger put before each of their lines.

A report is recognised by its shape, so that every release's wording can be read: a headline, indented rows with a
label each, and closing sentences.
"""

import dataclasses
import itertools
import re

from . import markers
from .catalogue.asserts import ASSERT
from .catalogue.entry import Entry
from .error_evidence import Evidence
from .events import Failure, Lead, Severity
from .log_lines import without_control_characters

_OUT_OF_RANGE = r"[^\s:]+(?: [^\s:]+)? got "
_NON_FINITE = r"the [^:.]{1,60} (?:is|was|are|were) (?:nan|inf|not finite)"
_LINE_OF_A_NAN = r"here is the line of "
_HEADLINE = re.compile(
    r"(?:(?:gpuguard\.)?(?:outofrange|nonfinite)error(?:: |\(['\"])|gpuguard: |gpuguard tolerated [^:]*: )"
    rf"(?P<text>(?:{_OUT_OF_RANGE}|{_NON_FINITE}|{_LINE_OF_A_NAN}).*)",
    re.IGNORECASE,
)
_NOTE_ON_A_FAULT = re.compile(r"gpuguard: (?P<text>device-side assert|illegal memory access|cu\w+ failure)\b.*")
_ROW = re.compile(r"  (?=[a-z ]{9}\S)[a-z]+ +\S| {11}\S")
_LEAD_ROW = re.compile(r"^  lead +(.*(?:\n {11}.*)*)", re.MULTILINE)
#: A launcher's label for a rank. Other numbers in a prefix, such as the time, change from one line to the next.
_RANK = re.compile(r"(?:rank|default|pid=)\W?(\d+)|^ *(\d+): ", re.IGNORECASE)
_SHORTEST_WRAPPED_LINE = 60  # A terminal of 80 columns breaks no line that is shorter.
_MOST_WRAPPED_LINES = 2

BAD_VALUE = Entry(
    "bad value",
    "outofrangeerror|gpuguard:",
    "gpuguard found a value out of range. Its report follows.",
    "Correct the value at its source. The report gives its position and your line.",
    must_match=rf"(outofrangeerror(: |\(['\"])|gpuguard: ){_OUT_OF_RANGE}",
)
BAD_VALUE_THAT_ASSERTED = BAD_VALUE._replace(
    name=ASSERT.name,
    cause="An operator was given a value out of range, and gpuguard recorded it. Its report follows.",
    fatal=True,
    asynchronous=True,
)
TOLERATED = Entry(
    BAD_VALUE.name,
    "gpuguard tolerated",
    "gpuguard tolerated a bad label, which protects only that call of the loss. Other code, such as a metric, still "
    "gets the original label, and that may be what failed. The report follows.",
    "Correct the sample, or keep it out of the batch with gpuguard.skip_bad(dataset, num_classes).",
    must_match=rf"gpuguard tolerated [^:]*: {_OUT_OF_RANGE}",
)
NON_FINITE = Entry(
    "NaN or infinity",
    "nonfiniteerror|gpuguard:",
    "gpuguard found a NaN or an infinity during training. Its report follows.",
    "Follow the report to where the value began, and fix it there. If the optimizer has stepped on it, go back to an "
    "earlier checkpoint.",
    must_match=rf"(nonfiniteerror(: |\(['\"])|gpuguard: ){_NON_FINITE}",
)
NON_FINITE_BEFORE_A_FAILURE = NON_FINITE._replace(
    cause="gpuguard found a NaN or an infinity there. It spreads through the weights, so it is probably the value that "
    "was refused. That report is repeated below."
)
#: The NaN guard prints this one step after its report, when it has learned the line.
LINE_OF_A_NAN = NON_FINITE._replace(phrases="gpuguard:", must_match=f"gpuguard: {_LINE_OF_A_NAN}")

ENTRIES = (BAD_VALUE, TOLERATED, NON_FINITE, LINE_OF_A_NAN)


def _without_prefix(lines: list[str], prefix: str) -> list[str]:
    """Strip a prefix from the lines that have it, and leave out the lines of other ranks."""
    any_numbers = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", prefix))))
    own_lines = []
    for line in lines:
        match = any_numbers.match(line)
        if match is None:
            own_lines.append(line)
        elif _RANK.findall(match[0]) == _RANK.findall(prefix):
            own_lines.append(line[match.end() :])
    return own_lines


def _take_report(headline: str, lines: list[str]) -> list[str]:
    """Return the headline, and those of the following lines that belong to its report."""
    report = [headline]
    wrapped: list[str] = []  # These belong to the row above them only if more of the report follows.
    in_rows = True
    for line in lines:
        previous = (wrapped or report)[-1]
        if _HEADLINE.search(line):
            break
        if line.startswith(markers.CLOSING_LINE_STARTS):
            in_rows = line.startswith(markers.ALSO_FOUND)
        elif in_rows and not _ROW.match(line):
            if len(previous) < _SHORTEST_WRAPPED_LINE or len(wrapped) == _MOST_WRAPPED_LINES:
                break
            wrapped.append(line)
            continue
        elif not in_rows and previous.endswith("."):
            break
        report += [*wrapped, line]
        wrapped = []
    return report


def _read_from(headline: re.Match[str], after: str) -> list[str]:
    text = headline["text"]
    if "\\n  " in headline[0]:  # A repr and a log in JSON hold the whole report in one line.
        text = re.sub(r"""['"][)},][^\\]*$""", "", headline.string[headline.start("text") :])
        first, *lines = re.sub(r"\\(.)", lambda escape: escape[1].replace("n", "\n"), text).split("\n")
        return _take_report(first, lines)
    lines = [line.rstrip() for line in after.splitlines() if line.strip()]
    # A logger may add its own words to the launcher's prefix, on the first line alone. So any start of the headline's
    # prefix may be that of the other lines, and the right one gives the longest report.
    prefix = headline.string[: headline.start()]
    prefixes = {prefix, "", *(prefix[: gap.end()] for gap in re.finditer(r"[ :\]] ?", prefix[:80]))}
    readings = [_take_report(text.rstrip(), _without_prefix(lines, start)) for start in sorted(prefixes)]
    return max(readings, key=len)


def with_report(failure: Failure) -> Failure:
    """If the failure's line starts a report, add the rest of it, and take the severity from what it says."""
    if failure.entry not in ENTRIES:
        return failure
    headline = _HEADLINE.search(failure.evidence.line)
    lines = _read_from(headline, failure.evidence.after) if headline else [failure.evidence.line]
    failure = dataclasses.replace(failure, report="\n".join(map(without_control_characters, lines)))
    if says_context_is_lost(failure.report):
        return dataclasses.replace(failure, entry=BAD_VALUE_THAT_ASSERTED, severity=Severity.FINAL)
    return dataclasses.replace(failure, severity=Severity.ERROR) if was_printed(failure) else failure


def lead(evidence: Evidence) -> Lead | None:
    """Return the lead of the note that starts in the line, if it is one of gpuguard's and has a lead."""
    headline = _NOTE_ON_A_FAULT.search(evidence.line)
    row = headline and _LEAD_ROW.search("\n".join(_read_from(headline, evidence.after)))
    return Lead(" ".join("".join(filter(str.isprintable, word)) for word in row[1].split())) if row else None


def without_closing(report: str) -> str:
    """Return a report's headline and rows."""
    lines = report.split("\n")
    return "\n".join(itertools.takewhile(lambda line: not line.startswith(markers.CLOSING_LINE_STARTS), lines))


def says_context_is_lost(report: str) -> bool:
    return markers.RESTART_NEEDED in " ".join(report.split())


def was_printed(failure: Failure) -> bool:
    """Return True for a report that gpuguard did not raise, but printed as the job ran or added to another error."""
    line = failure.evidence.line
    return bool(failure.report) and "OutOfRangeError" not in line and "NonFiniteError" not in line
