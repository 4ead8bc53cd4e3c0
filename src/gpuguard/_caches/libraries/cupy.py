"""CuPy's caches of kernels, of Jitify's headers and of FFT callbacks. One variable puts all three in one folder."""

import os
import sys
from pathlib import Path
from types import ModuleType

from .. import damage, paths, probe
from ..cache import Cache, Condition
from ..damage import Kind, Rule

_VARIABLE = "CUPY_CACHE_DIR"
_SHA1_DIGITS = 40


def _kernel_is_whole(file: Path) -> bool:
    """Return True if a kernel matches the SHA-1 hash that CuPy writes in front of it."""
    import hashlib

    data = file.read_bytes()
    if data.startswith(b"\x7fELF"):  # This is a plain cubin, which CuPy did not write.
        return True
    return data[:_SHA1_DIGITS] == hashlib.sha1(data[_SHA1_DIGITS:], usedforsecurity=False).hexdigest().encode()


def _default_folder(kind: str) -> str:
    return os.path.join(paths.home(), ".cupy", f"{kind}_cache")


class Cupy(Cache):
    name = "cupy"
    variable = _VARIABLE
    packages = ("cupy",)
    fragments = (".cupy", "kernel_cache", "jitify_cache", "cupy/cuda/")
    layout = (
        # CuPy compiles a truncated kernel again, so this damage has no symptoms.
        Rule(r"[0-9a-f]{40}\.cubin", _kernel_is_whole, Kind("truncated kernel")),
        Rule(r"jitify_[^/]+_[0-9a-f]{32,}\.json", damage.json_is_whole, damage.TRUNCATED_HEADERS),
        Rule(r"cupy_callback_[0-9a-f]{32,}\.[^/]*so", damage.library_is_whole, damage.BROKEN_LIBRARY),
    )
    off_switch = ("CUPY_CACHE_IN_MEMORY", "1")
    created_at_import = True

    def default_folders(self) -> list[str]:
        return [_default_folder(kind) for kind in ("kernel", "jitify", "callback")]

    def move(self, path: str) -> None:
        """Also replace the disk backend that CuPy 14.1 and later build at import. A backend of the user's own stays."""
        super().move(path)
        compiler = sys.modules.get("cupy.cuda.compiler")
        backend = getattr(compiler, "_kernel_cache_backend", None)
        if compiler and backend is not None and type(backend) is compiler._DiskKernelCacheBackend:
            compiler._set_kernel_cache_backend(compiler._DiskKernelCacheBackend(path))


class CupyCallbacks(Cache):
    """FFT callbacks are shared libraries. On a noexec mount they move alone, because the kernels work there."""

    name = "cupy_callbacks"
    packages = ("cupy",)
    fragments = ("callback_cache", "cupy_callback")
    needs_exec = True
    shares_folder = True

    def in_use(self) -> bool:
        return sys.platform == "linux" and super().in_use()

    def default_folders(self) -> list[str]:
        return [paths.normalize(os.environ.get(_VARIABLE, "")) or _default_folder("callback")]

    def examine(self) -> Condition:
        """Test only for noexec. Any other problem is the `cupy` cache's too, and is reported and repaired there."""
        for folder in self.folders():
            if not probe.write_problem(folder):
                return Condition(folder, probe.exec_problem(folder))
        return Condition(None)

    def move(self, path: str) -> None:
        def get_cache_dir() -> str:
            return path

        def redirect(callbacks: ModuleType) -> None:
            self.patches.replace(callbacks, "get_cache_dir", lambda _: get_cache_dir)

        self.after_import("cupy.fft._callback", redirect)
