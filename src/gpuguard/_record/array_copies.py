"""Copies the values of a tensor or a NumPy array out of its memory, and leaves no mark on it.

The obvious ways all do leave one. `tensor.numpy()` makes the storage unresizable for good, `tensor.dtype` runs a
subclass's `__torch_function__`, and `tensor.clone()` shows in the user's dispatch mode. So this module calls the base
class's methods, and copies the bytes at `data_ptr()`. Its caller must have disabled `__torch_function__`.
"""

import ctypes
import functools
import inspect
import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.private.state import DisableTorchFunction, version_of, without_dispatch_modes, without_functorch

_DTYPE_NAMES = "bool uint8 int8 int16 int32 int64 uint16 uint32 float16 bfloat16 float32 float64".split()
#: The dtypes that are recorded, each with its name, its width in bytes and whether it is a float.
_DTYPES = {vars(torch)[name]: (name, vars(torch)[name].itemsize, "float" in name) for name in _DTYPE_NAMES}
_WIDTHS: dict[str, int] = {name: width for name, width, _ in _DTYPES.values()}
# By NumPy's kind and width, since reading a NumPy dtype's name takes several microseconds.
_NUMPY_DTYPES = {(name[0], width): name for name, width in _WIDTHS.items() if name != "bfloat16"}
_CODES_BY_WIDTH: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}
_PROBE_LENGTH = 64
_MAX_COPIED_BYTES = 2**24
_MAX_SURROUNDING_BYTES = 2**26  # How much more than its own values a kept view may keep alive.

