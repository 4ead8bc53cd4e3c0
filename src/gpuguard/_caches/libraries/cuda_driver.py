"""The machine code that the NVIDIA driver compiles from PTX."""

import os

from .. import paths
from ..cache import Cache


class CudaDriver(Cache):
    name = "cuda_driver"
    variable = "CUDA_CACHE_PATH"
    packages = ("torch", "triton", "cupy")
    off_switch = ("CUDA_CACHE_DISABLE", "1")
    is_settled_by_cuda = True

    def default_folders(self) -> list[str]:
        if paths.WINDOWS:
            return [os.path.join(os.environ.get("APPDATA") or paths.home(), "NVIDIA", "ComputeCache")]
        return [os.path.join(paths.home(), ".nv", "ComputeCache")]
