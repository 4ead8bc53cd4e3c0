"""Where each library would put its cache. Worked out without importing the library."""

import functools
import getpass
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path

from .probe import UID

WINDOWS = sys.platform == "win32"
TEMP_VARIABLES = ("TMPDIR", "TEMP", "TMP")


class Nowhere(Exception):
    """The library would find no folder, or a nonsensical one such as ./~ . Carries the reason."""


def installed(*libraries: str) -> bool:
    def found(name: str) -> bool:
        try:
            return bool(sys.modules.get(name) or getattr(importlib.util.find_spec(name), "origin", None))
        except (ImportError, ValueError):
            return False

    return any(map(found, libraries))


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


def _variable(name: str) -> str | None:
    """The libraries take these literally."""
    value = os.environ.get(name)
    if value is not None and (not value.strip() or value.startswith("~")):
        raise Nowhere(f"{name} is {value!r}")
    return value


def _home() -> str:
    if (home := os.path.expanduser("~")).startswith("~"):
        raise Nowhere("there is no home folder")
    return home


def torch_kernel_base() -> str:
    """torch creates its kernel folder only if this exists."""
    if not (base := _variable("TEMP" if WINDOWS else "XDG_CACHE_HOME") or _variable("HOME")):
        raise Nowhere("HOME is not set")
    return base


def torch_kernels() -> list[str]:
    below = "torch/kernels" if _variable("TEMP" if WINDOWS else "XDG_CACHE_HOME") else ".cache/torch/kernels"
    return [os.path.join(torch_kernel_base(), below)]


def user_name() -> str | None:
    try:
        return getpass.getuser()
    except (ImportError, KeyError, OSError):
        return None


def _python_temp() -> str:
    chosen = tempfile.tempdir
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:
        raise Nowhere("no temp folder can be written") from None
    finally:
        tempfile.tempdir = chosen  # asking freezes the answer, and the program may yet set TMPDIR


def inductor() -> list[str]:
    name = re.sub(r'[\\/:*?"<>|]', "_", user_name() or f"uid_{UID}")
    return [os.path.join(_python_temp(), f"torchinductor_{name}")]


def inductor_headers() -> list[str]:
    frozen = getattr(sys.modules.get("torch._inductor.codecache"), "_HEADER_DIR", None)
    return [frozen or os.path.join(inductor()[0], "precompiled_headers")]


def triton() -> list[str]:
    return [os.path.join(_variable("TRITON_HOME") or _home(), ".triton", "cache")]


def triton_assigned() -> str | None:
    """An assignment to triton.knobs.cache.dir beats the variable."""
    knobs = getattr(sys.modules.get("triton.knobs"), "cache", None)
    return vars(knobs).get("dir") if knobs else None


def extension_tag() -> str:
    """Keeps builds for different Pythons and CUDAs apart, as torch does until its variable is set."""
    build = torch_build()
    kind = f"rocm{build['hip']}" if "hip" in build else f"cu{build['cuda']}" if "cuda" in build else "cpu"
    python = f"py{sys.version_info.major}{sys.version_info.minor}{getattr(sys, 'abiflags', '')}"
    return f"{python}_{kind.replace('.', '')}"


def torch_extensions() -> list[str]:
    if WINDOWS:
        base = os.environ.get("LOCALAPPDATA") or os.path.join(_home(), "AppData", "Local")
        return [os.path.join(base, "torch_extensions", "torch_extensions", "Cache", extension_tag())]
    if sys.platform == "darwin":
        base = os.path.join(_home(), "Library", "Caches")
    else:
        base = _variable("XDG_CACHE_HOME") or os.path.join(_home(), ".cache")
    return [os.path.join(base, "torch_extensions", extension_tag())]


def cupy() -> list[str]:
    return [os.path.join(_home(), ".cupy", f"{kind}_cache") for kind in ("kernel", "jitify", "callback")]


def cuda_driver() -> list[str]:
    if WINDOWS:
        return [os.path.join(os.environ.get("APPDATA") or _home(), "NVIDIA", "ComputeCache")]
    return [os.path.join(_home(), ".nv", "ComputeCache")]


def temp() -> list[str]:
    """Python moves on from a full folder to the next, but compilers stay with the first that exists."""
    named = [os.environ.get(name, "") for name in TEMP_VARIABLES]
    first = next((folder for folder in (*named, "/tmp") if os.path.isdir(folder)), None)
    return [first or _python_temp()]
