"""Python's headers, which Triton and torch.compile need at run time."""

import os
import sys
import sysconfig

_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def how_to_install(version: str = _VERSION) -> str:
    return f"Install Python's headers: python{version}-dev on Debian and Ubuntu, python3-devel on Red Hat."


def missing_path() -> str | None:
    """Return the path at which Triton looks for Python.h, or None if the file is there."""
    # Debian's default scheme, posix_local, names a folder that never holds it.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = os.path.join(sysconfig.get_path("include", scheme), "Python.h")
    return None if os.path.isfile(header) else header
