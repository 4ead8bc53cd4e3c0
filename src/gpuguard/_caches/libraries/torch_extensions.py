"""The extensions that `torch.utils.cpp_extension.load` builds."""

import os
import sys
from pathlib import Path

from .. import damage, paths
from ..cache import Cache
from ..damage import Kind, Rule

_LEFTOVER_LOCK = Kind("leftover build lock, unless a build is running")
_NINJA_START = [b"ninja_required_version", b"=", b"1.3", b"cxx", b"="]


def _is_in_a_build_folder(file: Path) -> bool:
    """Return True if the build.ninja beside the file begins as torch's does, and not as CMake's or Meson's."""
    with file.with_name("build.ninja").open("rb") as ninja:
        return ninja.read(64).split()[: len(_NINJA_START)] == _NINJA_START


def _lock_is_harmless(lock: Path) -> bool:
    """Return True if a lock file cannot block the next build.

    Before torch 2.14 the file's existence is the lock, so one that a killed build left makes every later build wait
    for ever. Since then the file stays after every build, and is reported only if that build did not finish.
    """
    libraries = [file for file in lock.parent.iterdir() if file.suffix in (".so", ".pyd")]
    return paths.torch_version() >= (2, 14) and any(map(damage.library_is_whole, libraries))


class TorchExtensions(Cache):
    name = "torch_extensions"
    variable = "TORCH_EXTENSIONS_DIR"
    fragments = ("torch_extensions", "cpp_extension.py")
    # Each extension has a folder of its own name. A rebuild in the same process adds _v1, _v2 and so on to the library.
    layout = (
        Rule("[^/]+/lock", _lock_is_harmless, _LEFTOVER_LOCK, _is_in_a_build_folder),
        Rule(
            r"([^/]+?)(_v\d+)?/\1(_v\d+)*\.(so|pyd)",
            damage.library_is_whole,
            damage.BROKEN_LIBRARY,
            _is_in_a_build_folder,
        ),
    )
    needs_exec = True

    def default_folders(self) -> list[str]:
        root = os.path.join(paths.user_cache(), "torch_extensions")
        if paths.WINDOWS:
            root = os.path.join(root, "torch_extensions", "Cache")
        return [os.path.join(root, self.fallback_subfolder())]

    def fallback_subfolder(self) -> str:
        """Return a name such as `py311_cu130`, which keeps apart the builds for different Pythons and CUDAs.

        torch adds this level to its default folder, but not to the folder that its variable names.
        """
        build = paths.torch_build()
        if "hip" in build:
            accelerator = f"rocm{build['hip']}"
        elif "cuda" in build:
            accelerator = f"cu{build['cuda']}"
        else:
            accelerator = "cpu"
        python = f"py{sys.version_info.major}{sys.version_info.minor}{getattr(sys, 'abiflags', '')}"
        return f"{python}_{accelerator.replace('.', '')}"
