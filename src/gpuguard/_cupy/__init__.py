"""The CuPy guard: repairs its disk caches where they break on Windows and on Windows shares.

Each module is patched when the program imports it. The patches stay, like the other cache repairs:
CuPy freezes the file name at first use.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from .. import _state
from .._settings import Settings
from .._state import GuardStatus

_REFUSED_BY_WINDOWS = re.compile(r'[<>:"/\\|?*\x00-\x1f]')

_hooked = False
_patched: set[str] = set()


class _Standin:
    """A module with one function replaced, for the eyes of one of CuPy's modules alone."""

    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _publish(source: str, destination: str) -> None:
    """Windows cannot replace a file that is open. Whoever wrote it first wrote the same contents."""
    try:
        os.replace(source, destination)
    except PermissionError:
        if not os.path.exists(destination):
            raise
        with contextlib.suppress(OSError):
            os.unlink(source)


def _clean_version(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """A build without git gives "<unknown>", which CuPy 13.0.0 puts in a file name: WinError 123."""
    version = wrapped(*args, **kwargs)
    return _REFUSED_BY_WINDOWS.sub("", version) if isinstance(version, str) else version


def _miss_if_busy(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """Windows refuses to open a file while it is being replaced."""
    try:
        return wrapped(*args, **kwargs)
    except PermissionError:
        return None


def _open_or_miss(path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    try:
        return open(path, mode, *args, **kwargs)
    except PermissionError:
        if mode != "rb" or not str(path).endswith(".cubin"):
            raise
        return open(os.devnull, mode)  # CuPy takes an empty entry for a miss


def _patch_jitify(jitify: Any) -> None:
    # Compiled code looks these up in the module's globals at each use.
    wrapt.wrap_function_wrapper(jitify, "get_build_version", _clean_version)
    if hasattr(getattr(jitify, "cub", None), "get_build_version"):
        cub_version = wrapt.FunctionWrapper(jitify.cub.get_build_version, _clean_version)
        jitify.cub = _Standin(jitify.cub, get_build_version=cub_version)
    jitify.os = _Standin(jitify.os, replace=_publish)


def _patch_compiler(compiler: Any) -> None:
    if hasattr(compiler, "get_cache_dir"):  # before 14.1, which has a backend for this
        compiler.open = _open_or_miss
        compiler.shutil = _Standin(compiler.shutil, move=_publish)  # move falls back to a copy in place


def _patch_backend(backend: Any) -> None:
    wrapt.wrap_function_wrapper(backend, "DiskKernelCacheBackend.load", _miss_if_busy)
    backend.os = _Standin(backend.os, replace=_publish)


def _patch_callbacks(callbacks: Any) -> None:
    callbacks.os = _Standin(callbacks.os, rename=_publish)  # rename onto a file is WinError 183


_PATCHES = {
    "cupy.cuda.jitify": _patch_jitify,
    "cupy.cuda.compiler": _patch_compiler,
    "cupy.cuda._compiler_cache": _patch_backend,
    "cupy.fft._callback": _patch_callbacks,
}


def _on_import(module: ModuleType) -> None:
    if _state.settings and "cupy" in _state.settings.caches and module.__name__ not in _patched:
        _patched.add(module.__name__)
        try:
            _PATCHES[module.__name__](module)
        except Exception as error:  # it would fail the user's import
            _state.fail("cupy", error)


def start(settings: Settings) -> None:
    global _hooked
    for name in _PATCHES:
        if not _hooked:
            wrapt.register_post_import_hook(_on_import, name)
        elif module := sys.modules.get(name):  # imported while the guard was off
            _on_import(module)
    _hooked = True


def stop() -> None:
    """Nothing is undone."""


def status() -> GuardStatus:
    if _patched:
        return GuardStatus("active", "cache file names are cleaned, and races for them tolerated")
    return GuardStatus("waiting", "cupy has not been imported")
