"""The answer to `status()`, and its table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ._guard import CacheStatus, GuardStatus


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@dataclass(frozen=True, repr=False)
class Status:
    """Each guard and each cache, by name. It prints as a table."""

    __module__ = "gpuguard"

    guards: Mapping[str, GuardStatus]
    caches: Mapping[str, CacheStatus]

    def __repr__(self) -> str:
        guards = [(name, guard.state, guard.reason) for name, guard in self.guards.items()]
        caches = [(name, cache.state, cache.path or "-", cache.reason) for name, cache in self.caches.items()]
        tables = [table([("guard", "state", "why"), *guards])]
        if caches:
            tables.append(table([("cache", "state", "path", "why"), *caches]))
        return "\n\n".join(tables)
