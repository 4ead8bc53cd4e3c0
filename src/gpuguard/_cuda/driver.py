"""The CUDA driver through ctypes. Loading it does not start CUDA; only `cuInit` does."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p

from .._signals import pass_on_signal

RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

#: After one of these, every call in the context fails with it.
_STICKY = (214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911)
_CONTEXT_IS_DESTROYED = 709
_CAPTURE_ERRORS = range(900, 909)


class DriverError(RuntimeError):
    def __init__(self, function: str, code: int) -> None:
        text = c_char_p()
        library().cuGetErrorString(code, byref(text))
        super().__init__(f"{function} returned {code}: {(text.value or b'unknown').decode()}")
        self.code = code
        #: Whether it only repeats what the program did before: a kernel faulted, or it closed its context or broke its
        #: graph capture. torch's next call reports that in its own words.
        self.is_sticky = code in _STICKY or code == _CONTEXT_IS_DESTROYED or code in _CAPTURE_ERRORS


@functools.cache
def library() -> ctypes.CDLL:
    """Return the driver, or raise OSError if there is none. No prototypes are set, so pass pointers as c_void_p."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(function: str, *arguments: object) -> None:
    """Call a function of the driver, and raise DriverError if it fails."""
    code = getattr(library(), function)(*arguments)
    if code:
        raise DriverError(function, code)


def integer(function: str, *arguments: object) -> int:
    """Call a function whose first parameter receives an int, and return that."""
    result = c_int()
    call(function, byref(result), *arguments)
    return result.value


def pointer(function: str, *arguments: object) -> c_void_p:
    """Call a function whose first parameter receives a pointer or a handle, and return that."""
    result = c_void_p()
    call(function, byref(result), *arguments)
    return result


def started() -> bool:
    """Return whether anything in this process has initialised the driver. Asking does not initialise it."""
    try:
        integer("cuDeviceGetCount")
    except (OSError, DriverError) as error:
        pass_on_signal(error)
        return False
    return True


def is_capturing(stream: int) -> bool:
    """Return whether a stream is being captured in a CUDA graph."""
    status = c_int()
    call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return bool(status.value)


def primary_context(device: int) -> c_void_p:
    """Return the context that torch and CuPy use on a device. It is created if need be, and never released."""
    call("cuInit", 0)
    return pointer("cuDevicePrimaryCtxRetain", integer("cuDeviceGet", device))


def foreign_context(device: int) -> c_void_p | None:
    """Return this thread's context if it is on the device but is not the primary one, as a green context is.

    torch then works in that context. Its default stream is not ordered with the primary context's, so a check that
    ran there could read a tensor before torch has written it. Asking creates no context.
    """
    current = c_void_p()
    current_device = c_int()
    if library().cuCtxGetCurrent(byref(current)) or not current or library().cuCtxGetDevice(byref(current_device)):
        return None
    if current_device.value != integer("cuDeviceGet", device):
        return None  # torch switches to the primary context of a tensor's device.
    primary_exists = c_int()
    call("cuDevicePrimaryCtxGetState", current_device, byref(c_int()), byref(primary_exists))
    is_primary = primary_exists.value and primary_context(device).value == current.value
    return None if is_primary else current


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Let this thread sync and allocate without breaking another thread's graph capture."""
    mode_pointer = byref(c_int(RELAXED_CAPTURE))
    swap = library().cuThreadExchangeStreamCaptureMode
    try:
        swap(mode_pointer)  # Ctrl-C can arrive just after this call, but not before it.
        yield
    finally:
        swap(mode_pointer)


@contextlib.contextmanager
def inside(context: c_void_p) -> Iterator[None]:
    """Work in a context, without disturbing this thread's own context or another thread's graph capture."""
    call("cuCtxPushCurrent_v2", context)
    try:
        with relaxed_capture_mode():
            yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))
