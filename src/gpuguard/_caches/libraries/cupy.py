"""CuPy's three disk caches, and the guard that repairs them where they break on Windows and on Windows shares."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..._guard import Guard, GuardStatus
from ..._imports import when_imported, wrap
from ..._settings import Settings
from .. import paths as places
from .. import probe
from ..cache import Cache, Condition
from ..damage import BAD_JSON, COMPILED, KERNEL, Rule, json_is_whole

_REFUSED_BY_WINDOWS = re.compile(r'[<>:"/\\|?*\x00-\x1f]')
_VARIABLE = "CUPY_CACHE_DIR"
_SHA1_DIGITS = 40


def _kernel_is_whole(path: Path) -> bool:
    import hashlib

    data = path.read_bytes()
    return data[:_SHA1_DIGITS] == hashlib.sha1(data[_SHA1_DIGITS:], usedforsecurity=False).hexdigest().encode()


def _default(kind: str) -> str:
    return os.path.join(places.home(), ".cupy", f"{kind}_cache")


class Cupy(Cache):
    name, variable, packages = "cupy", _VARIABLE, ("cupy",)
    fragments = (".cupy", "kernel_cache", "jitify_cache", "cupy/cuda/")
    damage = (
        Rule("*.cubin", _kernel_is_whole, KERNEL),  # CuPy takes it for a miss, so it fails nothing
        Rule("jitify_*.json", json_is_whole, "truncated header cache", BAD_JSON),
        *COMPILED,
    )
    off = ("CUPY_CACHE_IN_MEMORY", "1")
    made_at_import = True

    def defaults(self) -> list[str]:
        return [_default(kind) for kind in ("kernel", "jitify", "callback")]

    def move(self, path: str) -> None:
        """CuPy 14.1 and later read the variable at import. A backend of the user's own stays."""
        super().move(path)
        compiler: Any = sys.modules.get("cupy.cuda.compiler")
        backend = getattr(compiler, "_kernel_cache_backend", None)
        if backend is not None and type(backend) is compiler._DiskKernelCacheBackend:
            compiler._set_kernel_cache_backend(type(backend)(path))


class Callbacks(Cache):
    """FFT callbacks are libraries. On a noexec mount they move alone, since the kernels work there."""

    name, packages, fragments = "cupy_callbacks", ("cupy",), ("callback_cache", "cupy_callback")
    needs_exec = holds_others = True

    def in_use(self) -> bool:
        return sys.platform == "linux" and super().in_use()

    def defaults(self) -> list[str]:
        return [places.tidy(os.environ.get(_VARIABLE, "")) or _default("callback")]

    def examine(self) -> Condition:
        """Any other problem moves all of CuPy's caches, so it is reported there."""
        for folder in self.folders():
            if not probe.write_problem(folder):
                return Condition(folder, probe.exec_problem(folder))
        return Condition(None)

    def move(self, path: str) -> None:
        def redirect(callbacks: ModuleType) -> None:
            wrap(callbacks, "get_cache_dir", lambda *_: path)

        self.patch("cupy.fft._callback", redirect)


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
    wrap(jitify, "get_build_version", _clean_version)
    if hasattr(getattr(jitify, "cub", None), "get_build_version"):
        jitify.cub = _Standin(jitify.cub, get_build_version=jitify.cub.get_build_version)
        wrap(jitify.cub, "get_build_version", _clean_version)
    jitify.os = _Standin(jitify.os, replace=_publish)


def _patch_compiler(compiler: Any) -> None:
    if hasattr(compiler, "get_cache_dir"):  # before 14.1, which has a backend for this
        compiler.open = _open_or_miss
        compiler.shutil = _Standin(compiler.shutil, move=_publish)  # move falls back to a copy in place


def _patch_backend(backend: Any) -> None:
    wrap(backend, "DiskKernelCacheBackend.load", _miss_if_busy)
    backend.os = _Standin(backend.os, replace=_publish)


def _patch_callbacks(callbacks: Any) -> None:
    callbacks.os = _Standin(callbacks.os, rename=_publish)  # rename onto a file is WinError 183


_PATCHES = {
    "cupy.cuda.jitify": _patch_jitify,
    "cupy.cuda.compiler": _patch_compiler,
    "cupy.cuda._compiler_cache": _patch_backend,
    "cupy.fft._callback": _patch_callbacks,
}


class CupyGuard(Guard):
    """Patches each module when the program imports it. The patches stay: CuPy freezes the file name at first use."""

    def __init__(self) -> None:
        self._awaited: set[str] = set()
        self._patched = False

    def start(self, settings: Settings) -> None:
        for name in _PATCHES.keys() - self._awaited:
            self._awaited.add(name)
            when_imported(name, self._patch)

    def _patch(self, module: ModuleType) -> None:
        if not self.settings:
            return self._awaited.discard(module.__name__)  # until the next start
        self._patched = True
        try:
            _PATCHES[module.__name__](module)
        except Exception as error:  # it would fail the user's import
            self.fail(error)

    def status(self) -> GuardStatus:
        if self._patched:
            return GuardStatus("active", "cache file names are cleaned, and races for them tolerated")
        return GuardStatus("waiting", "cupy has not been imported")
