"""The answer to `status()`, and its tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._guard import CacheStatus, GuardStatus
from ._settings import GROUP_CONTENTS
from ._text import printable


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return rows of text in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@dataclass(frozen=True, repr=False)
class Status:
    """Each guard, each group of operators and each cache, by name. It prints as tables."""

    __module__ = "gpuguard"

    guards: Mapping[str, GuardStatus]
    caches: Mapping[str, CacheStatus]
    #: "checked", "watched", "waiting" (until the program trains) or "off".
    groups: Mapping[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"groups": {}, **state})  # A Status that 0.2.0 pickled has no groups.

    def __repr__(self) -> str:
        rows_by_header: dict[tuple[str, ...], list[tuple[str, ...]]] = {
            ("guard", "state", "why"): [(name, guard.state, guard.reason) for name, guard in self.guards.items()],
            ("group", "state", "covers"): [(name, state, GROUP_CONTENTS[name]) for name, state in self.groups.items()],
            ("cache", "state", "path", "why"): [
                (name, cache.state, printable(cache.path or "-"), cache.reason) for name, cache in self.caches.items()
            ],
        }
        return "\n\n".join(table([header, *rows]) for header, rows in rows_by_header.items() if rows)
