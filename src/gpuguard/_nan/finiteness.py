"""Reads whether a tensor is finite, and where it is not, in a way that the user's program cannot see."""

import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._torch.private.autograd import has_python_key
from .._torch.private.state import functorch, local_shard

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_MOST_VALUES_TO_COPY = 1 << 22


class Level(enum.IntEnum):
    """How bad a tensor's worst value is. An infinity can turn into a NaN, but not the other way around."""

    FINITE = 0
    INFINITE = 1
    NAN = 2


class RowSums(NamedTuple):
    """A tensor summed over all but its first axes, which is enough to tell which of its samples are bad."""

    shape: tuple[int, ...]
    values: Tensor

    def bad_entries(self) -> Tensor:
        """Return a mask on the CPU of the worst sums. Beside a NaN, an infinity is probably a mask's."""
        sums = self.values.cpu()
        return sums.isnan() if sums.isnan().any() else sums.isinf()

    def bad_rows(self) -> list[int]:
        """Return the positions along the first axis that have a bad entry."""
        return sorted(set(self.bad_entries().nonzero()[:, 0].tolist()))


def is_plain(tensor: Tensor) -> bool:
    """Return True if the tensor's values are in its own memory, so that reading them runs no Python code."""
    # A subclass with the Python key, such as a fake or a quantized tensor, computes its values in Python.
    if has_python_key(tensor) or functorch.is_functorch_wrapped_tensor(tensor):
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.device.type in ("meta", "xla", "lazy"):
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0  # FSDP frees a parameter after forward.


def readable(tensor: Tensor) -> Tensor | None:
    """Return this rank's values as a plain tensor of real floats, or None if they cannot be read."""
    tensor = local_shard(tensor)  # A reduction over a whole DTensor would be a collective.
    if not is_plain(tensor):
        return None
    # A node saves a Python number as a special tensor, whose amin() and sum() return uninitialized memory.
    # A view of it is an ordinary tensor.
    tensor = tensor.detach() if tensor.dim() else tensor.detach().view(())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.dtype in FLOATS else None


def level_of_number(number: float) -> Level:
    if math.isnan(number):
        return Level.NAN
    return Level.INFINITE if math.isinf(number) else Level.FINITE


def level_of(tensor: Tensor) -> Level | None:
    """Return how bad the tensor's worst value is, or None if it cannot be read."""
    values = readable(tensor)
    if values is None:
        return None
    # isfinite() would make a temporary of the tensor's size, and so would aminmax() for a strided tensor.
    extremes = (values.amin().item(), values.amax().item()) if values.numel() else ()
    return max(map(level_of_number, extremes), default=Level.FINITE)


def level_without_kernel(tensor: Tensor | None) -> Level | None:
    """Return how bad the tensor's first values are. A copy is safe while the GPU waits for a peer."""
    values = None if tensor is None else readable(tensor)
    if values is None or not (values.is_cpu or values.is_contiguous()):
        return None
    with syncs_allowed(values.device):
        return level_of(values if values.is_cpu else values.view(-1)[:_MOST_VALUES_TO_COPY].cpu())


def row_sums_of(tensor: Tensor, most_sums: int = 1 << 18) -> RowSums | None:
    """Return the tensor's sums without a GPU sync, or None if it cannot be read."""
    values = readable(tensor)
    if values is None or local_shard(tensor) is not tensor:
        return None
    # The batch may be the second axis of a sequence model's tensors. A matrix's second axis holds features.
    kept = 2 if tensor.dim() > 2 else min(tensor.dim(), 1)
    while math.prod(values.shape[:kept]) > most_sums:
        kept -= 1
    # The added axis keeps the list of axes from being empty, which would mean all of them.
    axes = list(range(kept, values.dim() + 1))
    sums = values.unsqueeze(-1).sum(axes, dtype=torch.promote_types(values.dtype, torch.float32))
    return RowSums(tuple(tensor.shape), sums)
