"""Triton's kernels, and the libraries that launch them."""

import os
import sys

from .. import paths as places
from ..cache import Cache


def _knobs() -> dict[str, str]:
    """An assignment to triton.knobs.cache.dir beats the variable."""
    return getattr(getattr(sys.modules.get("triton.knobs"), "cache", None), "__dict__", {})


class Triton(Cache):
    name, variable, depends_on, packages = "triton", "TRITON_CACHE_DIR", ("TRITON_HOME",), ("triton",)
    fragments = (".triton", "triton/runtime/", "triton/compiler/")
    needs_exec, writes_inside_entries = True, False

    def defaults(self) -> list[str]:
        return [os.path.join(places.variable("TRITON_HOME") or places.home(), ".triton", "cache")]

    def chosen(self) -> str:
        return _knobs().get("dir") or super().chosen()

    def move(self, path: str) -> None:
        super().move(path)
        if _knobs().get("dir"):
            sys.modules["triton.knobs"].cache.dir = path
