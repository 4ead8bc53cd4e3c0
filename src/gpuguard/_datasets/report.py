"""Lays out an audit's report, and the error of `skip_bad`, as a headline and named rows of several lines."""

import textwrap
from collections.abc import Mapping

_NAME_WIDTH = 14
_TEXT_WIDTH = 100


def format_summary(headline: str, rows: Mapping[str, list[str]]) -> str:
    """Return the headline and the rows. A row with no lines is left out."""
    lines = [headline]
    for name, row in rows.items():
        lines += [f"  {'' if number else name:<{_NAME_WIDTH}}{line}" for number, line in enumerate(row)]
    return "\n".join(lines)


def wrap_row(text: str) -> list[str]:
    return textwrap.wrap(text, _TEXT_WIDTH, break_on_hyphens=False)
