"""What the explanations and `doctor` both ask of this machine."""

import os
import platform
import sys
import sysconfig

PYTHON_HEADERS = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"


def is_wsl() -> bool:
    return sys.platform == "linux" and "microsoft" in platform.release().lower()


def missing_python_header() -> str | None:
    """Where Triton looks for Python.h, if it is not there."""
    # Debian's default scheme, posix_local, names a folder that never holds it.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = os.path.join(sysconfig.get_path("include", scheme), "Python.h")
    return None if os.path.isfile(header) else header


def expandable_segments() -> str | None:
    """The variable that turns them on, if one does."""
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    return next(
        (name for name in names if "expandable_segments:True" in os.environ.get(name, "").replace(" ", "")), None
    )
