"""Facts about this machine that both the notes and `gpuguard doctor` use."""

import os
import platform
import sys
import sysconfig

PYTHON_HEADERS = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"


def is_wsl() -> bool:
    return sys.platform == "linux" and "microsoft" in platform.release().lower()


def missing_python_header() -> str | None:
    """Return the path at which Triton looks for Python.h, or None if the file is there."""
    # Debian's default scheme, posix_local, names a folder that never holds it.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = os.path.join(sysconfig.get_path("include", scheme), "Python.h")
    return None if os.path.isfile(header) else header
