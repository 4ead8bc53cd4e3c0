"""The kernels that torch's jiterator compiles at first use, for operators such as digamma."""

import os

from .. import paths
from ..cache import Cache, Condition

_BASE_VARIABLE = "TEMP" if paths.WINDOWS else "XDG_CACHE_HOME"


def _base_folder() -> str:
    """Return the folder below which torch puts its default. It reads only these variables, even on Windows."""
    base = paths.literal_variable(_BASE_VARIABLE) or paths.literal_variable("HOME")
    if not base:
        raise paths.NoUsablePath("HOME is not set")
    return base


class TorchKernels(Cache):
    name = "torch_kernels"
    variable = "PYTORCH_KERNEL_CACHE_PATH"
    off_switch = ("USE_PYTORCH_KERNEL_CACHE", "0")
    needs_ascii = paths.WINDOWS
    is_settled_by_cuda = True

    def default_folders(self) -> list[str]:
        below_base = "torch/kernels" if paths.literal_variable(_BASE_VARIABLE) else ".cache/torch/kernels"
        return [os.path.join(_base_folder(), below_base)]

    def needs_creating(self, condition: Condition) -> bool:
        """Return True if torch would give up. It creates neither the folder in its variable nor a missing home."""
        is_missing = not condition.problem and not os.path.isdir(condition.path or "")
        return is_missing and (condition.chosen_by_user or not os.path.isdir(_base_folder()))
