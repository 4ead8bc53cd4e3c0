"""CuPy's caches of kernels, of Jitify's headers and of FFT callbacks. One variable puts all three in one folder."""

import os
import sys
from types import ModuleType

from .. import paths, probe
from ..cache import Cache, Condition

_VARIABLE = "CUPY_CACHE_DIR"


def _default_folder(kind: str) -> str:
    return os.path.join(paths.home(), ".cupy", f"{kind}_cache")


class Cupy(Cache):
    name = "cupy"
    variable = _VARIABLE
    packages = ("cupy",)
    fragments = (".cupy", "kernel_cache", "jitify_cache", "cupy/cuda/")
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
