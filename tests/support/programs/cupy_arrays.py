"""Real CuPy arrays in the GPU's memory, with no torch.

CuPy's allocator and kernels need its own CUDA runtime, which cannot start on the simulator. So there, a valid index
reaches CuPy and fails with `CUDARuntimeError`, unless `compute_with_numpy` has put NumPy in the place of those kernels.
"""

import os
from ctypes import c_size_t, memmove

import cupy
import numpy as np

from gpuguard._checks.device_array import DeviceArray
from gpuguard._cuda import driver

SIMULATED = "SIMULATOR_LIBRARY" in os.environ


def on_gpu(values, dtype=None, device=0):
    array = np.array(values, dtype, order="C")
    if not SIMULATED:
        with cupy.cuda.Device(device):
            return cupy.asarray(array)
    size = max(array.nbytes, 1)
    with driver.inside(driver.primary_context(device)):
        address = driver.pointer("cuMemAlloc_v2", c_size_t(size))
    memmove(address, array.ctypes.data, array.nbytes)
    memory = cupy.cuda.UnownedMemory(address.value, size, None, device)
    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0))


def _to_numpy(value):
    if isinstance(value, tuple):
        return tuple(map(_to_numpy, value))
    return DeviceArray.of_cupy(value).to_numpy() if isinstance(value, cupy.ndarray) else value


def _through_numpy(function):
    def compute(*args, **kwargs):
        result = function(*_to_numpy(args), **kwargs)
        return on_gpu(result) if isinstance(result, np.ndarray | np.generic) else result

    return compute


def compute_with_numpy():
    """On the simulator, let NumPy compute what the example asks of CuPy. Call it before `install()`."""
    if not SIMULATED:
        return
    for name in "arange asarray exp eye log zeros".split():
        setattr(cupy, name, _through_numpy(getattr(np, name)))
    operators = "add sub mul rmul truediv matmul neg eq float getitem".split()
    for name in (*(f"__{operator}__" for operator in operators), "argmax", "max", "mean", "sum"):
        setattr(cupy.ndarray, name, _through_numpy(getattr(np.ndarray, name)))
