"""`gpuguard report`, which merges the findings that a job's ranks have written with `report=FOLDER`."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._findings.finding import Finding
from .._findings.report_file import LONGEST_LINE, UnreadableReport, read_folder
from .._findings.summary import one_line
from .._text import printable

_UNREADABLE = 2
_MOST_LATER_FAILURES = 20


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gpuguard report",
        description="Merge the findings of all ranks: the first failure, and then each bad sample once.",
        epilog=f"Exit status: 0, or {_UNREADABLE} if the folder cannot be read.",
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the folder that the job was given as `report`")
    parser.add_argument("--json", action="store_true", help="print a list of the findings, oldest first")
    options = parser.parse_args(arguments)
    try:
        findings = read_folder(options.folder, _complain)
    except UnreadableReport as error:
        _complain(str(error))
        return _UNREADABLE
    except OSError as error:
        remedy = "Give the folder that the job was given as `report`."
        if isinstance(error, FileNotFoundError):
            remedy = "Check the path. A job that has no finding does not make its folder."
        _complain(f"cannot read {printable(str(error.filename))}: {error.strerror}. {remedy}")
        return _UNREADABLE
    if options.json:
        print(json.dumps([finding.to_dict() for finding in findings], indent=2))
    else:
        print(*_describe_failures(findings), "", *_describe_samples(findings), sep="\n")
    return 0


def _complain(text: str) -> None:
    print(f"gpuguard report: {text}", file=sys.stderr)


def _describe_failures(findings: Sequence[Finding]) -> Iterator[str]:
    failures = [finding for finding in findings if finding.outcome not in ("skipped", "tolerated")]
    if not failures:
        yield "There was no failure."
        return
    first, *later = failures
    yield f"The first failure was {printable(first.outcome)}{_on_rank(first)}:"
    yield from (f"  {printable(line, LONGEST_LINE)}" for line in first.message.split("\n"))
    if later:
        yield "\nLater failures:"
    for finding in later[:_MOST_LATER_FAILURES]:
        yield f"  {printable(finding.outcome)}{_on_rank(finding)}: {one_line(finding)}"
    if len(later) > _MOST_LATER_FAILURES:
        yield f"  and {len(later) - _MOST_LATER_FAILURES:,} more, which --json lists"


def _on_rank(finding: Finding) -> str:
    return "" if finding.rank is None else f" on rank {finding.rank}"


def _describe_samples(findings: Sequence[Finding]) -> Iterator[str]:
    by_dataset: dict[str | None, dict[object, Finding]] = {}
    for finding in findings:
        # A stream's sample has no index, and may have no file either.
        place = (finding.sample, finding.source)
        if place != (None, None) or finding.outcome == "skipped":
            key = (finding.rank, finding.message) if place == (None, None) else place
            by_dataset.setdefault(finding.dataset, {}).setdefault(key, finding)
    if not by_dataset:
        yield "No sample was named."
    for dataset, samples in by_dataset.items():
        noun = "sample" if len(samples) == 1 else "samples"
        yield f"{len(samples):,} bad {noun} in {printable(dataset or 'an unknown dataset')}:"
        for finding in sorted(samples.values(), key=lambda finding: finding.sample or 0):
            yield f"  {one_line(finding)}"
