"""Where in a dataset a value came from."""

import enum
from typing import Any, NamedTuple


class Basis(enum.Enum):
    """The evidence on which a sample is named."""

    #: A tensor equals a field of a batch in flight, or a DataLoader says that it was reading the sample.
    EQUAL_TENSOR = enum.auto()
    #: The record shows that no other sample was loaded with the value.
    ONLY_HOLDER = enum.auto()
    #: The value is in the sample's row, if the loop has kept the loader's order.
    ROW = enum.auto()
    #: The sample was delivered at about the right time.
    TIMING = enum.auto()


class Sample(NamedTuple):
    """What the record of batches says of a value's origin. Unless `is_fact`, it is a guess, so read it by `facts`."""

    #: The printable words that name it. Show them by `describe`.
    text: str
    #: The sample's index in the loader's dataset. A stream has none.
    index: int | None = None  # type: ignore[assignment]
    #: Its file.
    source: str | None = None
    #: Equal for the same sample in every epoch, and different for any other.
    identity: object = None
    #: The name or the position of the sample's field that held the value, as `audit` takes it for `key`.
    key: str | int | None = None
    #: What the loop added to the dataset's value on its way to the operator, as in `labels - 1`.
    shift: int = 0
    #: How many batches the same loader had delivered before this one, over all of its epochs.
    earlier_batches: int | None = None
    #: The dataset's own `classes`, if it has them.
    classes: tuple[str, ...] | None = None
    #: Every sample of the batch that holds any of the tensor's bad values, and not only its first. Empty if unknown.
    all_bad: tuple["Sample", ...] = ()
    basis: Basis = Basis.EQUAL_TENSOR
    #: The dataset's class and length, as text.
    dataset: str | None = None
    #: The indices that may be at fault, the likeliest first, unless one sample is certain.
    candidates: tuple[int, ...] | None = None

    @property
    def is_fact(self) -> bool:
        return self.basis in (Basis.EQUAL_TENSOR, Basis.ONLY_HOLDER)

    def describe(self) -> str:
        """Return the message's `sample` row, which is empty if no sample is more likely than the others."""
        return self.text if self.is_fact or not self.text else f"perhaps {self.text}"

    def facts(self) -> dict[str, Any]:
        """Return a `Finding`'s fields `sample`, `source`, `dataset` and `candidates`."""
        if self.is_fact:
            return {"sample": self.index, "source": self.source, "dataset": self.dataset, "candidates": self.candidates}
        candidates = self.candidates or (None if self.index is None else (self.index,))
        return {"sample": None, "source": None, "dataset": self.dataset, "candidates": candidates}
