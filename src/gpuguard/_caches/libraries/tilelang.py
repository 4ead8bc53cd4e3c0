"""TileLang's kernels. Its variable is a list of folders, of which it writes only to the first."""

import os
import re
import sys
from typing import Any

from .. import paths
from ..cache import Cache

_VARIABLE = "TILELANG_CACHE_DIR"


def _split(folders: str) -> list[str]:
    """Split a list of folders at its separators, but not at the colon within `${NAME:-default}`."""
    return re.split(os.pathsep + r"(?![^{]*\})", folders)


def _descriptor() -> Any:
    """Return the descriptor behind `tilelang.env.TILELANG_CACHE_DIR`, or None before TileLang is imported."""
    environment = getattr(sys.modules.get("tilelang.env"), "Environment", None)
    return vars(environment).get(_VARIABLE) if environment else None


class TileLang(Cache):
    name = "tilelang"
    variable = _VARIABLE
    packages = ("tilelang",)
    fragments = (".tilelang", "tilelang/cache/")
    needs_exec = True

    def default_folders(self) -> list[str]:
        return [os.path.join(paths.home(), ".tilelang", "cache")]

    def normalize(self, value: str) -> str:
        """Normalize each folder of the list, and drop the empty ones, which TileLang refuses."""
        folders = [paths.normalize(folder) for folder in _split(paths.normalize(value))]
        return os.pathsep.join(filter(None, folders))

    def assigned_folder(self) -> str:
        return str(getattr(_descriptor(), "_forced_value", None) or "")

    def configured_folder(self) -> str:
        return _split(super().configured_folder())[0]

    def move(self, path: str) -> None:
        """Replace the first folder of the list, and keep the others, which TileLang only reads."""
        folders = os.pathsep.join([path, *_split(super().configured_folder())[1:]])
        super().move(folders)
        if self.assigned_folder():
            _descriptor()._forced_value = folders
