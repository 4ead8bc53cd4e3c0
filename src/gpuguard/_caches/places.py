"""What the libraries build their caches' paths from. Worked out without importing them."""

import functools
import getpass
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path

WINDOWS = sys.platform == "win32"
TEMP_VARIABLES = ("TMPDIR", "TEMP", "TMP")


class Nowhere(Exception):
    """The library would find no folder, or a nonsensical one such as ./~ . Carries the reason."""


def installed(name: str) -> bool:
    try:
        return bool(sys.modules.get(name) or getattr(importlib.util.find_spec(name), "origin", None))
    except (ImportError, ValueError):
        return False


@functools.cache
def torch_build() -> dict[str, str]:
    """The assignments of torch/version.py: __version__, cuda, hip and so on."""
    try:
        spec = importlib.util.find_spec("torch")
        text = Path((spec and spec.origin) or "").with_name("version.py").read_text()
    except (ImportError, OSError, ValueError):
        return {}
    return dict(re.findall(r"^(\w+)[^=\n]*= ['\"](.*)['\"]$", text, re.MULTILINE))


def torch_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch_build().get("__version__", ""))[:2]))


def variable(name: str) -> str | None:
    """The libraries take these literally."""
    value = os.environ.get(name)
    if value is not None and (not value.strip() or value.startswith("~")):
        raise Nowhere(f"{name} is {value!r}")
    return value


def home() -> str:
    if (folder := os.path.expanduser("~")).startswith("~"):
        raise Nowhere("there is no home folder")
    return folder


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
    """A variable's path as its author meant it. Env files and cmd.exe keep quotes, and nothing expands ~."""
    bare = value.strip()
    if not bare or WINDOWS or (bare[0] == bare[-1] and bare[0] in "'\""):
        value = bare.replace('"', "") if WINDOWS else bare[1:-1]
    value = os.path.expanduser(value)
    return os.path.normpath(value) if value and WINDOWS else value
