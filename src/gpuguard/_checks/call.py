"""A call that is to be checked, with its arrays' valid ranges and its line.

Lines are numbered, so that a result from the GPU can be traced back.
"""

import itertools
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._findings.kinds import ValueKind
from .._findings.out_of_range import CallInfo, OutOfRangeFinding
from .._torch import clock

#: The `device` of a call that does not run on CUDA.
NOT_CUDA = -1
# A program that generates code without end must not grow the registry without end.
_MAX_SITES = 10_000


@dataclass(slots=True)
class RangeCheck:
    kind: ValueKind
    #: A tensor or a NumPy array.
    array: Any
    #: The lowest and the highest valid value. They may be symbolic while torch.compile traces.
    low: Any
    high: Any
    #: One more valid value, such as `ignore_index`.
    ignored: int | None = None
    #: The array's shape as the user passed it, if torch has reshaped it since. Positions are given in this shape.
    shape: Sequence[int] | None = None

    def as_passed(self) -> "RangeCheck":
        return self if self.shape is None else replace(self, array=self.array.reshape(self.shape))


#: All that one call must satisfy.
Ranges = Sequence[RangeCheck]
#: An operator's positional arguments.
Arguments = Sequence[Any]


@dataclass(slots=True)
class CallSite:
    """One line that calls one operator."""

    call: CallInfo
    #: Whether torch's CUDA kernel asserts on a bad value.
    asserts: bool = True
    argument_names: Sequence[str] = ()
    #: The code object whose id is in the site's key. Keeping it alive keeps any other from getting that id.
    code: object = None
    number: int = 0
    calls: int = 0
    #: What `calls` was at its latest finding.
    calls_at_finding: int = 0
    #: For deferred mode: how many backward passes had begun at its latest call, its calls in that step, and those in
    #: the step before that in which it was called.
    step: int = 0
    calls_in_step: int = 0
    calls_in_last_step: int = 0
    #: The number of its latest launch that did not sync, that of the next backward pass if it is known, and whether
    #: gradients were off.
    latest_launch: tuple[int, int | None, bool] = (0, None, False)

    def note_launch(self, launch: int, stream: int, gradients_are_off: bool) -> None:
        """On any stream but the default one, a launch may be captured in a graph, and replayed in a later step."""
        step = clock.backward_passes + 1 if clock.is_running and not stream else None
        self.latest_launch = (launch, step, gradients_are_off)

    def count_finding(self, finding: OutOfRangeFinding, call_number: int = 0) -> OutOfRangeFinding:
        """Return the finding with the calls that passed since the one before it. By default it is the latest call's."""
        previous, self.calls_at_finding = self.calls_at_finding, call_number or self.calls
        return finding._replace(clean_calls=max(0, self.calls_at_finding - 1 - previous), is_first=not previous)


class CallSiteRegistry:
    def __init__(self) -> None:
        self.by_key: dict[Hashable, CallSite] = {}
        #: Number 0 stands for all sites that come after the registry is full.
        self.by_number = {0: CallSite(CallInfo("an operator"))}
        self._numbers = itertools.count(1)

    def add(self, key: Hashable, site: CallSite) -> CallSite:
        """Register a site that is not in `by_key` yet, and return the one to use."""
        if len(self.by_number) >= _MAX_SITES:
            # Its counts are so high that it never seems new, and never seems to have had a clean call.
            site.calls = site.calls_at_finding = sys.maxsize // 2
            return site
        site.number = next(self._numbers)
        self.by_number[site.number] = site
        return self.by_key.setdefault(key, site)


class Call(NamedTuple):
    site: CallSite
    ranges: Ranges
    #: The operator's arguments, for the message. A check in a compiled graph has none.
    args: Arguments
    device: int
