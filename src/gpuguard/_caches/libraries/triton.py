"""Triton's kernels, and the shared libraries that launch them."""

import os
import sys

from .. import paths
from ..cache import Cache


def _assigned_folder() -> str | None:
    """Return what the program has assigned to `triton.knobs.cache.dir`, which overrides the variable."""
    knobs = getattr(sys.modules.get("triton.knobs"), "cache", None)
    return vars(knobs).get("dir") if knobs else None


class Triton(Cache):
    name = "triton"
    variable = "TRITON_CACHE_DIR"
    packages = ("triton",)
    fragments = (".triton", "triton/runtime/", "triton/compiler/")
    needs_exec = True
    writes_in_subfolders = False

    def default_folders(self) -> list[str]:
        return [os.path.join(paths.literal_variable("TRITON_HOME") or paths.home(), ".triton", "cache")]

    def configured_folder(self) -> str:
        return _assigned_folder() or super().configured_folder()

    def move(self, path: str) -> None:
        super().move(path)
        if _assigned_folder():
            sys.modules["triton.knobs"].cache.dir = path