_dtype = inspect.getattr_static(Tensor, "dtype").__get__
_is_cpu = inspect.getattr_static(Tensor, "is_cpu").__get__
_shape = inspect.getattr_static(Tensor, "shape").__get__
_is_contiguous = Tensor.is_contiguous
_data_ptr = Tensor.data_ptr
_string_at = ctypes.string_at
_AnyMemory = ctypes.c_char * (sys.maxsize // 2)


class Limits(NamedTuple):
    """The most bytes of an array that are copied whole. Of a larger one, only a probe is copied."""

    #: For integers in at most `flat_rank` dimensions: labels and token ids.
    flat_integers: int
    flat_rank: int
    #: For masks.
    other_integers: int
    floats: int

    def allows(self, size: int, rank: int, is_float: bool) -> bool:
        if is_float:
            return size <= self.floats
        return size <= (self.flat_integers if rank <= self.flat_rank else self.other_integers)


class Kept(NamedTuple):
    """A large array that stays readable for a short while, because copying it would slow the loader down."""

    tensor: Tensor
    #: The tensor's count of in-place changes when it was delivered.
    version: int
    #: The size of its storage then. A program may free a tensor's memory by resizing that.
    storage_bytes: int

    def read(self) -> Tensor | None:
        return self.tensor if self.tensor.untyped_storage().nbytes() >= self.storage_bytes else None

    def was_changed(self) -> bool:
        return version_of(self.tensor) != self.version


#: A dtype's name, a shape, the bytes, and whether those are all of the values or only a probe.
Copy = tuple[str, tuple[int, ...], bytes, bool]


@functools.lru_cache(maxsize=256)
def probe_step(count: int) -> int:
    """Return the distance between the values of a probe, which is a few evenly spaced values that identify an array."""
    step = max(1, count // _PROBE_LENGTH)
    while math.gcd(step, count) != 1:  # Or else every value could come from the same column of a mask.
        step += 1
    return step


def is_float(dtype_name: str) -> bool:
    return "float" in dtype_name


def is_image_batch(dtype_name: str, shape: tuple[int, ...]) -> bool:
    """Return True for colour images or videos in bytes, as a loader gives them if the GPU is to normalize them."""
    return dtype_name == "uint8" and len(shape) > 3 and 3 in (shape[1], shape[-3], shape[-1])


def differ_in_dtype(first: Any, second: Any) -> bool:
    """Return True if two tensors have different dtypes. An empty one may have any, and so does not count."""
    return _dtype(first) is not _dtype(second) and Tensor.numel(first) > 0 and Tensor.numel(second) > 0


def is_whole(dtype_name: str, shape: tuple[int, ...], data: bytes) -> bool:
    """Return False if only a probe was copied."""
    return len(data) == math.prod(shape) * _WIDTHS[dtype_name]


def copy_tensor(tensor: Tensor, limits: Limits) -> Copy | None:
    """Return None unless the values lie densely in host memory. A tensor on a GPU is never touched."""
    facts = _DTYPES.get(_dtype(tensor))
    if facts is None or not _is_cpu(tensor):
        return None
    name, width, floats = facts
    try:
        shape = tuple(_shape(tensor))
        address = _data_ptr(tensor)
        is_dense = _is_contiguous(tensor)
    except RuntimeError:  # It is sparse or nested, or a transform such as vmap has wrapped it.
        return None
    size = math.prod(shape) * width
    if not address and size:
        return None
    whole = limits.allows(size, len(shape), floats)
    if not is_dense:
        with without_dispatch_modes(), without_functorch():
            dense = _make_dense(Tensor.detach(tensor), whole=whole)
        return name, shape, _string_at(_data_ptr(dense), dense.nbytes), whole
    if whole:
        return name, shape, _string_at(address, size), True
    return name, shape, _probe(memoryview(_AnyMemory.from_address(address)).cast("B")[:size], width), False


def _make_dense(tensor: Tensor, *, whole: bool) -> Tensor:
    """Return all values of a strided tensor, such as a cropped mask, or those of its probe."""
    if whole:
        return tensor.contiguous()
    count = tensor.numel()
    return tensor.take(torch.arange(0, count, probe_step(count), device="cpu"))


def _probe(memory: memoryview, width: int) -> bytes:
    values = memory.cast(_CODES_BY_WIDTH[width])
    return values[:: probe_step(len(values))].tobytes()


def _base_array(array: Any) -> Any:
    """Return a view as a plain ndarray, so that no method of a subclass runs."""
    ndarray = sys.modules["numpy"].ndarray
    return array if type(array) is ndarray else ndarray.view(array, ndarray)


def copy_array(array: Any, limits: Limits) -> Copy | None:
    """Return None unless the NumPy array holds numbers that torch has a dtype for."""
    array = _base_array(array)
    dtype = array.dtype
    name = _NUMPY_DTYPES.get((dtype.kind, dtype.itemsize))
    if name is None or not dtype.isnative:
        return None
    if limits.allows(array.nbytes, array.ndim, dtype.kind == "f"):
        return name, array.shape, array.tobytes(), True
    return name, array.shape, array.flat[:: probe_step(array.size)].tobytes(), False


def keep(value: Any, dtype_name: str, *, is_pinned: bool) -> Kept | None:
    """Return a way to read a large tensor or array later, without keeping the user's own object alive.

    The loader says whether it has pinned the batch, since asking the tensor would call CUDA.
    """
    with without_dispatch_modes(), without_functorch():
        if issubclass(type(value), Tensor):
            tensor = _alias_or_copy(value, is_pinned)
        else:
            array = _base_array(value)
            is_worth_copying = not is_float(dtype_name) and array.nbytes <= _MAX_COPIED_BYTES
            tensor = torch.from_numpy(array.copy()) if is_worth_copying else None
        return None if tensor is None else Kept(tensor, version_of(tensor), tensor.untyped_storage().nbytes())


def _alias_or_copy(tensor: Tensor, is_pinned: bool) -> Tensor | None:
    alias = Tensor.detach(tensor)
    storage = alias.untyped_storage()
    # The owner of borrowed memory, such as a memory map, could not close it while we held it.
    is_borrowed = not (is_pinned or storage.resizable() or storage.is_shared())
    # A slice would keep a whole shard alive while the dataset loads the next.
    is_slice = storage.nbytes() > alias.nbytes + _MAX_SURROUNDING_BYTES
    if not is_borrowed and not is_slice:
        return alias
    return alias.clone() if alias.nbytes <= _MAX_COPIED_BYTES else None


def to_tensor(dtype_name: str, data: bytes) -> Tensor:
    """Return copied values as a flat tensor."""
    dtype = vars(torch)[dtype_name]
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")


def read_integers(array: Any, limits: Limits) -> int | list[int] | None:
    """Return the value of an integer scalar, or the values of a vector."""
    with DisableTorchFunction(), without_dispatch_modes(), without_functorch():
        copy = copy_tensor(array, limits) if issubclass(type(array), Tensor) else copy_array(array, limits)
        if copy is None:
            return None
        name, shape, data, whole = copy
        if not whole or "int" not in name or len(shape) > 1:
            return None
        values: list[int] = to_tensor(name, data).tolist()
    return values if shape else values[0]
