"""One array, and the values that it may hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._findings.kinds import ValueKind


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
