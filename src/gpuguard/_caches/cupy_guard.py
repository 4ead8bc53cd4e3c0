"""The guard that applies the fixes of `cupy_fixes`, which are loaded only if the program imports CuPy."""

from types import ModuleType

from .._guard import Guard, GuardStatus
from .._imports import when_imported
from .._patch import Patches
from .._settings import Settings

#: For each of CuPy's modules, the function that patches it.
_FIXES = {
    "cupy.cuda.jitify": "patch_jitify",
    "cupy.cuda.compiler": "patch_compiler",
    "cupy.cuda._compiler_cache": "patch_backend",
    "cupy.fft._callback": "patch_callbacks",
}


class CupyGuard(Guard):
    """Patches each of CuPy's modules when the program imports it.

    The patches stay after `uninstall()`, like the other repairs of caches: CuPy settles on the file name at first use.
    """

    def __init__(self) -> None:
        self._patches = Patches()
        self._hooked_modules: set[str] = set()
        self._has_seen_cupy = False

    def start(self, settings: Settings) -> None:
        for name in _FIXES.keys() - self._hooked_modules:
            self._hooked_modules.add(name)
            when_imported(name, self._patch)

    def _patch(self, module: ModuleType) -> None:
        if self.settings is None:
            # The guard was turned off before this import. The next start() will patch the module.
            self._hooked_modules.discard(module.__name__)
            return
        self._has_seen_cupy = True
        with self.contain_internal_errors():
            from . import cupy_fixes

            getattr(cupy_fixes, _FIXES[module.__name__])(self._patches, module)

    def status(self) -> GuardStatus:
        if self._has_seen_cupy:
            return GuardStatus("active", "cache files get legal names, and processes may race to write them")
        return GuardStatus("waiting", "cupy has not been imported")
