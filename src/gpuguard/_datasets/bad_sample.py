"""The record of one bad sample. It imports no torch, so a stored audit opens anywhere."""

import dataclasses
from typing import Any, Self

from .._text import printable

_MAX_ERROR_LENGTH = 220


@dataclasses.dataclass(frozen=True)
class BadSample:
    """A sample and what is wrong with it: a label that is out of range, or else an `error`."""

    __module__ = "gpuguard._data.audit"  # Pickles name this path.

    #: The sample's index in the dataset.
    sample: int
    #: Its file, if the dataset tells.
    source: str | None = None
    #: The first bad label, its position in the sample's labels, and how many of them are bad.
    value: int | None = None
    position: tuple[int, ...] | None = None
    count: int | None = None
    #: What else is wrong, such as the exception that reading the sample raised.
    error: str | None = None

    def with_file(self, path: str, text: str) -> Self:
        """Return a copy whose `source` is `path`, and which prints that file as `text`."""
        copy = dataclasses.replace(self, source=path)
        vars(copy)["_file_text"] = text
        return copy

    def describe(self, name: str) -> str:
        """Return one printable line: the sample's name, its file and what is wrong."""
        if self.source:
            name += f", {vars(self).get('_file_text') or printable(self.source)}"
        if self.error:
            return f"{name}: {printable(' '.join(self.error.split()), _MAX_ERROR_LENGTH)}"
        position = f" at {list(self.position)}" if self.position else ""
        others = f", the first of {self.count:,}" if self.count != 1 else ""
        return f"{name}: label {self.value}{position}{others}"

    def __str__(self) -> str:
        return self.describe(f"dataset[{self.sample}]")

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        if isinstance(state, list):  # Version 0.2.0 pickled the values alone.
            state = {field.name: value for field, value in zip(dataclasses.fields(self), state, strict=True)}
        vars(self).update(state)
