"""Explains the errors that get through. The catalogue is loaded by the first of them."""

import io
import re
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
    def in_scope(self) -> bool:
        """Whether a `guard()` block is open."""

    @property
    def guards(self) -> Mapping[str, Guard]: ...

    def late_reports(self, context_lost: bool) -> list[tuple[str, bool]]:
        """The findings that may lie behind a late CUDA error, each with whether it surely is the cause."""


class _Process:
    """Filled in when gpuguard is first turned on."""

    session: Session | None = None


this_process = _Process()


def _row(label: str, text: str) -> str:
    # What is there to be pasted stays on one line.
    text = re.sub(r"gpuguard\.\w+\(.*?\)|`.*?`", lambda found: found[0].replace(" ", "\0"), text)
    wrapper = textwrap.TextWrapper(110, f"  {label:<9}", " " * 11, break_on_hyphens=False, break_long_words=False)
    return wrapper.fill(text).replace("\0", " ")


class Explanation(NamedTuple):
    """What a failure means. `fatal` is whether the CUDA context is lost. It prints as gpuguard's note."""

    name: str
    fatal: bool
    cause: str
    advice: str

    def __str__(self) -> str:
        cause, gap, report = self.cause.partition("\n\n")
        return "\n".join([MARK + self.name, _row("cause", cause), _row("advice", self.advice)]) + gap + report


Explanation.__module__ = "gpuguard"


def explain(error_or_text: BaseException | str | bytes) -> Explanation | None:
    """Explain a CUDA error, or the failure that ended a job. Returns None if it knows no failure there.

        if (found := gpuguard.explain(error)) and found.fatal:
            sys.exit(str(found))

    Args:
        error_or_text: An exception, or a log as text or bytes.
    """
    from . import exceptions as errors
    from . import render as words

    if isinstance(error_or_text, BaseException):
        match = errors.match(error_or_text)
    elif isinstance(error_or_text, str | bytes):
        from . import log_files as logs

        data = error_or_text.encode(errors="replace") if isinstance(error_or_text, str) else error_or_text
        match = logs.read(io.BufferedReader(io.BytesIO(data))).best
    else:
        raise TypeError(f"explain takes an exception or a log's text, not {type(error_or_text).__name__}.")
    return words.explanation(match) if match else None
