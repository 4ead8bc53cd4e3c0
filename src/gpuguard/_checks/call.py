"""One call that is to be checked, whichever hook it came through."""

from typing import NamedTuple

from .call_sites import CallSite
from .range_check import Arguments, Ranges

#: The `device` of a call that does not run on CUDA.
NOT_CUDA = -1


class Call(NamedTuple):
    site: CallSite
    ranges: Ranges
    #: The operator's arguments, for the message. A check in a compiled graph has none.
    args: Arguments
    device: int
