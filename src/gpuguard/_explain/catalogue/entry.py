"""One row of the catalogue."""

import re
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from ..error_evidence import Evidence

#: A sentence, or a function that fits one to the evidence. It may hold the placeholders {system_log} and
#: {library_path}, which differ between Windows and Linux.
Text = str | Callable[[Evidence], str]

#: How a line says that its error is CUDA's. The bare word would also fit a host's name or a path.
CUDA = (
    r"\b(cuda|hip|cudnn|cublas|nccl) ?(runtime|driver|api)? ?(error|failure|warning)|cuda_error|\[cuda\]|\bcupy\w*\."
    r"|cuda (runtime|driver|call|initialization)\b|thcudacheck|cudagetdevicecount|\bcuinit\b|cudamalloc"
    r"|\bcu(mem|ctx)[a-z]"
)
#: How torch worded CUDA's "unknown error" until 1.10. CUDA 10.1 changed its number.
OLD_UNKNOWN_ERROR = "(30) : unknown error|(999) : unknown error|error=30 : unknown error|error=999 : unknown error"
#: How a line shows that CUDA failed as it started, so that there was no context to lose.
AT_START_UP = r"cuinit|cudagetdevicecount|thcgeneral\.c"


class Kind(IntEnum):
    """How much a failure explains. Where several occur together, the highest is reported."""

    HARMLESS = 1
    #: The catalogue does not know it, but it is what a launcher, a builder or another rank raises after a failure.
    SECONDARY = 2
    #: Any other error that the catalogue does not know: an exception, a signal or a time limit.
    UNKNOWN = 3
    #: It often only follows from another failure, as NCCL's timeout follows from a rank that died.
    SYMPTOM = 4
    CAUSE = 5


class Entry(NamedTuple):
    """A kind of failure: how to recognise it, and what to say of it."""

    name: str
    #: In lower case, separated by |. A space stands for any white space, since terminals wrap lines.
    #: gpuguard's own reports have none.
    phrases: str
    #: It must hold for CuPy too, unless only torch has this failure.
    cause: Text
    advice: Text
    #: What a program that uses CuPy is told, if `advice` would not fit it.
    cupy_advice: Text = ""
    #: Whether the CUDA context is lost.
    fatal: bool = False
    #: Whether the error may surface at a later line than the one that caused it.
    asynchronous: bool = False
    kind: Kind = Kind.CAUSE
    #: Patterns for the normalized line, which tell this failure from others with the same phrase.
    must_match: str = ""
    must_not_match: str = ""
    #: Whether it is enough that `must_match` fits the path of the file that raised the error.
    or_raised_in: bool = False
    #: Whether a compiler, a library or the system prints it, so that it has no traceback of its own.
    printed: bool = False
    #: Whether every other rank raises it once one has failed, which may be many minutes later.
    between_ranks: bool = False
    #: Whether a value out of range may lie behind it, so that gpuguard's checks could say more in a second run.
    from_a_bad_value: bool = False

    def fits(self, evidence: Evidence) -> bool:
        """Return True if a line that holds one of the phrases is this failure."""
        if self.must_not_match and re.search(self.must_not_match, evidence.text):
            return False
        texts = [evidence.text, *evidence.frames[:1]] if self.or_raised_in else [evidence.text]
        return any(re.search(self.must_match, text) for text in texts)
