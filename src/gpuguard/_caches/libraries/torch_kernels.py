"""The kernels that torch compiles on the fly, for operators such as digamma."""

import os
from pathlib import Path

from ..._imports import torch_has_started_cuda
from .. import paths as places
from ..cache import Cache, Condition
from ..damage import BAD_KERNEL, KERNEL, Rule, elf_is_whole, ptx_is_whole

_BASE = "TEMP" if places.WINDOWS else "XDG_CACHE_HOME"


def _base() -> str:
    if not (base := places.variable(_BASE) or places.variable("HOME")):
        raise places.Nowhere("HOME is not set")
    return base


def _is_whole(path: Path) -> bool:
    if "_tmp_" in path.name:  # being written, or abandoned: torch never loads it
        return True
    return elf_is_whole(path) if path.read_bytes().startswith(b"\x7fELF") else ptx_is_whole(path)


class TorchKernels(Cache):
    name, variable, off = "torch_kernels", "PYTORCH_KERNEL_CACHE_PATH", ("USE_PYTORCH_KERNEL_CACHE", "0")
    fragments = ("torch/kernels", "torch_kernels")
    # The variable may name a folder that holds other files too.
    damage = tuple(Rule(pattern, _is_whole, KERNEL, BAD_KERNEL) for pattern in ("*_arch*_nvrtc*", "torch/kernels/*"))
    needs_ascii, fails_namelessly = places.WINDOWS, True
    too_late = staticmethod(torch_has_started_cuda)

    def defaults(self) -> list[str]:
        return [os.path.join(_base(), "torch/kernels" if places.variable(_BASE) else ".cache/torch/kernels")]

    def awaits_creation(self, found: Condition) -> bool:
        """torch never creates the folder that its variable names, nor a missing home."""
        missing = not found.problem and not os.path.isdir(found.path or "")
        return missing and (found.chosen_by_user or not os.path.isdir(_base()))
