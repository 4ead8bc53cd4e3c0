"""The summary that a process prints at exit, and the one line by which it lists a finding."""

from collections.abc import Mapping, Sequence

from .._explain.markers import SUMMARY
from .._text import printable
from .._torch.ranks import rank
from .finding import Finding, Outcome

_MOST_LISTED = 20


def one_line(finding: Finding) -> str:
    """Return the finding's headline, after its sample and its file if those are known."""
    headline = printable(finding.message.partition("\n")[0])
    if finding.kind == "bad_sample":  # Its headline is about the sample.
        return headline
    names = [finding.sample is not None and f"dataset[{finding.sample}]", finding.source and printable(finding.source)]
    sample = ", ".join(name for name in names if name)
    return f"{sample}: {headline}" if sample else headline


def summarise(findings: Sequence[Finding], counts: Mapping[Outcome, int], report_folder: str | None) -> str:
    """Return the first few findings of each outcome. `counts` includes those that the journal has dropped."""
    process = f"rank {rank()}" if rank() else "this process"
    lines = [f"{SUMMARY}{process}: " + ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())]
    for outcome, count in counts.items():
        listed = [finding for finding in findings if finding.outcome == outcome][:_MOST_LISTED]
        lines += [f"  {outcome:<11}{one_line(finding)}" for finding in listed]
        if count > len(listed):
            lines.append(f"  {outcome:<11}and {count - len(listed):,} more")
    if report_folder is not None:
        lines.append(f"  For all ranks together, run: gpuguard report {printable(report_folder)}")
    return "\n".join(lines)
