"""The base class that describes a library's cache, and the examination that `install()` and `doctor` share."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from .._guard import CacheStatus, Guard, log
from .._imports import when_imported
from .._patch import Patches
from .._signals import ignoring
from .._stderr import harmlessly
from .._text import printable
from . import paths, probe


def log_repair(message: str) -> None:
    """Log a line at INFO, in such a way that a broken stderr changes nothing for the program."""
    harmlessly(lambda: log.info(message))


class Condition(NamedTuple):
    """What the examination of a cache found."""

    #: The folder that has the problem, or else the cache's first folder. None if the cache has no folder at all.
    path: str | None
    problem: str | None = None
    chosen_by_user: bool = False


class Cache:
    """One library's cache. A subclass must give `name` and `default_folders`, and overrides what else differs."""

    #: Its name in `status()`, and the name of its subfolder in the fallback folder.
    name: str
    #: The environment variable that tells the library where to keep it, if there is one.
    variable = ""
    #: It is in use if one of these packages is installed.
    packages: tuple[str, ...] = ("torch",)
    #: Lower-case pieces of its paths, and of its library's source files. An error that has one starts a search.
    fragments: tuple[str, ...] = ()
    #: The variable, and the value of it, with which the library does without the cache.
    off_switch: tuple[str, str] | None = None
    #: Tests that a fallback folder should pass, the strictest first. If no folder passes any, they are ignored.
    preferences: tuple[Callable[[str], bool], ...] = ()
    #: It holds shared libraries, which cannot be loaded from a file system that is mounted noexec.
    needs_exec = False
    #: Its library cannot open a path that has characters outside ASCII.
    needs_ascii = False
    #: Its library adds files to existing subfolders, so a subfolder of another user's breaks it even if it can be read.
    writes_in_subfolders = True
    #: Importing its library fails unless the folder exists or can be created, even if the cache is switched off.
    created_at_import = False
    #: Its library stores the default folder where the user's choice would be, so a value there proves no choice.
    writes_back_default = False
    #: Its library may settle on the folder for good at any time after CUDA has started, and we cannot see when.
    is_settled_by_cuda = False
    #: Its folder also holds other caches, or other programs' files. So it is never searched, and it moves last.
    shares_folder = False

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        #: The library's functions that `move` has replaced. They are never restored, because a move is permanent.
        self.patches = Patches()
        #: The value of the `caches` setting that selects this cache. It is the name of the file that defines it.
        self.setting = type(self).__module__.rpartition(".")[2]
        self.status = CacheStatus("unchecked", None, "gpuguard was not asked to look at it")

    # Where the cache is.

    def in_use(self) -> bool:
        """Return True if a library that uses this cache is installed."""
        return any(map(paths.is_installed, self.packages))

    def is_switched_off(self) -> bool:
        """Return True if the library has been told to do without the cache."""
        return self.off_switch is not None and self.off_switch in os.environ.items()

    def default_folders(self) -> list[str]:
        """Return the folders that the library uses if none is configured. This may raise `paths.NoUsablePath`."""
        raise NotImplementedError

    def assigned_folder(self) -> str:
        """Return what the program has assigned to a setting of the library that overrides the variable, if anything."""
        return ""

    def configured_folder(self) -> str:
        """Return the folder that the library has been told to use, or an empty string if there is none."""
        return self.assigned_folder() or self.normalize(os.environ.get(self.variable, ""))

    def normalize(self, value: str) -> str:
        """Return a value of the cache's variable as its author meant it."""
        return paths.normalize(value)

    def folders(self) -> tuple[str, ...]:
        """Return the folders where the cache is at present, or none if the library has no usable path."""
        with ignoring(paths.NoUsablePath, OSError):
            return self._absolute_folders()
        return ()

    def _absolute_folders(self) -> tuple[str, ...]:
        configured = self.configured_folder()
        folders = [configured] if configured else self.default_folders()
        return tuple(map(os.path.abspath, folders))

    def is_users_choice(self, folder: str) -> bool:
        """Return True if the user, and not the library, chose this folder."""
        with contextlib.suppress(paths.NoUsablePath):
            if self.writes_back_default and Path(folder).is_relative_to(self.default_folders()[0]):
                return False
        return bool(self.configured_folder())

    # Whether it can work there.

    def examine(self) -> Condition:
        """Test the cache's folders, and return the first problem. This changes nothing."""
        configured = self.configured_folder()
        if paths.is_unexpanded(configured):
            problem = f"{self.variable} gives {printable(repr(configured))}, which cannot be expanded"
            return Condition(None, problem, chosen_by_user=True)
        try:
            folders = self._absolute_folders()
        except (paths.NoUsablePath, OSError) as reason:
            return Condition(None, paths.failure(reason))
        for folder in folders:
            if folder_problem := self.problem_with(folder):
                return Condition(folder, folder_problem, self.is_users_choice(folder))
        return Condition(folders[0], None, bool(configured))

    def problem_with(self, folder: str) -> str | None:
        """Return why this cache could not work in the folder, or None if it could."""
        problem = probe.write_problem(folder, needs_exec=self.needs_exec)
        return problem or probe.ownership_problem(folder, writes_in_subfolders=self.writes_in_subfolders)

    def needs_creating(self, condition: Condition) -> bool:
        """Return True if the folder would work, but is missing, and the library will not create it."""
        return False

    # Repairing it.

    def fix_environment(self) -> list[str]:
        """Normalize the cache's variable, or unset it if it is empty.

        If it then names another path, return the folder that the library has filled so far, such as `./~/cache`.
        """
        value = os.environ.get(self.variable)
        normalized = self.normalize(value or "")
        if value is not None and not normalized:
            del os.environ[self.variable]
            log_repair(f"gpuguard unset {self.variable}, which was {printable(repr(value))}")
        elif value and normalized != value:
            os.environ[self.variable] = normalized
            log_repair(f"gpuguard set {self.variable} to {printable(normalized)}. It was {printable(repr(value))}")
            return [os.path.abspath(value)]
        return []

    def fallback_subfolder(self) -> str:
        """Return the levels that the library needs below this cache's own folder in the fallback, if any."""
        return ""

    def folder_of_entries(self, folder: str, *, is_old: bool) -> str:
        """Return where the library keeps its entries below the cache's old or new folder."""
        return folder

    def move(self, path: str) -> None:
        """Make the library use this folder. Override this if the library reads its variable only at import."""
        if self.variable:
            os.environ[self.variable] = path

    def after_import(self, module_name: str, change: Callable[[ModuleType], None]) -> None:
        """Apply a change to a module at once, or when the program imports it. A failure never fails that import."""

        def apply(module: ModuleType) -> None:
            with self.guard.contain_internal_errors():
                change(module)

        when_imported(module_name, apply)
