"""One thing to check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._report.kinds import Role


@dataclass(slots=True)
class Bound:
    #: What the values mean, and how they are tested.
    role: Role
    #: A tensor, or a NumPy array.
    array: Any
    #: The lowest and the highest valid value. They are symbolic while torch.compile traces.
    low: Any
    high: Any
    #: One more valid value.
    ignored: int | None = None


Bounds = Sequence[Bound]
#: Of each array as the user passed it, where torch has reshaped it on the way to the operator.
Shapes = Sequence[Sequence[int] | None]
