"""Finds which of CuPy's wheels fits this machine. It imports no CuPy, which would create a cache or fail.

A wheel such as cupy-cuda12x needs the libraries of that major version of CUDA, and a driver that is no older.
"""

import contextlib
import glob
import importlib.metadata
import os
import re
from collections.abc import Collection
from pathlib import Path

from .._cuda import driver
from .error_evidence import Evidence

_CUPY = re.compile(r"(amd[-_])?cupy([-_](cuda(?P<major>\d+)[\dx]|rocm[\w.-]{0,20}))?", re.IGNORECASE)
#: CuPy compiles its kernels with NVRTC, so that library stands for the whole toolkit.
_NVRTC = re.compile(r"libnvrtc\.so\.(\d+)|nvrtc64_(\d+)\d_")
_FOLDER_VARIABLES = ("CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX", "LD_LIBRARY_PATH", "PATH")
_LIBRARY_FOLDERS = ("", "lib64", "lib", "bin", "bin/x64", "Library/bin", "../lib64")


def installed() -> dict[str, str]:
    """Return the version of each installed distribution of CuPy."""
    distributions = importlib.metadata.distributions()
    return {found.name: found.version for found in distributions if _CUPY.fullmatch(found.name or "")}


def toolkit_versions() -> list[int]:
    """Return the major versions of the CUDA toolkits that CuPy could load: pip's, conda's and the system's."""
    roots = [root for name in _FOLDER_VARIABLES for root in os.environ.get(name, "").split(os.pathsep) if root]
    folders = [os.path.join(root, folder) for root in (*roots, "/usr/local/cuda") for folder in _LIBRARY_FOLDERS]
    names = [name for folder in folders for name in glob.glob("*nvrtc*", root_dir=folder)]
    with contextlib.suppress(OSError):
        names.append(Path("/etc/ld.so.cache").read_text("latin-1"))
    versions = {int(linux or windows) for linux, windows in _NVRTC.findall(" ".join(names))}
    from_pip = (found for found in importlib.metadata.distributions() if re.search("cuda.nvrtc", found.name or ""))
    versions.update(int(found.version.partition(".")[0]) for found in from_pip)
    return sorted(versions - {0})  # PyPI has a placeholder of that name and version.


def _cuda_of(wheel: str) -> int | None:
    match = _CUPY.fullmatch(wheel)
    return int(match["major"]) if match and match["major"] else None


def problem(wheels: Collection[str], driver_cuda: int | None, toolkits: Collection[int]) -> str | None:
    """Return why the installed wheels cannot work, with the one to install. `driver_cuda` is None without a driver."""
    usable = [version for version in toolkits if driver_cuda is None or version <= driver_cuda]
    wanted = [version for version in map(_cuda_of, wheels) if version]
    best = max([version for version in wanted if version in usable] or usable, default=driver_cuda)
    if len(wheels) > 1:
        reason = "CuPy's distributions overwrite each other's files"
    elif not wanted or wanted[0] in usable or best is None:
        return None
    elif driver_cuda and wanted[0] > driver_cuda:
        reason = f"CuPy's wheel is for CUDA {wanted[0]}, and the driver goes up to CUDA {driver_cuda}"
    else:
        found = f"only those of CUDA {best} were" if usable else "none were"
        reason = f"CuPy's wheel needs the libraries of CUDA {wanted[0]}, and {found} found"
    # From CuPy 14 on, this extra brings CUDA's libraries.
    wheel = f"cupy-cuda{best}x" if usable else f'"cupy-cuda{best}x[ctk]"'
    install = f"`pip install {wheel}`" if best else "install the one for the CUDA that nvidia-smi shows"
    return f"{reason}. Run `pip uninstall {' '.join(wheels)}`, and then {install}."


def right_wheel(evidence: Evidence) -> str:
    """Return the advice on CuPy's wheel, for an error that the wrong one would cause."""
    in_general = "CuPy's wheel must be the one for the machine's CUDA. `gpuguard doctor`, run there, names it."
    if evidence.process is None:
        return in_general
    wheels = installed()
    try:
        driver_cuda = driver.integer("cuDriverGetVersion") // 1000  # This does not start CUDA.
    except (OSError, driver.DriverError):
        driver_cuda = None
    toolkits = toolkit_versions()
    fitting = [wheel for wheel in wheels if _cuda_of(wheel) in toolkits]
    mismatch = problem(wheels, driver_cuda, toolkits)
    if mismatch or not fitting:
        return mismatch or in_general
    return (
        f"The wheel for this machine's CUDA is {fitting[0]}, which is installed. From CuPy 14 on, "
        f'`pip install "{fitting[0]}[ctk]"` adds any libraries of that CUDA that are missing.'
    )
