"""One thing to check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .roles import Role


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
    #: The array's place among the operator's arguments, where a mended copy can take it. None if it is derived.
    argument: int | None = None


Bounds = Sequence[Bound]
