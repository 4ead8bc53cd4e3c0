"""The extensions that `torch.utils.cpp_extension.load` builds."""

import os
import sys

from .. import paths
from ..cache import Cache


class TorchExtensions(Cache):
    name = "torch_extensions"
    variable = "TORCH_EXTENSIONS_DIR"
    fragments = ("torch_extensions", "cpp_extension.py")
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
