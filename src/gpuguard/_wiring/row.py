"""One guard's row in the session's table, and what a row may ask of the session."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from .._guard import Guard
from .._settings import Settings

if TYPE_CHECKING:
    from .._torch.engine import SharedEngine
    from .._torch.hooks import Hooks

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


class Host(Protocol):
    """The session, as a row sees it."""

    #: The settings in force, or None while gpuguard is off.
    settings: Settings | None

    @property
    def chosen(self) -> Mapping[str, Any]:
        """The settings that an argument, a variable or a scope gave."""

    @property
    def in_scope(self) -> bool:
        """Whether a `guard()` block is open."""

    @property
    def guards(self) -> Mapping[str, Guard]:
        """The guards that have been wanted so far, by name."""

    @property
    def scope_state(self) -> dict[object, Any]:
        """A place for what lasts as long as the innermost scope, or else until the next `install()`."""

    def started(self, row: Row[AnyGuard]) -> AnyGuard | None:
        """Return the row's guard if it has ever started."""

    def active(self, row: Row[AnyGuard]) -> AnyGuard | None:
        """Return the row's guard if it is on."""

    def could_not_start(self, row: Row[Guard]) -> bool: ...

    def shared(self, create: Callable[["Host"], Part]) -> Part:
        """Return the one object that `create` makes for this session. Its `after_fork`, if it has one, is called."""

    def existing(self, create: Callable[["Host"], Part]) -> Part | None:
        """Return that object only if it has been made."""


def row(
    name: str, is_wanted: Callable[[Settings], object], why_off: str, waits_for: str | None = None
) -> Callable[[Callable[[Host], AnyGuard]], Row[AnyGuard]]:
    """Turn the function that builds a guard into its row."""
    return lambda create: Row(name, create, is_wanted, why_off, waits_for)


def engine(host: Host) -> "SharedEngine":
    from .._torch.engine import SharedEngine

    return SharedEngine()


def hooks(host: Host) -> "Hooks":
    from .._torch.hooks import Hooks

    return Hooks()
