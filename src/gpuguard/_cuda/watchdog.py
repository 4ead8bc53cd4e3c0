"""Reads whether the operating system kills long kernels to keep a display alive. It changes nothing."""

import contextlib
import sys

from . import driver

_KERNEL_EXEC_TIMEOUT = 17  # CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT
_TDR_KEY = r"System\CurrentControlSet\Control\GraphicsDrivers"
_TDR_DEFAULTS = {"TdrLevel": 3, "TdrDelay": 2, "TdrDdiDelay": 5}


def watched_devices() -> list[int] | None:
    """Return the devices whose kernels have a time limit, or None if CUDA has not started. It does not start CUDA."""
    try:
        handles = [driver.integer("cuDeviceGet", device) for device in range(driver.integer("cuDeviceGetCount"))]
        has_limit = [driver.integer("cuDeviceGetAttribute", _KERNEL_EXEC_TIMEOUT, handle) for handle in handles]
    except (OSError, driver.DriverError):
        return None
    return [device for device, is_limited in enumerate(has_limit) if is_limited]


def tdr_settings() -> dict[str, int]:
    """Return the registry values of Windows' timeout detection and recovery. Other systems have none."""
    settings: dict[str, int] = {}
    if sys.platform == "win32":
        import winreg

        settings.update(_TDR_DEFAULTS)
        for name in settings:
            with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _TDR_KEY) as key:
                settings[name] = winreg.QueryValueEx(key, name)[0]
    return settings


def describe(devices: list[int] | None) -> str:
    """Return the result of `watched_devices` in words, with Windows' settings."""
    state = "unknown" if devices is None else "off"
    if devices:
        state = "on for " + ", ".join(f"cuda:{device}" for device in devices)
    tdr = ", ".join(f"{name}={value}" for name, value in tdr_settings().items())
    return f"{state} ({tdr})" if tdr else state
