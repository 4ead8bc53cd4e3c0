"""One guard's row in the session's table, and what a row may ask of the session."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from .._guard import Guard
from .._settings import Settings

AnyGuard = TypeVar("AnyGuard", bound=Guard, covariant=True)
Part = TypeVar("Part")


@dataclass(frozen=True)
class Row(Generic[AnyGuard]):
    #: The guard's name in `status()`.
    name: str
    create: Callable[["Host"], AnyGuard]
    is_wanted: Callable[[Settings], object]
    #: What `status()` says while it is not wanted.
    why_off: str
    #: A module that the program must have imported before the guard can start.
    waits_for: str | None


class Host:
    """The part of the session that a row may use: the settings, the other guards, and what they share."""

    def __init__(self) -> None:
        #: The settings in force, or None while gpuguard is off.
        self.settings: Settings | None = None
        #: Those of them that an argument, a variable or a scope gave.
        self.chosen: dict[str, Any] = {}
        #: Whether a `guard()` block is open.
        self.in_scope = False
        #: What `tolerate` has charged in the innermost scope, or else since the latest `install()`.
        self.charges: set[object] = set()
        #: The guards that have been wanted so far, by name.
        self.guards: dict[str, Guard] = {}
        #: The guards that are stopped for good, by name.
        self._could_not_start: set[str] = set()
        self._parts: dict[object, Any] = {}
        self._lock = threading.RLock()

    def started(self, row: Row[AnyGuard]) -> AnyGuard | None:
        """Return the row's guard if it has ever started."""
        return None if row.name in self._could_not_start else cast("AnyGuard | None", self.guards.get(row.name))

    def active(self, row: Row[AnyGuard]) -> AnyGuard | None:
        """Return the row's guard if it is on."""
        guard = self.started(row)
        return guard if guard and guard.settings else None

    def shared(self, create: Callable[["Host"], Part]) -> Part:
        """Return the one object that `create` makes for this session. Its `after_fork`, if it has one, is called."""
        if create not in self._parts:
            with self._lock:
                if create not in self._parts:  # Another thread may have made it meanwhile.
                    self._parts[create] = create(self)
        return cast(Part, self._parts[create])

    def existing(self, create: Callable[["Host"], Part]) -> Part | None:
        """Return that object only if it has been made."""
        return self._parts.get(create)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        for part in dict.fromkeys([*self._parts.values(), *self.guards.values()]):
            if hasattr(part, "after_fork"):
                part.after_fork()


def row(
    name: str, is_wanted: Callable[[Settings], object], why_off: str, waits_for: str | None = None
) -> Callable[[Callable[[Host], AnyGuard]], Row[AnyGuard]]:
    """Turn the function that builds a guard into its row."""
    return lambda create: Row(name, create, is_wanted, why_off, waits_for)
