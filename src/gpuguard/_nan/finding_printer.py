"""Prints findings at once, and their lines when a later forward pass has shown them."""

from .._diagnose.nan.investigation import Result
from .._diagnose.nan.module_tree import ModuleTree
from .._diagnose.nan.origin_finding import with_site
from .._findings.format import print_to_stderr
from .._findings.non_finite import NonFiniteFinding
from .node_sites import SiteRecorder

MOST_FINDINGS = 3
#: A GAN or a mixture of experts does not run the same operations at every step.
_STEPS_TO_AWAIT_LINES = 8

_LINE_FOLLOWS = "gpuguard will print the line once the next forward pass has shown it."
_LAST = f"gpuguard has printed {MOST_FINDINGS} such findings, and prints no more."


class FindingPrinter:
    """It writes to stderr, since a warning could be filtered out, or be turned into an error."""

    def __init__(self, sites: SiteRecorder) -> None:
        self._sites = sites
        self.printed = 0
        self._without_lines: NonFiniteFinding | None = None
        self._steps_left = 0

    @property
    def is_done(self) -> bool:
        return self.printed >= MOST_FINDINGS

    @property
    def awaits_lines(self) -> bool:
        return self._without_lines is not None

    def print(self, result: Result) -> None:
        if self.is_done:
            return
        self.printed += 1
        closing = []
        if result.awaited is not None and self._sites.is_available:
            self._without_lines = result.finding
            self._steps_left = _STEPS_TO_AWAIT_LINES
            self._sites.awaited = result.awaited
            closing.append(_LINE_FOLLOWS)
        if self.is_done:
            closing.append(_LAST)
        print_to_stderr(result.finding.text("\n".join(closing)))

    def print_lines(self, *, last_chance: bool = False) -> None:
        """Print the lines that the last finding lacked, if the forward pass that has just ended has shown them."""
        finding = self._without_lines
        awaited = self._sites.awaited
        if finding is None or awaited is None:
            return
        self._steps_left -= 1
        if not awaited.match() and self._steps_left > 0 and not last_chance:
            return
        self._without_lines = self._sites.awaited = None
        if any(awaited.sites):
            modules = ModuleTree()
            pairs = zip(finding.suspects, awaited.sites, strict=True)
            suspects = tuple(with_site(suspect, site, modules) for suspect, site in pairs)
            print_to_stderr(finding._replace(suspects=suspects).follow_up())
