"""What numba keeps for `cache=True`.

numba takes the first that it can write of NUMBA_CACHE_DIR, the `__pycache__` beside the source, and the user's cache
folder. Setting the variable would displace every good `__pycache__`, so gpuguard replaces only the last resort.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..._imports import wrap
from .. import paths as places
from .. import probe
from ..cache import Cache
from ..damage import KERNEL, Rule

_VARIABLE = "NUMBA_CACHE_DIR"
_BAD_PICKLE = ("eoferror", "unpicklingerror")


def _pickle_is_whole(path: Path) -> bool:
    """Loading it would run code. A pickle ends with a full stop."""
    return path.read_bytes().endswith(b".")


class Numba(Cache):
    name, variable, packages = "numba", _VARIABLE, ("numba",)
    fragments = (".cache/numba", "numba/core/caching.py", "numba/cuda/core/caching.py")
    damage = (Rule("*.nb[ic]", _pickle_is_whole, KERNEL, _BAD_PICKLE),)
    _last_resort = ""

    def defaults(self) -> list[str]:
        return [self._last_resort or os.path.join(places.user_cache(), "numba", "Cache" * places.WINDOWS)]

    def owns(self, file: Path) -> bool:
        return file.suffix in (".nbi", ".nbc")

    def move(self, path: str) -> None:
        if os.path.abspath(self.chosen()) != path:
            os.environ.pop(_VARIABLE, None)
        if config := sys.modules.get("numba.core.config"):
            config.reload_config()
        hooked, self._last_resort = self._last_resort, path
        for module in () if hooked else ("numba.core.caching", "numba.cuda.core.caching"):
            self.patch(module, self._redirect)

    def _redirect(self, caching: Any) -> None:
        writable = set()

        def ensure_cache_path(wrapped: Any, locator: Any, args: Any, kwargs: Any) -> Any:
            """numba 0.68 tries only an empty file, which a full disk accepts."""
            if (folder := locator.get_cache_path()) not in writable:
                if problem := probe.write_problem(folder):
                    raise OSError(problem)
                writable.add(folder)
            return wrapped(*args, **kwargs)

        wrap(caching, "AppDirs", lambda *_: SimpleNamespace(user_cache_dir=self._last_resort))
        wrap(caching, "_CacheLocator.ensure_cache_path", ensure_cache_path)
