"""The record of one bad sample. It imports no torch, so a stored audit opens anywhere."""

import dataclasses
from typing import Any

from .._text import printable

_MAX_ERROR_LENGTH = 220


@dataclasses.dataclass(frozen=True)
class BadSample:
    """A sample and what is wrong with it: a label that is out of range, or else an `error`."""

    __module__ = "gpuguard._data.audit"  # Pickles name this path.

    #: The sample's index in the dataset, or its position in a stream.
    sample: int
    #: Its file, if that is a fact.
    source: str | None = None
    #: The first bad label, its position in the sample's labels, and how many of them are bad.
    value: int | None = None
    position: tuple[int, ...] | None = None
    count: int | None = None
    #: What else is wrong, such as the exception that reading the sample raised.
    error: str | None = None
    #: Its own id or key, if it has one.
    id: str | None = None
    #: How its file is shown, which may be a guess.
    _file_text: str | None = dataclasses.field(default=None, repr=False, compare=False)

    def describe(self, name: str) -> str:
        """Return one printable line: the sample's name, its id, its file and what is wrong."""
        if self.id is not None:
            name += f", id {self.id}"
        if self._file_text or self.source:
            name += f", {self._file_text or printable(self.source or '')}"
        return f"{name}: {self.describe_fault()}"

    def describe_fault(self) -> str:
        if self.error:
            return printable(" ".join(self.error.split()), _MAX_ERROR_LENGTH)
        return f"label {self.value}{describe_place(self.position, self.count or 1)}"

    def __str__(self) -> str:
        return self.describe(f"dataset[{self.sample}]")

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        if isinstance(state, list):  # Version 0.2.0 pickled the values alone.
            state = {field.name: value for field, value in zip(dataclasses.fields(self), state, strict=False)}
        vars(self).update(state)


def describe_place(position: tuple[int, ...] | None, count: int) -> str:
    return (f" at {list(position)}" if position else "") + (f", the first of {count:,}" if count > 1 else "")
