"""NVIDIA Warp's kernels. Warp loads even its CPU kernels without the dynamic loader, so noexec does no harm."""

import os
import sys

from .. import paths
from ..cache import Cache


class Warp(Cache):
    name = "warp"
    variable = "WARP_CACHE_PATH"
    packages = ("warp",)
    fragments = (".cache/warp", "warp/_src/", "warp/build.py", "warp/context.py")
    writes_back_default = True

    def default_folders(self) -> list[str]:
        if paths.WINDOWS:
            return [os.path.join(paths.user_cache(), "NVIDIA", "warp", "Cache")]
        return [os.path.join(paths.user_cache(), "warp")]

    def assigned_folder(self) -> str:
        """`warp.init()` also stores its own choice there, even if it then fails."""
        return os.fspath(getattr(sys.modules.get("warp.config"), "kernel_cache_dir", None) or "")

    def folder_of_entries(self, folder: str, *, is_old: bool) -> str:
        """Warp adds a level for its version. Before 1.13 it did so only in its default folder."""
        version = paths.assigned_strings("warp", "config.py").get("version", "")
        versioned = os.path.join(folder, version)
        has_level = os.path.isdir(versioned) if is_old else paths.version_numbers(version) >= (1, 13)
        return versioned if has_level else folder

    def move(self, path: str) -> None:
        super().move(path)
        if self.assigned_folder():
            build = sys.modules.get("warp._src.build") or sys.modules["warp.build"]  # Older releases have the second.
            build.init_kernel_cache(path)
