"""Reads gpuguard's own reports back from a log, whatever was put before each of their lines."""

import re

from .catalogue.asserts import ASSERT
from .catalogue.entry import Entry

_TOLERATED = r"gpuguard tolerated bad targets \(\d+ of \d+\): "
_START = rf"(?:gpuguard\.)?outofrangeerror(?:: |\(['\"])|gpuguard: |{_TOLERATED}"
_FIRST_LINE = re.compile(rf"({_START})(?P<text>[^\s:]+(?: [^\s:]+)? got .*)", re.IGNORECASE)
_ROW = re.compile(r"  (?=[a-z ]{9}\S)[a-z]+ +\S| {11}\S")
_ANOTHER = "gpuguard also found: "
#: How the lines after the rows start, in this release and in earlier ones.
_OUTCOME = re.compile(
    "The operation (was not run|ran)|This is reported late|Something else probably|Discard that batch"
    f"|It was not tolerated|Restart needed|{_ANOTHER}"
)
_MOST_WRAPPED = 2  # lines that a terminal may have broken off one of the report's
_SHORTEST_WRAPPED = 60  # a terminal of 80 columns breaks no line that is shorter
#: A launcher's label for a rank, as against a time, which changes from one line to the next.
_RANK = re.compile(r"(?:rank|default|pid=)\W?(\d+)|^ *(\d+): ", re.IGNORECASE)

REPORT = Entry(
    "bad value",
    "outofrangeerror|gpuguard:|gpuguard tolerated",
    "gpuguard found a value out of range. Its report follows.",
    "Correct the value at its source. The report gives its position and your line.",
    near=rf"({_START})[^\s:]+( [^\s:]+)? got ",
)
#: For a report whose operator ran and asserted.
FATAL_REPORT = REPORT._replace(
    name=ASSERT.name,
    cause="An operator was given a value out of range, and gpuguard recorded it. Its report follows.",
    fatal=True,
    late=True,
)


def _unprefixed(lines: list[str], prefix: str) -> list[str]:
    """Without the lines of other ranks. A prefix that only the first line has, as a logger's, is no obstacle."""
    same_form = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", prefix))))
    own = []
    for line in lines:
        if not (found := same_form.match(line)):
            own.append(line)
        elif _RANK.findall(found[0]) == _RANK.findall(prefix):
            own.append(line[found.end() :])
    return own


def _report(first: str, lines: list[str]) -> list[str]:
    report, unsure, in_rows = [first], list[str](), True
    for line in lines:
        previous = (unsure or report)[-1]
        if _FIRST_LINE.search(line):
            break
        if outcome := _OUTCOME.match(line):
            in_rows = line.startswith(_ANOTHER)
        if outcome or (_ROW.match(line) if in_rows else not previous.endswith(".")):
            report, unsure = [*report, *unsure, line], []
        elif in_rows and len(previous) >= _SHORTEST_WRAPPED and len(unsure) < _MOST_WRAPPED:
            unsure.append(line)  # it belongs to the row above only if more of the report follows
        else:
            break
    return report


def read(line: str, after: str) -> str:
    """The report that starts in this line."""
    if not (found := _FIRST_LINE.search(line)):
        return line
    if "\\n  " in found["text"]:  # a repr, or a log in JSON
        text = re.sub(r"""['"][)},][^\\]*$""", "", found["text"] + after.partition("\n")[0])
        first, *lines = (
            text.replace("\\\\", "\0").replace("\\n", "\n").replace("\\", "").replace("\0", "\\").split("\n")
        )
        return "\n".join(_report(first, lines))
    lines = [each.rstrip() for each in after.splitlines()[1:] if each.strip()]
    prefix = line[: found.start()]
    # A logger may put its own words after the launcher's prefix, on the first line alone.
    prefixes = {prefix, "", *(prefix[: space.end()] for space in re.finditer(r"[ :\]] ?", prefix[:80]))}
    readings = (_report(found["text"].rstrip(), _unprefixed(lines, each)) for each in sorted(prefixes))
    longest: list[str] = max(readings, key=len)
    return "\n".join(longest)


def says_context_is_lost(report: str) -> bool:
    return "Restart needed" in " ".join(report.split())


def was_tolerated(line: str) -> bool:
    return bool(re.search(_TOLERATED, line))
