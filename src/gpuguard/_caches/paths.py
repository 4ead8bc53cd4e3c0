"""Works out what the libraries build their caches' paths from, without importing them."""

import functools
import getpass
import os
import re
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from .._signals import ignoring, pass_on_signal
from .._text import printable

WINDOWS = sys.platform == "win32"
TEMP_VARIABLES = ("TMPDIR", "TEMP", "TMP")

# A reference to a variable is $NAME, ${NAME}, Kubernetes' $(NAME), or on Windows %NAME%.
_POSIX_REFERENCE = r"\$[A-Za-z_]\w*|\$\{[^}]+\}|\$\([^)]+\)"
_REFERENCE = rf"{_POSIX_REFERENCE}|%[A-Za-z_]\w*%" if WINDOWS else _POSIX_REFERENCE
_DEEPEST_NESTING = 4  # A variable's value may refer to other variables, or to itself.


class NoUsablePath(Exception):
    """The library would find no folder, or a nonsensical one such as `./~`. The message gives the reason."""


def failure(error: Exception, what: str = "") -> str:
    """Return an error as the reason why a folder cannot be used. Raise it again if a signal handler raised it."""
    pass_on_signal(error)
    return f"{what} ({getattr(error, 'strerror', error)})" if what else printable(str(error))


def package_folder(package: str) -> str | None:
    """Return the folder of an installed package, or None. A lone module is not one: many projects have a warp.py."""
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return None
    return os.path.dirname(spec.origin) if spec and spec.origin and spec.parent else None


def is_installed(package: str) -> bool:
    """Return True if the package has been imported, or can be."""
    return bool(sys.modules.get(package) or package_folder(package))


@functools.cache
def assigned_strings(package: str, file_name: str) -> dict[str, str]:
    """Return the strings that a file of a package assigns to its globals, such as `__version__`, without running it."""
    folder = package_folder(package)
    text = ""
    with ignoring(OSError, ValueError):
        text = Path(folder, file_name).read_text() if folder else ""
    return dict(re.findall(r"^(\w+)[^=\n]*= ['\"](.*)['\"]$", text, re.MULTILINE))


def version_numbers(version: str) -> tuple[int, ...]:
    """Return the numbers in a version's text, to compare with a tuple such as `(2, 8)`."""
    return tuple(map(int, re.findall(r"\d+", version)))


def torch_build() -> dict[str, str]:
    """Return torch's `__version__`, and its `cuda` or `hip` version if it has one."""
    return assigned_strings("torch", "version.py")


def torch_version() -> tuple[int, ...]:
    """Return torch's major and minor version, or an empty tuple if torch is not installed."""
    return version_numbers(torch_build().get("__version__", ""))[:2]


def _unexpanded_references(path: str) -> list[re.Match[str]]:
    """Return the references to variables that a shell should have expanded.

    A folder may really have a `$` in its name. If such a folder exists, that part of the path is not a reference.
    """

    def names_a_real_folder(reference: re.Match[str]) -> bool:
        rest_of_name = re.split(r"[/\\]", path[reference.end() :])[0]
        return os.path.isabs(path) and os.path.isdir(path[: reference.end()] + rest_of_name)

    return [reference for reference in re.finditer(_REFERENCE, path) if not names_a_real_folder(reference)]


def is_unexpanded(path: str) -> bool:
    """Return True if the path begins with `~` or refers to a variable."""
    return path.startswith("~") or bool(_unexpanded_references(path))


def _expand(path: str) -> str:
    """Expand `~` and all variables. If one cannot be expanded, return the path unchanged, so that the mistake shows."""
    expanded = path
    for _ in range(_DEEPEST_NESTING):
        for reference in reversed(_unexpanded_references(expanded)):
            value = os.environ.get(reference[0].strip("$%{}()")) or reference[0]
            expanded = expanded[: reference.start()] + value + expanded[reference.end() :]
        expanded = os.path.expanduser(expanded)
        if not is_unexpanded(expanded):
            return expanded
    return path


def normalize(value: str) -> str:
    """Return a variable's path as its author meant it.

    Docker's env files and cmd.exe keep the quotes around a value, and expand nothing in it. The libraries would then
    create a folder that is literally named `~` or `$SCRATCH`.
    """
    stripped = value.strip()
    if WINDOWS:
        unquoted = stripped.replace('"', "")
        return os.path.normpath(_expand(unquoted)) if unquoted else ""
    if not stripped:
        return ""
    is_quoted = stripped[0] == stripped[-1] and stripped[0] in "'\""
    return _expand(stripped[1:-1] if is_quoted else value)


def literal_variable(name: str) -> str | None:
    """Return a variable that the libraries take literally. Raise `NoUsablePath` if it is blank or unexpanded."""
    value = os.environ.get(name)
    if value is not None and (not value.strip() or is_unexpanded(value)):
        raise NoUsablePath(f"{name} is {printable(repr(value))}")
    return value


def home() -> str:
    """Return the home folder. Raise `NoUsablePath` if there is none."""
    folder = os.path.expanduser("~")
    if is_unexpanded(folder):
        raise NoUsablePath("there is no home folder")
    return folder


def user_cache() -> str:
    """Return this platform's folder for a user's caches, as the libraries' copies of appdirs choose it."""
    if WINDOWS:
        return os.environ.get("LOCALAPPDATA") or os.path.join(home(), "AppData", "Local")
    if sys.platform == "darwin":
        return os.path.join(home(), "Library", "Caches")
    return literal_variable("XDG_CACHE_HOME") or os.path.join(home(), ".cache")


def user_name() -> str | None:
    """Return the user's name, or None if the uid has no account, as is common in containers."""
    with ignoring(ImportError, KeyError, OSError):
        return getpass.getuser()
    return None


def python_temp() -> str:
    """Return the temp folder that Python would choose. Raise `NoUsablePath` if none can be written."""
    remembered = tempfile.tempdir
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:
        raise NoUsablePath("no temp folder can be written") from None
    finally:
        # gettempdir remembers its answer for good, but the program may still be about to set TMPDIR.
        tempfile.tempdir = remembered
