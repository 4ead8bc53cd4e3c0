"""The CUDA driver through ctypes. Loading it does not start CUDA; only `cuInit` does."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p

RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_STICKY = (214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721)
_CAPTURE_ERRORS = range(900, 909)


class DriverError(RuntimeError):
    def __init__(self, call: str, code: int) -> None:
        text = c_char_p()
        library().cuGetErrorString(code, byref(text))
        super().__init__(f"{call} returned {code}: {(text.value or b'unknown').decode()}")
        self.code = code
        #: Whether it only tells of the program's earlier fault, or of a capture that the program had broken.
        self.is_inherited = code in _STICKY or code in _CAPTURE_ERRORS


@functools.cache
def library() -> ctypes.CDLL:
    """Raises OSError where there is no driver. No prototypes are set, so wrap every pointer."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if code := getattr(library(), name)(*arguments):
        raise DriverError(name, code)


def integer(name: str, *arguments: object) -> int:
    """Make a call whose first parameter receives an int."""
    result = c_int()
    call(name, byref(result), *arguments)
    return result.value


def pointer(name: str, *arguments: object) -> c_void_p:
    """Make a call whose first parameter receives a pointer or a handle."""
    result = c_void_p()
    call(name, byref(result), *arguments)
    return result


def started() -> bool:
    """Whether anything in this process has initialised the driver. Asking does not."""
    try:
        integer("cuDeviceGetCount")
    except (OSError, DriverError):
        return False
    return True


def is_capturing(stream: int) -> bool:
    status = c_int()
    call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return bool(status.value)


def primary_context(device: int) -> c_void_p:
    """The context that torch and CuPy use on a device. It is created if need be, and never released."""
    call("cuInit", 0)
    return pointer("cuDevicePrimaryCtxRetain", integer("cuDeviceGet", device))


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """Let this thread wait and allocate without breaking another thread's graph capture."""
    mode = c_int(RELAXED_CAPTURE)
    library().cuThreadExchangeStreamCaptureMode(byref(mode))
    try:
        yield
    finally:
        library().cuThreadExchangeStreamCaptureMode(byref(mode))


@contextlib.contextmanager
def inside(context: c_void_p) -> Iterator[None]:
    """Work in a context, without disturbing this thread's own or another thread's graph capture."""
    call("cuCtxPushCurrent_v2", context)
    try:
        with relaxed():
            yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))
