"""The guard that applies the fixes of `cupy_fixes`, which are loaded only if the program imports CuPy."""

import sys
from types import ModuleType

from .._guard import Guard, GuardStatus
from .._imports import when_imported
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

    Like the other repairs of caches, this lasts beyond `uninstall()`: CuPy settles on the file name at first use.
    """

    _has_started = False

    def start(self, settings: Settings) -> None:
        if not self._has_started:
            self._has_started = True
            for name in _FIXES:
                when_imported(name, self._patch)

    def _patch(self, module: ModuleType) -> None:
        with self.contain_internal_errors():
            from . import cupy_fixes

            getattr(cupy_fixes, _FIXES[module.__name__])(module)

    def status(self) -> GuardStatus:
        if sys.modules.get("cupy"):
            return GuardStatus("active", "cache files get legal names, and processes may race to write them")
        return GuardStatus("waiting", "cupy has not been imported")
