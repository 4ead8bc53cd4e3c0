"""Gathers the facts about this machine that `doctor` and `selftest` print.

torch and the driver are asked in child processes. On a broken machine either may crash or hang, and the command must
still finish its report.
"""

import ctypes
import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from typing import Any

from .._cuda import driver, watchdog
from .._text import without_secrets

_TIMEOUT_SECONDS = 120

# These are constants of cuda.h.
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_ERROR_STUB_LIBRARY = 34
_ERROR_NO_DEVICE = 100

# The public torch.cuda.get_arch_list() would start the driver, and returns nothing on a machine with no GPU.
_ASK_TORCH = """
import json, torch
flags = torch._C._cuda_getArchFlags() if hasattr(torch._C, "_cuda_getArchFlags") else None
print(json.dumps({"version": torch.__version__, "cuda": torch.version.cuda, "architectures": (flags or "").split()}))
"""
_ASK_DRIVER = f"import json, {__name__} as machine; print(json.dumps(machine._query_driver()))"


def _ask_child(code: str) -> dict[str, Any]:
    """Run code that prints JSON in a new Python, and return that. If it fails, return the reason under `"error"`."""
    # The child must change nothing. The variables keep the driver and gpuguard from creating a cache, and -B keeps
    # Python from writing bytecode. -P keeps it from importing a torch.py in the working folder.
    environment = {**os.environ, "CUDA_CACHE_DISABLE": "1", "GPUGUARD_DISABLE": "1"}
    try:
        child = subprocess.run(
            [sys.executable, "-B", "-P", "-c", code],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {_TIMEOUT_SECONDS} s"}
    try:
        return dict(json.loads(child.stdout.splitlines()[-1]))
    except (IndexError, TypeError, ValueError):
        error_lines = child.stderr.strip().splitlines()
        return {"error": without_secrets(error_lines[-1]) if error_lines else f"exit status {child.returncode}"}


def _query_driver() -> dict[str, Any]:
    """Start the driver in this process, and return what `driver_facts` describes."""
    facts: dict[str, Any] = {"cuda": None, "gpus": [], "capabilities": [], "watched": None}
    try:
        version = driver.integer("cuDriverGetVersion")
        facts["cuda"] = f"{version // 1000}.{version % 1000 // 10}"
        driver.call("cuInit", 0)
        for index in range(driver.integer("cuDeviceGetCount")):
            device = driver.integer("cuDeviceGet", index)
            name = ctypes.create_string_buffer(256)
            driver.call("cuDeviceGetName", name, len(name), device)
            major = driver.integer("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
            minor = driver.integer("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, device)
            facts["gpus"].append(name.value.decode())
            facts["capabilities"].append(f"{major}.{minor}")
        facts["watched"] = watchdog.watched_devices()
    except OSError:
        pass  # No driver is installed.
    except driver.DriverError as error:
        if error.code not in (_ERROR_STUB_LIBRARY, _ERROR_NO_DEVICE):  # These two only mean that there is no GPU.
            facts["error"] = str(error)
    return facts


def own_versions() -> dict[str, str]:
    """Return the versions of gpuguard and of Python."""
    python = f"{platform.python_version()} on {platform.system()}"
    return {"gpuguard": importlib.metadata.version("gpuguard"), "python": python}


def torch_facts() -> dict[str, Any]:
    """Return torch's `version`, its `cuda` version and the GPU `architectures` that it was built for, or an `error`."""
    return _ask_child(_ASK_TORCH)


def driver_facts() -> dict[str, Any]:
    """Return what the driver reports, or an `error`.

    `cuda` is the newest CUDA that it supports. `gpus` and `capabilities` have each GPU's name and compute capability.
    `watched` lists the GPUs that are under a display watchdog.
    """
    return _ask_child(_ASK_DRIVER)


def triton_facts() -> dict[str, str | None] | None:
    """Return the C compiler that Triton would build its launchers with, and the path of Python.h if that is missing.

    Return None without Triton, and on Windows, where Triton brings its own compiler.
    """
    if sys.platform != "linux" or importlib.util.find_spec("triton") is None:
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, compilers)), None)
    # Debian's default scheme, posix_local, names a folder that never holds the header.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = os.path.join(sysconfig.get_path("include", scheme), "Python.h")
    return {"compiler": compiler, "missing_header": None if os.path.isfile(header) else header}


def shared_memory() -> dict[str, int] | None:
    """Return the `size` of /dev/shm and its `free` bytes, or None if there is none or it has no limit."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return {"size": usage.total, "free": usage.free} if usage.total else None
