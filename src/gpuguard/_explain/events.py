"""What the lines of a log tell of: a failure, the lead on an assert, or progress."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from .catalogue.entry import Entry, Kind
from .error_evidence import Evidence

#: One step does not show that a job went on, because a progress bar is drawn once more as the program exits.
STEPS_THAT_PROVE_LIFE = 2


class Severity(IntEnum):
    #: A warning, or a line that only mentions the failure.
    WARNING = auto()
    #: An error that the program may have caught.
    ERROR = auto()
    #: An error with a traceback from the top of the program, or one that ends the CUDA context.
    FINAL = auto()


@dataclass
class Failure:
    """An error or a warning. If the catalogue does not know it, its entry has only a name and a kind."""

    entry: Entry
    evidence: Evidence
    severity: Severity = Severity.ERROR
    #: Such as "line 12" or "cell 3, line 12".
    location: str = ""
    #: Whether it was raised while the error before it was being handled.
    chained: bool = False
    #: The whole of gpuguard's own report, if the line starts one.
    report: str = ""

    @property
    def known(self) -> bool:
        return self.entry.kind not in (Kind.SECONDARY, Kind.UNKNOWN)

    @property
    def uncaught(self) -> bool:
        """Whether it ended the program. An error that ends the CUDA context counts, even if a handler caught it."""
        return self.severity is Severity.FINAL

    @property
    def context_lost(self) -> bool:
        return self.entry.fatal and self.uncaught


@dataclass
class Lead:
    """The `lead` row of gpuguard's note on an assert."""

    text: str


class Progress(Enum):
    STEP = auto()
    RETRY = auto()
    FINISHED = auto()


Event = Failure | Lead | Progress
