"""FlashInfer's builds and downloads. Its variable stands for the home folder, and is read at import."""

import os
import sys
from pathlib import Path

from .. import paths as places
from ..cache import Cache

_BELOW_BASE = os.path.join(".cache", "flashinfer")


class FlashInfer(Cache):
    name, variable, depends_on = "flashinfer", "FLASHINFER_WORKSPACE_BASE", ("FLASHINFER_CUBIN_DIR",)
    packages, fragments = ("flashinfer",), (".cache/flashinfer", "flashinfer/jit/")
    needs_exec = True

    def in_use(self) -> bool:
        return not places.WINDOWS and super().in_use()  # there it keeps its cache outside the home

    def defaults(self) -> list[str]:
        return [os.path.join(places.home(), _BELOW_BASE)]

    def chosen(self) -> str:
        return (base := super().chosen()) and os.path.join(base, _BELOW_BASE)

    def subfolder(self) -> str:
        return _BELOW_BASE

    def move(self, path: str) -> None:
        super().move(base := str(Path(path).parents[1]))
        # This module outlives a failed `import flashinfer`, and is meant to be overridden.
        if env := sys.modules.get("flashinfer.jit.env"):
            old = env.FLASHINFER_CACHE_DIR
            below = {name: at for name, at in vars(env).items() if isinstance(at, Path) and at.is_relative_to(old)}
            vars(env).update({name: path / at.relative_to(old) for name, at in below.items()})
            vars(env).update(FLASHINFER_BASE_DIR=Path(base))
