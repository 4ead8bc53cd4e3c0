"""One error or warning, in a log or in an exception."""

from dataclasses import dataclass, field
from enum import IntEnum, auto

from .._text import printable, without_secrets
from .catalogue.entry import Entry, Kind
from .error_evidence import Evidence


class Severity(IntEnum):
    #: A warning, or a line that only mentions the failure.
    WARNING = auto()
    #: An error that the program may have caught.
    ERROR = auto()
    #: An error with a traceback from the top of the program, a kill, or an error that ends the CUDA context.
    FINAL = auto()


@dataclass
class Failure:
    """If the catalogue does not know it, its entry has only a name and a kind."""

    entry: Entry
    evidence: Evidence
    severity: Severity = Severity.ERROR
    #: Such as "line 12" or "cell 3, line 12".
    location: str = ""
    #: What gpuguard itself printed about it in the log.
    report: str = ""
    #: What was unusual about the latest batches.
    lead: str = ""
    #: Where the first few others of its kind are.
    also_at: list[str] = field(default_factory=list)

    @property
    def known(self) -> bool:
        return self.entry.kind not in (Kind.SECONDARY, Kind.UNKNOWN)

    @property
    def quotation(self) -> str:
        """Its line, fit to be shown."""
        return printable(without_secrets(self.evidence.line.strip()))
