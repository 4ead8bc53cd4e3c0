"""NVIDIA Warp's kernels. Warp loads even its CPU kernels without the dynamic loader, so noexec does no harm."""

import os
import sys

from .. import paths
from ..cache import Cache


def _assigned_folder() -> str | None:
    """Return `warp.config.kernel_cache_dir`, which overrides the variable.

    The program may have assigned it. `warp.init()` also stores its own choice there, even if it then fails.
    """
    path = getattr(sys.modules.get("warp.config"), "kernel_cache_dir", None)
    return os.fspath(path) if path else None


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

    def configured_folder(self) -> str:
        return _assigned_folder() or super().configured_folder()

    def folder_of_entries(self, folder: str, *, is_old: bool) -> str:
        """Warp adds a level for its version. Before 1.13 it did so only in its default folder."""
        version = paths.assigned_strings("warp", "config.py").get("version", "")
        versioned = os.path.join(folder, version)
        has_level = os.path.isdir(versioned) if is_old else paths.version_numbers(version) >= (1, 13)
        return versioned if has_level else folder

    def move(self, path: str) -> None:
        super().move(path)
        if _assigned_folder():
            build = sys.modules.get("warp._src.build") or sys.modules["warp.build"]  # Older releases have the second.
            build.init_kernel_cache(path)
