"""One call that is to be checked, whichever hook it came through."""

from typing import NamedTuple, Protocol

from .._findings import outcomes
from .._findings.out_of_range import CallInfo
from .call_sites import CallSite
from .range_check import Arguments, RangeCheck, Ranges, Shapes

#: The `device` of a call that does not run on CUDA.
NOT_CUDA = -1


class Locator(Protocol):
    """Knows where a check came from. In eager mode that is on the stack; a compiled graph has it written down."""

    #: The operator's name in the dispatcher.
    name: str
    group: str
    #: Whether torch's CUDA kernel asserts on a bad value.
    asserts: bool

    def shapes(self, ranges: Ranges) -> Shapes | None:
        """Return the shapes as the user passed them, or None if torch never reshapes this operator's arrays."""

    def describe(self, check: RangeCheck, args: Arguments) -> tuple[CallInfo, RangeCheck, str]:
        """Return the call, the check with its array as the user passed it, and a list of the call's tensors."""


class Call(NamedTuple):
    locator: Locator
    site: CallSite
    ranges: Ranges
    #: The operator's arguments, for the message.
    args: Arguments
    device: int

    @property
    def outcome_if_raised(self) -> str:
        return outcomes.NOT_RUN if self.device == NOT_CUDA else outcomes.NOT_RUN_ON_GPU
