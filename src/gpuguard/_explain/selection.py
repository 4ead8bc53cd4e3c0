"""Decides which of a log's failures ended the job."""

import re
from dataclasses import dataclass
from enum import IntEnum

from . import own_reports as reports
from .catalogue.asserts import ASSERT, ASSERTION_LINE
from .catalogue.entry import Entry, Rank
from .error_evidence import Evidence

#: Lines of progress that show that a job went on. One does not: a progress bar is drawn again on the way out.
WENT_ON = 2
#: What launchers, builders and the other ranks raise once a process has died.
_AFTERMATH = re.compile(
    r"ChildFailed|ProcessExited|ProcessRaised|CalledProcess|SignalException|Dist\w+Error|Ray\w+Error|EngineDead"
    r"|BrokenPipe|EOFError|Connection ?(Reset|reset|closed|Refused)|exited unexpectedly|KeyboardInterrupt"
    r"|Socket Timeout|Error (building extension|compiling objects)"
    r"|(?i:\b(worker|engine|rank|peer|child|above)\b)"
)


class Tone(IntEnum):
    """How a line tells of its failure."""

    ASIDE = 0  # as a warning, or as something that is tried again
    MENTIONED = 1
    RAISED = 2
    UNCAUGHT = 3  # with a traceback from the top of the program


@dataclass
class Match:
    entry: Entry
    evidence: Evidence
    place: str = ""
    tone: Tone = Tone.RAISED
    #: Whether it was raised while the error before it was being handled.
    chained: bool = False
    #: gpuguard's own report, if that is what it is.
    report: str = ""
    #: Whether a launcher or another rank then told of a death.
    confirmed: bool = False
    #: Whether it looks uncaught, and yet progress follows. A handler at a script's top level prints the same traceback.
    in_doubt: bool = False

    @property
    def detail(self) -> int:
        """One assert may be told of four times: by torch, by the kernel, and by gpuguard before and after."""
        return 2 + reports.says_context_is_lost(self.report) if self.report else int(self.entry is ASSERTION_LINE)

    @property
    def context_lost(self) -> bool:
        return self.entry.fatal and self.tone >= Tone.RAISED

    @property
    def may_be_an_assert(self) -> bool:
        return self.entry.name == ASSERT.name or (self.entry.late and self.entry.rank is Rank.SYMPTOM)

    @property
    def is_late_finding(self) -> bool:
        """Printed when the GPU reported it, before anyone knew whether the job would survive."""
        return bool(self.report) and self.tone is Tone.MENTIONED


class Verdict:
    """Is told a log's events in their order, and keeps one failure.

    Progress after a failure is not always proof that the job outlived it: Python flushes its standard output
    after the traceback, and other ranks go on for a while.
    """

    def __init__(self) -> None:
        self.best: Match | None = None
        #: The last failure that was set aside.
        self.outlived: Match | None = None
        #: Lines of progress since the best failure, and since the last unknown error.
        self._since_best = self._since_unknown = WENT_ON
        self._unknown = ""

    @property
    def wants_progress(self) -> bool:
        return min(self._since_best, self._since_unknown) < WENT_ON

    @property
    def in_doubt(self) -> bool:
        best = self.best
        unproven = best and best.tone is Tone.UNCAUGHT and not (best.context_lost or best.confirmed)
        return bool(unproven) and self._since_best >= WENT_ON

    def progress(self, lines: int) -> None:
        self._since_best += lines
        self._since_unknown += lines

    def set_aside(self) -> None:
        if self.best:
            self.best.in_doubt = self.in_doubt
            self.best, self.outlived = None, self.best

    def unknown_error(self, line: str, uncaught: bool, chained: bool) -> None:
        aftermath = _AFTERMATH.search(line)
        if not aftermath and (self._since_unknown or not self._unknown):
            self._unknown, self._since_unknown = line, 0
        if not (best := self.best) or best.context_lost:
            return
        best.confirmed |= bool(aftermath and uncaught)
        # An error that was caught and logged is not behind an unrelated one that ended the program.
        follows = best.tone >= Tone.RAISED and (chained or best.entry.printed or not uncaught)
        if not self._since_best and (follows or (aftermath and best.tone >= Tone.MENTIONED)):
            if uncaught and not best.is_late_finding:  # the same death, in other words
                best.tone = Tone.UNCAUGHT
        elif (not aftermath or best.tone is Tone.ASIDE) and (best.tone < Tone.UNCAUGHT or self._since_best >= WENT_ON):
            self.set_aside()

    def failure(self, new: Match) -> None:
        if self._since_unknown < WENT_ON:
            new.evidence.earlier_error = self._unknown
        if new.report and reports.was_tolerated(new.evidence.line):
            self.outlived = new
        elif (old := self.best) and (story := self._one_story(old, new)):
            story.tone, self.best, self._since_best = max(old.tone, new.tone), story, 0
        elif not old or self._beats(new, old):
            self.best, self._since_best = new, 0
        elif not self._since_best and new.tone is Tone.UNCAUGHT:
            old.tone = Tone.UNCAUGHT

    def _one_story(self, old: Match, new: Match) -> Match | None:
        """If both tell of the same failure, the one that says more."""
        at_once = self._since_best < WENT_ON
        if at_once and new.report and new.context_lost and new.detail > old.detail:  # gpuguard's note on that error
            new.entry = new.entry._replace(name=old.entry.name) if old.context_lost else new.entry
            return new
        finding, error = (old, new) if old.is_late_finding else (new, old)
        if finding.is_late_finding and at_once and error.may_be_an_assert:
            if error.report:
                return error
            finding.entry = reports.FATAL_REPORT if error.context_lost else finding.entry
            return finding
        if old.context_lost and new.context_lost and old.entry.name == new.entry.name:
            another_run = old.tone is Tone.UNCAUGHT and not at_once and new.detail
            return new if new.detail > old.detail or another_run else old
        # torch only warns of why CUDA cannot start, and later says that there is no GPU.
        return old if "cuda initialization:" in old.evidence.text and new.entry.name == "no GPU" else None

    def _beats(self, new: Match, old: Match) -> bool:
        went_on = self._since_best >= WENT_ON
        if old.context_lost or old.tone is Tone.UNCAUGHT:
            # Only a new run can follow these.
            real = new.entry.rank is Rank.REAL and new.tone >= Tone.RAISED
            if went_on and real and (old.tone is Tone.UNCAUGHT or not new.entry.fatal):
                return True
            if old.report:
                return False
        elif went_on or (self._since_best and new.tone >= old.tone):
            return True

        def weight(match: Match) -> tuple[int, ...]:
            # An error that was raised on account of the one before it does not outweigh that one.
            uncaught = match.tone is Tone.UNCAUGHT and not (new.chained or old.context_lost)
            rank = match.entry.rank
            return min(match.tone, Tone.RAISED), rank, match.context_lost and rank is Rank.REAL, uncaught

        # Of two different errors that weigh the same, the job outlived the first.
        survivable = old.tone is Tone.RAISED and not (new.chained or old.context_lost or old.entry.printed)
        different = new.entry.rank is Rank.REAL and new.entry.name != old.entry.name
        return weight(new) >= weight(old) if survivable and different else weight(new) > weight(old)

    def end(self) -> Match | None:
        best = self.best
        survivable = best and not best.context_lost and best.tone < Tone.UNCAUGHT
        if best and survivable and self._since_best >= WENT_ON and best.entry.rank is not Rank.WARNING:
            self.set_aside()
        elif best:
            best.in_doubt = self.in_doubt
        return self.best
