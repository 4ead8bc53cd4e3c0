"""What the libraries build their caches' paths from. Worked out without importing them."""

import functools
import getpass
import os
import re
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

WINDOWS = sys.platform == "win32"
TEMP_VARIABLES = ("TMPDIR", "TEMP", "TMP")
# $NAME, ${NAME}, Kubernetes' $(NAME), and on Windows %NAME%.
_REFERENCE = r"\$[A-Za-z_]\w*|\$\{[^}]+\}|\$\([^)]+\)" + r"|%[A-Za-z_]\w*%" * WINDOWS


class Nowhere(Exception):
    """The library would find no folder, or a nonsensical one such as ./~ . Carries the reason."""


def installed(package: str) -> bool:
    """A lone module does not count: many projects have a warp.py."""
    try:
        return bool(sys.modules.get(package) or ((spec := find_spec(package)) and spec.origin and spec.parent))
    except (ImportError, ValueError):
        return False


@functools.cache
def torch_build() -> dict[str, str]:
    """The assignments of torch/version.py: __version__, cuda, hip and so on."""
    try:
        spec = find_spec("torch")
        text = Path((spec and spec.origin) or "").with_name("version.py").read_text()
    except (ImportError, OSError, ValueError):
        return {}
    return dict(re.findall(r"^(\w+)[^=\n]*= ['\"](.*)['\"]$", text, re.MULTILINE))


def torch_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch_build().get("__version__", ""))[:2]))


def references(path: str) -> list[re.Match[str]]:
    """Those that a shell should have expanded. If a folder really has such a name, it holds none."""

    def is_literal(found: re.Match[str]) -> bool:
        rest_of_name = re.split(r"[/\\]", path[found.end() :])[0]
        return os.path.isabs(path) and os.path.isdir(path[: found.end()] + rest_of_name)

    return [found for found in re.finditer(_REFERENCE, path) if not is_literal(found)]


def is_unexpanded(path: str) -> bool:
    return path.startswith("~") or bool(references(path))


def _expand(path: str) -> str:
    """All of it or none: a half-expanded path would hide the mistake."""
    expanded = path
    for _ in range(4):  # a variable's value may refer to others
        for found in reversed(references(expanded)):
            value = os.environ.get(found[0].strip("$%{}()")) or found[0]
            expanded = expanded[: found.start()] + value + expanded[found.end() :]
        if not is_unexpanded(expanded := os.path.expanduser(expanded)):
            return expanded
    return path


def variable(name: str) -> str | None:
    """The libraries take these literally."""
    value = os.environ.get(name)
    if value is not None and (not value.strip() or is_unexpanded(value)):
        raise Nowhere(f"{name} is {value!r}")
    return value


def home() -> str:
    if is_unexpanded(folder := os.path.expanduser("~")):
        raise Nowhere("there is no home folder")
    return folder


def user_cache() -> str:
    if WINDOWS:
        return os.environ.get("LOCALAPPDATA") or os.path.join(home(), "AppData", "Local")
    if sys.platform == "darwin":
        return os.path.join(home(), "Library", "Caches")
    return variable("XDG_CACHE_HOME") or os.path.join(home(), ".cache")


def user_name() -> str | None:
    try:
        return getpass.getuser()
    except (ImportError, KeyError, OSError):
        return None


def python_temp() -> str:
    chosen = tempfile.tempdir
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:
        raise Nowhere("no temp folder can be written") from None
    finally:
        tempfile.tempdir = chosen  # asking freezes the answer, and the program may yet set TMPDIR


def tidy(value: str) -> str:
    """A variable's path as its author meant it. Env files and cmd.exe keep quotes, and expand nothing."""
    bare = value.strip()
    if not bare or WINDOWS or (bare[0] == bare[-1] and bare[0] in "'\""):
        value = bare.replace('"', "") if WINDOWS else bare[1:-1]
    return os.path.normpath(_expand(value)) if value and WINDOWS else _expand(value)
