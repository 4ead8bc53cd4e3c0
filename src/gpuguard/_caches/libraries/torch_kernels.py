"""The kernels that torch's jiterator compiles at first use, for operators such as digamma."""

import os
from pathlib import Path

from ..._imports import torch_has_started_cuda
from .. import damage, paths
from ..cache import Cache, Condition
from ..damage import Rule

_BASE_VARIABLE = "TEMP" if paths.WINDOWS else "XDG_CACHE_HOME"


def _base_folder() -> str:
    """Return the folder below which torch puts its default. It reads only these variables, even on Windows."""
    base = paths.literal_variable(_BASE_VARIABLE) or paths.literal_variable("HOME")
    if not base:
        raise paths.NoUsablePath("HOME is not set")
    return base


def _kernel_is_whole(file: Path) -> bool:
    """Return True if a kernel, which is a cubin or PTX, is whole. torch does not check that its write succeeded."""
    return damage.elf_is_whole(file) if file.read_bytes().startswith(b"\x7fELF") else damage.ptx_is_whole(file)


class TorchKernels(Cache):
    name = "torch_kernels"
    variable = "PYTORCH_KERNEL_CACHE_PATH"
    fragments = ("torch/kernels", "torch_kernels")
    # The name ends with the source's length and hash. A file that is still being written has _tmp_PID after those.
    layout = (Rule(r"[^/]+_arch[^/]+_nvrtc[\d.]+_(sass|ptx)(_[0-9a-f]+)+", _kernel_is_whole, damage.TRUNCATED_KERNEL),)
    off_switch = ("USE_PYTORCH_KERNEL_CACHE", "0")
    needs_ascii = paths.WINDOWS
    has_anonymous_errors = True

    def default_folders(self) -> list[str]:
        below_base = "torch/kernels" if paths.literal_variable(_BASE_VARIABLE) else ".cache/torch/kernels"
        return [os.path.join(_base_folder(), below_base)]

    def needs_creating(self, condition: Condition) -> bool:
        """Return True if torch would give up. It creates neither the folder in its variable nor a missing home."""
        is_missing = not condition.problem and not os.path.isdir(condition.path or "")
        return is_missing and (condition.chosen_by_user or not os.path.isdir(_base_folder()))

    def is_too_late_to_move(self) -> bool:
        """Return True once CUDA has started. torch settles on the folder at its first compile, which we cannot see."""
        return torch_has_started_cuda()
