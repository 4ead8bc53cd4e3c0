"""One row of the catalogue."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from ..error_evidence import Evidence

#: A text may ask for {system_log} and {library_path}, which differ between Windows and Linux.
Words = str | Callable[[Evidence], str]

#: How a line says that its error is CUDA's. The bare word would also fit a host's name or a path.
CUDA = (
    r"\b(cuda|hip|cudnn|cublas|nccl) ?(runtime|driver|api)? ?(error|failure|warning)|cuda_error|\[cuda\]|\bcupy\w*\."
    r"|cuda (runtime|driver|call|initialization)\b|thcudacheck|cudagetdevicecount|\bcuinit\b|cudamalloc"
    r"|\bcu(mem|ctx)[a-z]"
)


class Rank(IntEnum):
    WARNING = 1  # does no harm
    SYMPTOM = 2  # may only follow from another failure
    REAL = 3


class Entry(NamedTuple):
    name: str
    #: Phrases in lower case, separated by |. A space stands for any white space, since terminals wrap lines.
    spellings: str
    cause: Words
    advice: Words
    #: Whether the CUDA context is lost.
    fatal: bool = False
    #: Whether the error may surface at a later line than the one that caused it.
    late: bool = False
    rank: Rank = Rank.REAL
    #: Patterns that the line must and must not hold, in lower case and with forward slashes.
    near: str = ""
    unless: str = ""
    #: Whether `near` may also be in the path of the file that raised the error.
    or_raised_in: bool = False
    #: Whether a compiler, a library or the system prints it, so that it has no traceback of its own.
    printed: bool = False
    #: The settings of gpuguard that would say more, where `launch_blocking` is not the first choice.
    rerun: Callable[[Evidence], str] | None = None
