"""The machine code that the driver makes from PTX."""

import os

from .. import paths as places
from ..cache import Cache


class CudaDriver(Cache):
    name, variable, off = "cuda_driver", "CUDA_CACHE_PATH", ("CUDA_CACHE_DISABLE", "1")
    packages, fragments = ("torch", "triton", "cupy"), ("computecache",)

    def defaults(self) -> list[str]:
        if places.WINDOWS:
            return [os.path.join(os.environ.get("APPDATA") or places.home(), "NVIDIA", "ComputeCache")]
        return [os.path.join(places.home(), ".nv", "ComputeCache")]

    def too_late(self) -> bool:
        from ..._cuda import driver

        return driver.started()
