"""Explains the errors that get through. The catalogue is loaded by the first of them."""

import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from .._guard import Guard
from .._settings import Settings

MARK = "gpuguard: "


class Session(Protocol):
    """What an explanation needs to know of gpuguard in this process."""

    @property
    def settings(self) -> Settings | None: ...

    @property
    def chosen(self) -> Mapping[str, Any]:
        """The settings that someone gave."""

    @property
    def guards(self) -> Mapping[str, Guard]: ...

    def late_reports(self, context_lost: bool) -> list[tuple[str, bool]]:
        """The findings that may lie behind a late CUDA error, each with whether it surely is the cause."""


class _Process:
    #: Handed down when gpuguard is first turned on.
    session: Session | None = None


this_process = _Process()


class Explanation(NamedTuple):
    """What a failure means. `fatal` is whether the CUDA context is lost. It prints as gpuguard's note."""

    name: str
    fatal: bool
    cause: str
    advice: str

    def __str__(self) -> str:
        rows = (
            textwrap.fill(text, 110, initial_indent=f"  {label:<9}", subsequent_indent=" " * 11, break_on_hyphens=False)
            for label, text in (("cause", self.cause), ("advice", self.advice))
        )
        return "\n".join([MARK + self.name, *rows])


Explanation.__module__ = "gpuguard"


def explain(error_or_text: BaseException | str | bytes) -> Explanation | None:
    """Explain a CUDA error, or the first real failure in a log's text. None if there is none that it knows."""
    from . import reading, words

    if not isinstance(error_or_text, BaseException | str | bytes):
        raise TypeError(f"explain takes an exception or a log's text, not {type(error_or_text).__name__}.")
    is_error = isinstance(error_or_text, BaseException)
    match = reading.match(error_or_text)
    return match and words.explanation(match, in_this_process=is_error)
