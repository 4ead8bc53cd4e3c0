"""The functions that numba stores for `cache=True`.

numba uses the first of three folders that it can write: NUMBA_CACHE_DIR, the `__pycache__` beside the source, and the
user's cache folder. Setting the variable would displace every good `__pycache__`, so gpuguard moves only the third.
"""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from .. import paths, probe
from ..cache import Cache

_VARIABLE = "NUMBA_CACHE_DIR"


@functools.cache
def _require_real_write(folder: str) -> None:
    """Raise unless the folder can be written. Only a success is remembered."""
    if problem := probe.write_problem(folder):
        raise OSError(problem)  # numba then tries its next folder.


def _with_real_write(wrapped: Callable[..., None], locator: Any, args: Any, kwargs: Any) -> None:
    """Add to numba's test of a folder. numba 0.68 creates only an empty file, which succeeds even on a full disk."""
    _require_real_write(locator.get_cache_path())
    wrapped(*args, **kwargs)


class Numba(Cache):
    name = "numba"
    variable = _VARIABLE
    packages = ("numba",)
    _moved_to = ""

    def default_folders(self) -> list[str]:
        if self._moved_to:
            return [self._moved_to]
        folder = os.path.join(paths.user_cache(), "numba")
        return [os.path.join(folder, "Cache") if paths.WINDOWS else folder]

    def move(self, path: str) -> None:
        if os.path.abspath(self.configured_folder()) != path:
            os.environ.pop(_VARIABLE, None)  # It names the broken folder, which numba would try first.
        if config := sys.modules.get("numba.core.config"):
            config.reload_config()
        self._moved_to = path
        self.after_import("numba.core.caching", self._redirect)
        self.after_import("numba.cuda.core.caching", self._redirect)

    def _redirect(self, caching: ModuleType) -> None:
        def app_dirs(*args: object, **kwargs: object) -> SimpleNamespace:
            return SimpleNamespace(user_cache_dir=self._moved_to)

        self.patches.replace(caching, "AppDirs", lambda _: app_dirs)
        self.patches.wrap(caching._CacheLocator, "ensure_cache_path", _with_real_write)
