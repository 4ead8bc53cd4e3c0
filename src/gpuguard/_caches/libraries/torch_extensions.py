"""What torch.utils.cpp_extension builds."""

import os
import sys
from pathlib import Path

from .. import paths as places
from ..cache import Cache
from ..damage import COMPILED, Rule, library_is_whole


def _lock_is_harmless(path: Path) -> bool:
    """Before torch 2.14, the file's existence is the lock. Since then it stays after every build."""
    built = any(file.suffix in (".so", ".pyd") and library_is_whole(file) for file in path.parent.iterdir())
    return built and places.torch_version() >= (2, 14)


class TorchExtensions(Cache):
    name, variable, fragments = "torch_extensions", "TORCH_EXTENSIONS_DIR", ("torch_extensions", "cpp_extension.py")
    damage = (Rule("lock", _lock_is_harmless, "leftover build lock, unless a build is running"), *COMPILED)
    needs_exec = True

    def defaults(self) -> list[str]:
        below = ("torch_extensions", "Cache") if places.WINDOWS else ()
        return [os.path.join(places.user_cache(), "torch_extensions", *below, self.subfolder())]

    def subfolder(self) -> str:
        """Keeps builds for different Pythons and CUDAs apart, as torch does until its variable is set."""
        build = places.torch_build()
        kind = f"rocm{build['hip']}" if "hip" in build else f"cu{build['cuda']}" if "cuda" in build else "cpu"
        python = f"py{sys.version_info.major}{sys.version_info.minor}{getattr(sys, 'abiflags', '')}"
        return f"{python}_{kind.replace('.', '')}"
