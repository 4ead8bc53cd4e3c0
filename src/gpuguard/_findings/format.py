"""Lays out a finding as a headline, named rows and closing sentences. `gpuguard explain` reads this shape back.

A new kind of finding is one class that passes its own headline and rows to `format_message`. It shows values one at a
time, since token ids are people's text. It never says "CUDA error" or "out of memory", since some trainers catch errors
by those words.
"""

import re
import textwrap
from collections.abc import Mapping

_WIDTH = 110
_LABEL_WIDTH = 9
#: The rows that hold sentences. Any other stays on one line, so that a path or a shape can be copied.
_WRAPPED_ROWS = ("hint", "origin")


def _wrap(text: str) -> list[str]:
    """Break text into lines. A call such as `audit(dataset, 19)` stays whole, so that it can be pasted."""
    glued = re.sub(r"\w\(.*?\)", lambda call: call[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(glued, _WIDTH, break_on_hyphens=False, break_long_words=False)
    return [line.replace("\0", " ") for line in lines]


def format_message(headline: str, rows: Mapping[str, str | None], closing: str | None = None) -> str:
    """Return a finding's message. Rows that are empty are left out."""
    lines = [headline]
    for label, text in rows.items():
        if text:
            first, *rest = _wrap(text) if label in _WRAPPED_ROWS else [text]
            lines.append(f"  {label:<{_LABEL_WIDTH}}{first}")
            lines += [f"  {'':<{_LABEL_WIDTH}}{line}" for line in rest]
    if closing:
        lines.append(closing)
    return "\n".join(lines)
