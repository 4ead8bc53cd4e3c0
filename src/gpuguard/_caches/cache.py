"""What every cache is, and the examination that `install()` and `gpuguard doctor` share."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .._guard import CacheStatus, Guard, log
from .._imports import when_imported
from . import paths as places
from . import probe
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
    #: The library records its default where the user's choice would be.
    writes_back_default = False
    #: Its errors come from C++ and name neither a file nor the library.
    fails_namelessly = False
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
        return self.tidy(os.environ.get(self.variable, "") if self.variable else "")

    def folders(self) -> tuple[str, ...]:
        """Where it is now. Empty if nowhere."""
        with contextlib.suppress(places.Nowhere, OSError):
            return self._folders()
        return ()

    def _folders(self) -> tuple[str, ...]:
        return tuple(map(os.path.abspath, [chosen] if (chosen := self.chosen()) else self.defaults()))

    def owns(self, file: Path) -> bool:
        return any(map(file.is_relative_to, self.folders()))

    def is_users_choice(self, folder: str) -> bool:
        with contextlib.suppress(places.Nowhere):
            if self.writes_back_default and Path(folder).is_relative_to(self.defaults()[0]):
                return False
        return bool(self.chosen())

    def problem_of(self, folder: str) -> str | None:
        problem = probe.write_problem(folder, needs_exec=self.needs_exec)
        return problem or probe.entry_problem(folder, writes_inside_entries=self.writes_inside_entries)

    def awaits_creation(self, found: Condition) -> bool:
        """Whether the folder would work, but the library will not create it."""
        return False

    def tidy(self, value: str) -> str:
        return places.tidy(value)

    def prepare(self) -> bool:
        """Repair in place, before the examination. Returns whether the variable now names another path."""
        value = os.environ.get(self.variable or "")
        if not self.variable or value is None or ((tidied := self.tidy(value)) and tidied == value):
            return False
        if tidied:
            os.environ[self.variable] = tidied
        else:
            del os.environ[self.variable]
        log.info("%s was %r, and is now %s", self.variable, value, tidied or "unset")
        return bool(tidied)

    def subfolder(self) -> str:
        return ""

    def move(self, path: str) -> None:
        """A library that reads its variable only once needs more, if it is imported already."""
        if self.variable:
            os.environ[self.variable] = path

    def patch(self, module: str, change: Callable[[Any], None]) -> None:
        """Change a module now, or when the program imports it."""

        def harmlessly(imported: Any) -> None:
            try:
                change(imported)
            except Exception as error:  # it would fail the user's import
                self.guard.fail(error, f"The {self.name} cache could not be moved in this version of {module}.")

        when_imported(module, harmlessly)

    def too_late(self) -> bool:
        return False

    def is_switched_off(self) -> bool:
        return self.off is not None and os.environ.get(self.off[0]) == self.off[1]

    def examine(self) -> Condition:
        """Changes nothing."""
        if places.is_unexpanded(chosen := self.chosen()):
            return Condition(None, f"{self.variable} gives {chosen!r}, which cannot be expanded", True)
        try:
            folders = self._folders()
        except (places.Nowhere, OSError) as reason:
            return Condition(None, str(reason))
        for folder in folders:
            if problem := self.problem_of(folder):
                return Condition(folder, problem, self.is_users_choice(folder), folders)
        return Condition(folders[0], None, bool(chosen), folders)
