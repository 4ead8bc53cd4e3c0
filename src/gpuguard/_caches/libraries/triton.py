"""Triton's kernels, and the shared libraries that launch them."""

import os
import sys

from .. import paths
from ..cache import Cache


class Triton(Cache):
    name = "triton"
    variable = "TRITON_CACHE_DIR"
    packages = ("triton",)
    fragments = (".triton", "triton/runtime/", "triton/compiler/")
    needs_exec = True
    writes_in_subfolders = False

    def default_folders(self) -> list[str]:
        return [os.path.join(paths.literal_variable("TRITON_HOME") or paths.home(), ".triton", "cache")]

    def assigned_folder(self) -> str:
        knobs = getattr(sys.modules.get("triton.knobs"), "cache", None)
        return (knobs and vars(knobs).get("dir")) or ""

    def move(self, path: str) -> None:
        super().move(path)
        if self.assigned_folder():
            sys.modules["triton.knobs"].cache.dir = path
