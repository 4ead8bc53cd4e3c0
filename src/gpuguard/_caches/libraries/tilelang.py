"""TileLang's kernels. Its variable is a list of folders, of which only the first is written."""

import os
import re
import sys
from typing import Any

from .. import paths as places
from ..cache import Cache

_VARIABLE = "TILELANG_CACHE_DIR"


def _split(folders: str) -> list[str]:
    return re.split(os.pathsep + r"(?![^{]*\})", folders)  # but not within ${NAME:-default}


def _setting() -> Any:
    """An assignment to tilelang.env.TILELANG_CACHE_DIR is kept in this descriptor, and beats the variable."""
    return getattr(getattr(sys.modules.get("tilelang.env"), "Environment", None), "__dict__", {}).get(_VARIABLE)


def _assigned() -> str:
    return str(getattr(_setting(), "_forced_value", None) or "")


class TileLang(Cache):
    name, variable, packages = "tilelang", _VARIABLE, ("tilelang",)
    fragments = (".tilelang", "tilelang/cache/")
    needs_exec = True

    def defaults(self) -> list[str]:
        return [os.path.join(places.home(), ".tilelang", "cache")]

    def tidy(self, value: str) -> str:
        """TileLang refuses an empty item."""
        return os.pathsep.join(filter(None, map(places.tidy, _split(places.tidy(value)))))

    def _list(self) -> list[str]:
        return _split(_assigned() or super().chosen())

    def chosen(self) -> str:
        return self._list()[0]

    def move(self, path: str) -> None:
        super().move(folders := os.pathsep.join([path, *self._list()[1:]]))
        if _assigned():
            _setting()._forced_value = folders
