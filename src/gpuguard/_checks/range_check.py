"""One array, and the values that it may hold."""

from collections.abc import Sequence
from dataclasses import dataclass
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


#: All that one call must satisfy.
Ranges = Sequence[RangeCheck]
#: For each range, its array's shape as the user passed it, or None if torch has not reshaped it since.
Shapes = Sequence[Sequence[int] | None]
#: An operator's positional arguments.
Arguments = Sequence[Any]
