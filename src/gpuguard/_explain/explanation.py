"""The answer of `gpuguard.explain`, and how it prints."""

import re
import textwrap
from typing import NamedTuple

from .markers import PREFIX

_WIDTH = 110
_CODE = re.compile(r"gpuguard\.\w+\(.*?\)|`.*?`")


def _row(label: str, text: str) -> str:
    """Return a labelled and wrapped row. Code is never split over two lines, so that it can be pasted."""
    text = _CODE.sub(lambda code: code[0].replace(" ", "\0"), text)
    wrapper = textwrap.TextWrapper(_WIDTH, f"  {label:<9}", " " * 11, break_on_hyphens=False, break_long_words=False)
    return wrapper.fill(text).replace("\0", " ")


class Explanation(NamedTuple):
    """What a failure means. It prints as the note that gpuguard adds to an error.

    Attributes:
        name: A short name for the kind of failure, such as "device-side assert".
        fatal: Whether the CUDA context is lost, so that the process must restart.
        cause: What happened. A second line holds the lead on an assert, if there is one. A report of gpuguard's own
            follows after an empty line.
        advice: What to do next.
    """

    name: str
    fatal: bool
    cause: str
    advice: str

    def __str__(self) -> str:
        summary, empty_line, report = self.cause.partition("\n\n")
        cause, _, lead = summary.partition("\n")
        rows = {"cause": cause, "lead": lead, "advice": self.advice}
        lines = [PREFIX + self.name, *(_row(label, text) for label, text in rows.items() if text)]
        return "\n".join(lines) + empty_line + report


Explanation.__module__ = "gpuguard"
