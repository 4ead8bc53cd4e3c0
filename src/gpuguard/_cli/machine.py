"""What `doctor` and `selftest` learn of this machine.

torch and the driver are asked in child processes: either may crash or hang, and neither may write a cache.
"""

import ctypes
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from typing import Any

from .._cuda import driver, watchdog
from .._notes import host

_PATIENCE_SECONDS = 120
_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
# get_arch_list() would start the driver, and say nothing without a GPU.
_ASK_TORCH = """
import json, torch
flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
print(json.dumps({"version": torch.__version__, "cuda": torch.version.cuda, "architectures": flags.split()}))
"""
_ASK_DRIVER = f"import json, {__name__} as m; print(json.dumps(m._driver()))"


def _ask(code: str) -> dict[str, Any]:
    environment = {**os.environ, "CUDA_CACHE_DISABLE": "1", "GPUGUARD_DISABLE": "1"}
    try:
        child = subprocess.run(
            [sys.executable, "-BPc", code],
            capture_output=True, text=True, errors="replace", env=environment, timeout=_PATIENCE_SECONDS,
            stdin=subprocess.DEVNULL,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {_PATIENCE_SECONDS} s"}
    try:
        return dict(json.loads(child.stdout.splitlines()[-1]))
    except (IndexError, TypeError, ValueError):
        return {"error": (child.stderr.strip().splitlines() or [f"exit status {child.returncode}"])[-1]}


def _driver() -> dict[str, Any]:
    found: dict[str, Any] = {"cuda": None, "gpus": [], "capabilities": [], "watched": None}
    try:
        number = driver.integer("cuDriverGetVersion")
        found["cuda"] = f"{number // 1000}.{number % 1000 // 10}"
        driver.call("cuInit", 0)
        for index in range(driver.integer("cuDeviceGetCount")):
            name, device = ctypes.create_string_buffer(256), driver.integer("cuDeviceGet", index)
            driver.call("cuDeviceGetName", name, len(name), device)
            major, minor = (driver.integer("cuDeviceGetAttribute", part, device) for part in _CAPABILITY)
            found["gpus"].append(name.value.decode())
            found["capabilities"].append(f"{major}.{minor}")
        found["watched"] = watchdog.watched_devices()
    except OSError:
        pass  # no driver
    except driver.DriverError as error:
        if error.code not in (34, 100):  # a stub library, or no GPU
            found["error"] = str(error)
    return found


def own_versions() -> dict[str, str]:
    python = f"{platform.python_version()} on {platform.system()}"
    return {"gpuguard": importlib.metadata.version("gpuguard"), "python": python}


def torch_facts() -> dict[str, Any]:
    return _ask(_ASK_TORCH)


def driver_facts() -> dict[str, Any]:
    return _ask(_ASK_DRIVER)


def cupy_distributions() -> dict[str, str]:
    """From metadata, since importing CuPy creates its cache."""
    found = ((each.name or "", each) for each in importlib.metadata.distributions())
    pattern = r"(amd[-_])?cupy([-_](cuda\d+x?|rocm.*))?"
    return {name: each.version for name, each in found if re.fullmatch(pattern, name, re.IGNORECASE)}


def triton_facts() -> dict[str, str | None] | None:
    """What Triton would build its launchers with. None without Triton, and on Windows, where it brings its own."""
    if sys.platform != "linux" or importlib.util.find_spec("triton") is None:
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, compilers)), None)
    return {"compiler": compiler, "missing_header": host.missing_python_header()}


def shared_memory() -> dict[str, int] | None:
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return {"size": usage.total, "free": usage.free} if usage.total else None  # 0 means that it has no limit


def file_system(path: str) -> str | None:
    """The type of the file system that holds the path. Linux only."""
    try:
        with open("/proc/self/mounts", errors="surrogateescape") as lines:
            mounts = [line.split()[1:3] for line in lines]
    except OSError:
        return None
    path, kinds = os.path.realpath(path), {point.replace("\\040", " "): kind for point, kind in mounts}
    while path not in kinds and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return kinds.get(path)
