"""Copies the values of a tensor or a NumPy array out of its memory, and leaves no mark on it.

The obvious ways all do leave one. `tensor.numpy()` makes the storage unresizable for good, `tensor.dtype` runs a
subclass's `__torch_function__`, and `tensor.clone()` shows in the user's dispatch mode. So this module calls the base
class's methods, and copies the bytes at `data_ptr()`. Its caller must have disabled `__torch_function__`.

No array is kept. It could be of any size, and freeing a pinned one calls CUDA, which aborts after a device-side assert.
"""

import ctypes
import functools
import inspect
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .mapped_memory import is_readable

_DTYPE_NAMES = "bool uint8 int8 int16 int32 int64 uint16 uint32 float16 bfloat16 float32 float64".split()
#: The dtypes that are recorded, each with its name, its width in bytes and whether it is a float.
_DTYPES = {vars(torch)[name]: (name, vars(torch)[name].itemsize, "float" in name) for name in _DTYPE_NAMES}
_WIDTHS: dict[str, int] = {name: width for name, width, _ in _DTYPES.values()}
# By NumPy's kind and width, since reading a NumPy dtype's name takes several microseconds.
_NUMPY_DTYPES = {(name[0], width): name for name, width in _WIDTHS.items() if name != "bfloat16"}
_CODES_BY_WIDTH: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}
# A probe has one in so many of an array's values, within these bounds.
_PROBE_SPACING = 2**14
_SHORTEST_PROBE = 64
_LONGEST_PROBE = 4096

