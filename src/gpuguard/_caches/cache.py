"""What every cache is, and the examination that `install()` and `gpuguard doctor` share."""

import os
from collections.abc import Callable
from typing import NamedTuple

from .._guard import CacheStatus, Guard, log
from . import places, probe
from .damage import COMPILED, Rule


class Condition(NamedTuple):
    path: str | None
    problem: str | None = None
    chosen_by_user: bool = False
    folders: tuple[str, ...] = ()  # CuPy has three


class Cache:
    """Each file in libraries/ fills this in. None of them imports its library."""

    #: Its name in `status()` and its folder below the fallback's.
    name: str
    variable: str | None = None
    #: The variables that its default follows, beside HOME and XDG_CACHE_HOME.
    depends_on: tuple[str, ...] = ()
    #: It is in use if one of these is installed.
    packages: tuple[str, ...] = ("torch",)
    #: Lower-case pieces of its paths and of its library's tracebacks, by which an error's text is traced to it.
    fragments: tuple[str, ...] = ()
    #: The first rule that matches a file's name judges it.
    damage: tuple[Rule, ...] = COMPILED
    #: The variable and value that switch the cache off.
    off: tuple[str, str] | None = None
    #: Tests that a fallback should pass if any can, the strictest first.
    wishes: tuple[Callable[[str], bool], ...] = ()
    needs_exec = False
    needs_ascii = False
    writes_inside_entries = True
    #: The library dies at import unless the folder exists or can be made.
    made_at_import = False
    #: It also holds other programs' files and other caches, so it is not searched, and moves last.
    holds_others = False

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.setting = type(self).__module__.rpartition(".")[2]
        self.status = CacheStatus("unchecked", None, "gpuguard was not asked to look at it")

    def in_use(self) -> bool:
        return any(map(places.installed, self.packages))

    def defaults(self) -> list[str]:
        """Its folders when nobody has chosen one. May raise `places.Nowhere`."""
        raise NotImplementedError

    def chosen(self) -> str:
        return places.tidy(os.environ.get(self.variable, "") if self.variable else "")

    def is_users_choice(self, folder: str) -> bool:
        return bool(self.chosen())

    def problem_of(self, folder: str) -> str | None:
        problem = probe.write_problem(folder, needs_exec=self.needs_exec)
        return problem or probe.entry_problem(folder, writes_inside_entries=self.writes_inside_entries)

    def awaits_creation(self, found: Condition) -> bool:
        """Whether the folder would work, but the library will not create it."""
        return False

    def prepare(self) -> None:
        """Repair in place, before the examination."""
        if self.variable and (value := os.environ.get(self.variable)) is not None:
            if not (tidied := places.tidy(value)):
                del os.environ[self.variable]
            elif tidied != value:
                os.environ[self.variable] = tidied
            else:
                return
            log.info("%s was %r, and is now %s", self.variable, value, tidied or "unset")

    def subfolder(self) -> str:
        return ""

    def moved(self, path: str) -> None:
        """What a move takes beyond setting the variable, for a library that reads it only once."""

    def too_late(self) -> bool:
        return False

    def is_switched_off(self) -> bool:
        return self.off is not None and os.environ.get(self.off[0]) == self.off[1]

    def examine(self) -> Condition:
        """Changes nothing."""
        if (chosen := self.chosen()).startswith("~"):
            return Condition(None, f"{self.variable} is {chosen!r}, and that home folder is unknown", True)
        try:
            folders = tuple(map(os.path.abspath, [chosen] if chosen else self.defaults()))
        except (places.Nowhere, OSError) as reason:
            return Condition(None, str(reason))
        for folder in folders:
            if problem := self.problem_of(folder):
                return Condition(folder, problem, self.is_users_choice(folder), folders)
        return Condition(folders[0], None, bool(chosen), folders)
