"""Whether the operating system kills long kernels to keep a display alive. Only ever reads."""

import contextlib
import sys

from . import driver

_KERNEL_EXEC_TIMEOUT = 17
_TDR_KEY = r"System\CurrentControlSet\Control\GraphicsDrivers"
_TDR_DEFAULTS = {"TdrLevel": 3, "TdrDelay": 2, "TdrDdiDelay": 5}


def watched_devices() -> list[int] | None:
    """None if CUDA has not started, since this must not start it."""
    try:
        handles = [driver.integer("cuDeviceGet", n) for n in range(driver.integer("cuDeviceGetCount"))]
        limited = [driver.integer("cuDeviceGetAttribute", _KERNEL_EXEC_TIMEOUT, handle) for handle in handles]
    except (OSError, driver.DriverError):
        return None
    return [device for device, limit in enumerate(limited) if limit]


def tdr_settings() -> dict[str, int]:
    """Windows' timeout detection and recovery. Empty elsewhere."""
    settings: dict[str, int] = {}
    if sys.platform == "win32":
        import winreg

        settings.update(_TDR_DEFAULTS)
        for name in settings:
            with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _TDR_KEY) as key:
                settings[name] = winreg.QueryValueEx(key, name)[0]
    return settings


def describe(devices: list[int] | None) -> str:
    state = "unknown" if devices is None else "off"
    if devices:
        state = "on for " + ", ".join(f"cuda:{device}" for device in devices)
    tdr = ", ".join(f"{name}={value}" for name, value in tdr_settings().items())
    return f"{state} ({tdr})" if tdr else state