_dtype = inspect.getattr_static(Tensor, "dtype").__get__
_is_cpu = inspect.getattr_static(Tensor, "is_cpu").__get__
_shape = inspect.getattr_static(Tensor, "shape").__get__
_is_contiguous = Tensor.is_contiguous
_data_ptr = Tensor.data_ptr
_AnyMemory = ctypes.c_char * (sys.maxsize // 2)
#: The process's memory, by address. Slicing it is quicker than `ctypes.string_at`.
_MEMORY = memoryview(_AnyMemory.from_address(0)).cast("B")


class Limits(NamedTuple):
    """The most bytes of an array that are copied whole. Of a larger one, only a probe is copied."""

    #: For integers in at most `flat_rank` dimensions: labels and token ids.
    flat_integers: int
    flat_rank: int
    #: For masks.
    other_integers: int
    floats: int

    def most_bytes(self, rank: int, is_float: bool) -> int:
        if is_float:
            return self.floats
        return self.flat_integers if rank <= self.flat_rank else self.other_integers


#: A dtype's name, a shape, the bytes, and whether those are all of the values or only a probe.
Copy = tuple[str, tuple[int, ...], bytes, bool]


@functools.lru_cache(maxsize=256)
def probe_step(count: int) -> int:
    """Return the distance between the values of a probe, which is a few evenly spaced values that identify an array."""
    length = min(max(count // _PROBE_SPACING, _SHORTEST_PROBE), _LONGEST_PROBE)
    step = max(1, count // length)
    while math.gcd(step, count) != 1:  # Or else every value could come from the same column of a mask.
        step += 1
    return step


def differ_in_dtype(first: Any, second: Any) -> bool:
    """Return True if two tensors have different dtypes. An empty one may have any, and so does not count."""
    return _dtype(first) is not _dtype(second) and Tensor.numel(first) > 0 and Tensor.numel(second) > 0


def is_whole(dtype_name: str, shape: tuple[int, ...], data: bytes | memoryview) -> bool:
    """Return False if only a probe was copied."""
    return len(data) == math.prod(shape) * _WIDTHS[dtype_name]


def copy_tensor(tensor: Tensor, limits: Limits, is_new: bool = False) -> Copy | None:
    """Return None unless the values are sure to be in host memory. A tensor on a GPU is never touched.

    `is_new` says that torch has just made the tensor, so that its memory is there.
    """
    facts = _DTYPES.get(_dtype(tensor))
    if facts is None or not _is_cpu(tensor):
        return None
    name, width, floats = facts
    try:
        shape = tuple(_shape(tensor))
        address = _data_ptr(tensor)
        is_dense = _is_contiguous(tensor)
        size = math.prod(shape) * width
        if size and not (address and (is_new or _has_memory(tensor, address, size if is_dense else None))):
            return None
    except RuntimeError:  # It is sparse or nested, or a transform such as vmap has wrapped it.
        return None
    whole = size <= limits.most_bytes(len(shape), floats)
    if not is_dense:
        array = _as_array(tensor, name)
        return None if array is None else (name, shape, _bytes_of(array, whole), whole)
    memory = _MEMORY[address : address + size]
    if not whole:
        memory = memory.cast(_CODES_BY_WIDTH[width])[:: probe_step(size // width)]
    return name, shape, memory.tobytes(), whole


def _has_memory(tensor: Tensor, address: int, dense_size: int | None) -> bool:
    size = dense_size or Tensor.element_size(tensor) * (1 + sum(_reaches(_shape(tensor), Tensor.stride(tensor))))
    storage = Tensor.untyped_storage(tensor)
    # A program may have freed the memory by resizing the storage.
    start = storage.data_ptr()
    if not start or address + size > start + storage.nbytes():
        return False
    # Any other storage has borrowed its memory, as that of `torch.from_numpy` has.
    return storage.resizable() or storage.is_shared() or is_readable(address, size)


def copy_array(array: Any, limits: Limits) -> Copy | None:
    """Return None unless the NumPy array's memory is there, and holds numbers that torch has a dtype for."""
    array = _base_array(array)
    dtype = array.dtype
    name = _NUMPY_DTYPES.get((dtype.kind, dtype.itemsize))
    if name is None or not dtype.isnative:
        return None
    if array.size and not array.flags.owndata:
        reaches = _reaches(array.shape, array.strides)
        lowest = array.__array_interface__["data"][0] + sum(reach for reach in reaches if reach < 0)
        if not is_readable(lowest, sum(map(abs, reaches)) + dtype.itemsize):
            return None
    whole = array.nbytes <= limits.most_bytes(array.ndim, dtype.kind == "f")
    return name, array.shape, _bytes_of(array, whole), whole


def copy_large(value: Any, dtype_name: str, most_bytes: int) -> tuple[str, memoryview] | None:
    """Copy an array that has just been probed, if it fits, in the narrowest dtype. A mask needs one byte in eight."""
    array = _as_array(value, dtype_name) if issubclass(type(value), Tensor) else _base_array(value)
    if array is None or array.size > most_bytes:
        return None
    dtype = array.dtype
    if "float" not in dtype_name and dtype.itemsize > 1:
        # Unless a value is negative, one pass over the memory shows how many bits the largest needs.
        numpy = sys.modules["numpy"]
        bits = int(numpy.bitwise_or.reduce(array, axis=None))
        narrowest = numpy.min_scalar_type(bits if bits >= 0 else min(int(array.min()), -1 - int(array.max())))
        if narrowest.itemsize < dtype.itemsize:
            dtype = dtype_name = narrowest.name
    if array.size * _WIDTHS[dtype_name] > most_bytes:
        return None
    return dtype_name, array.astype(dtype, order="C").data.cast("B")


def _reaches(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Return how far the last value along each axis lies from the first."""
    return [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]


def _as_array(tensor: Tensor, dtype_name: str) -> Any:
    """Return a view of a tensor's memory for use at once, or None if the program has no NumPy.

    torch's own operators would show in a profile, and would start its pool of threads beside the loader's workers.
    """
    numpy = sys.modules.get("numpy")
    strides = [stride * _WIDTHS[dtype_name] for stride in Tensor.stride(tensor)]
    dtype = "uint16" if dtype_name == "bfloat16" else dtype_name
    return numpy and numpy.ndarray(_shape(tensor), dtype, _AnyMemory.from_address(_data_ptr(tensor)), 0, strides)


def _base_array(array: Any) -> Any:
    """Return a view as a plain ndarray, so that no method of a subclass runs."""
    ndarray = sys.modules["numpy"].ndarray
    return array if type(array) is ndarray else ndarray.view(array, ndarray)


def _bytes_of(array: Any, whole: bool) -> bytes:
    return (array if whole else array.flat[:: probe_step(array.size)]).tobytes()  # type: ignore[no-any-return]


def to_integers(copy: Copy | None) -> int | list[int] | None:
    """Return the value of an integer scalar, or the values of a vector."""
    if copy is None:
        return None
    name, shape, data, whole = copy
    if not whole or "int" not in name or len(shape) > 1:
        return None
    code = _CODES_BY_WIDTH[_WIDTHS[name]]
    values: list[int] = memoryview(data).cast(code if name.startswith("u") else code.lower()).tolist()
    return values if shape else values[0]
