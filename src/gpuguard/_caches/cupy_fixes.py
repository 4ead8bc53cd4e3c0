"""Works around CuPy's bugs with cache files on Windows, and on Windows shares mounted elsewhere."""

import contextlib
import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import IO, Any

import wrapt

from .._patch import Patches
from .._wrappers import FunctionWrapper

_REFUSED_BY_WINDOWS = re.compile(r'[<>:"/\\|?*\x00-\x1f]')


def _replace_in(module: ModuleType, imported: str, **functions: Callable[..., Any]) -> None:
    """Replace functions of an imported module, such as `os`, for one of CuPy's modules alone."""
    # They are attributes of a class, because an assignment to the proxy itself would reach the real module.
    proxy = type("ModuleProxy", (wrapt.ObjectProxy,), {name: staticmethod(each) for name, each in functions.items()})
    Patches().replace(module, imported, proxy)


def _with_legal_characters(wrapped: Callable[..., object], instance: object, args: Any, kwargs: Any) -> object:
    """Return a version in such a form that it can be part of a file name on Windows.

    A CuPy that was built without git has the version `<unknown>`. CuPy 13.0.0 puts that in the name of its header
    cache, which fails with WinError 123: https://github.com/cupy/cupy/issues/8147
    """
    version = wrapped(*args, **kwargs)
    return _REFUSED_BY_WINDOWS.sub("", version) if isinstance(version, str) else version


def _publish(source: str, destination: str) -> None:
    """Give a finished cache file its final name, and accept that another process may have done so first.

    Windows cannot replace a file that another process has open. That file has the same contents as ours, so ours is
    dropped: https://github.com/cupy/cupy/issues/9463
    """
    try:
        os.replace(source, destination)
    except PermissionError:
        if not os.path.exists(destination):
            raise
        with contextlib.suppress(OSError):
            os.unlink(source)


def _miss_if_busy(wrapped: Callable[..., object], instance: object, args: Any, kwargs: Any) -> object:
    """Load a kernel, and take a file that cannot be opened for a cache miss.

    Windows refuses to open a file while another process replaces it: https://github.com/cupy/cupy/issues/10271
    """
    try:
        return wrapped(*args, **kwargs)
    except PermissionError:
        return None


def _open_or_miss(path: str, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
    """Act as `open`, but read a kernel that cannot be opened as an empty file, which CuPy takes for a cache miss."""
    try:
        return open(path, mode, *args, **kwargs)
    except PermissionError:
        if mode != "rb" or not str(path).endswith(".cubin"):
            raise
        return open(os.devnull, mode)


def patch_jitify(jitify: ModuleType) -> None:
    """Fix the header cache. The module is compiled, but it looks these names up in its globals at each use."""
    Patches().wrap(jitify, "get_build_version", _with_legal_characters)
    if hasattr(getattr(jitify, "cub", None), "get_build_version"):  # CUB's version is part of the file name too.
        cub_version = FunctionWrapper(jitify.cub.get_build_version, _with_legal_characters)
        _replace_in(jitify, "cub", get_build_version=cub_version)
    _replace_in(jitify, "os", replace=_publish)


def patch_compiler(compiler: Any) -> None:
    """Fix the kernel cache of CuPy before 14.1, which reads and writes it in the middle of a long function."""
    if hasattr(compiler, "get_cache_dir"):
        Patches().add(compiler, "open", _open_or_miss)  # This global hides the builtin, in that module alone.
        # If shutil.move cannot rename, it copies onto the destination, where another process may read half a file.
        _replace_in(compiler, "shutil", move=_publish)


def patch_backend(backend: ModuleType) -> None:
    """Fix the kernel cache of CuPy 14.1 and later."""
    Patches().wrap(backend.DiskKernelCacheBackend, "load", _miss_if_busy)
    _replace_in(backend, "os", replace=_publish)


def patch_callbacks(callbacks: ModuleType) -> None:
    """Fix the cache of FFT callbacks. On Windows, `os.rename` onto a file that exists fails with WinError 183."""
    _replace_in(callbacks, "os", rename=_publish)
