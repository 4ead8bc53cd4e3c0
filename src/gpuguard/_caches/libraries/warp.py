"""NVIDIA Warp's kernels. It loads even those for the CPU by itself, so they need no exec."""

import os
import sys

from .. import paths as places
from ..cache import Cache
from ..damage import BAD_JSON, BAD_KERNEL, KERNEL, Rule, elf_is_whole, json_is_whole


def _assigned() -> str | None:
    """It beats the variable. warp.init() stores its own answer there, even if it then fails."""
    path = getattr(sys.modules.get("warp.config"), "kernel_cache_dir", None)
    return os.fspath(path) if path else None


class Warp(Cache):
    name, variable, packages = "warp", "WARP_CACHE_PATH", ("warp",)
    fragments = (".cache/warp", "warp/_src/", "warp/build.py", "warp/context.py")
    damage = (Rule("wp_*.meta", json_is_whole, KERNEL, BAD_JSON), Rule("wp_*.cubin", elf_is_whole, KERNEL, BAD_KERNEL))
    writes_back_default = True

    def defaults(self) -> list[str]:
        return [os.path.join(places.user_cache(), *(("NVIDIA", "warp", "Cache") if places.WINDOWS else ("warp",)))]

    def chosen(self) -> str:
        return _assigned() or super().chosen()

    def move(self, path: str) -> None:
        super().move(path)
        if _assigned():
            (sys.modules.get("warp._src.build") or sys.modules["warp.build"]).init_kernel_cache(path)
