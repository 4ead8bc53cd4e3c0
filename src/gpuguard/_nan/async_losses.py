"""Copies numbers from the GPU to pinned memory without a sync, and reads them once they have arrived."""

import ctypes
import struct
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._kernel.result_buffer import read_if_mapped
from .._torch.private.state import local_shard
from .._torch.unobserved import runs_unobserved

#: The launch queue is too short for the host to get this many steps ahead of the GPU.
_SLOTS = 256
#: What a slot holds until its number arrives. Its first bytes are a tiny number in every dtype, which no loss will be.
_EMPTY = 0x0001_8001_8001_8001
#: How to read each dtype from a slot. bfloat16 is the upper half of a float32.
_FORMATS = {
    torch.float64: ("d", b""),
    torch.float32: ("f", b""),
    torch.float16: ("e", b""),
    torch.bfloat16: ("f", b"\0\0"),
}


class Label(NamedTuple):
    step: int
    #: See `model_of`.
    model: int | None = None
    #: Whether a GradScaler may have scaled the loss, which can make it infinite in a correct program.
    may_be_scaled: bool = False
    #: Whether the number is a GradScaler's scale, and not a loss.
    is_scale: bool = False


class _Copy(NamedTuple):
    slot: int
    dtype: torch.dtype
    label: Label


class AsyncLosses:
    """A ring of slots in pinned memory."""

    @runs_unobserved
    def __init__(self, device: torch.device) -> None:
        with syncs_allowed(device):
            self._memory = torch.empty(_SLOTS, dtype=torch.int64, device="cpu", pin_memory=True)
        # Freeing pinned memory calls CUDA, which aborts the process after an assert or in a forked child.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
        self._words = (ctypes.c_int64 * _SLOTS).from_address(self._memory.data_ptr())
        self._views: dict[torch.dtype, Sequence[Tensor]] = {}
        self._pending: deque[_Copy] = deque(maxlen=_SLOTS)
        self._next_slot = 0

    @runs_unobserved
    def send(self, number: Tensor, label: Label) -> None:
        """Queue a copy of a tensor with one element."""
        number = local_shard(number)
        if number.dtype not in self._views:  # A copy that converts would launch a kernel.
            self._views[number.dtype] = self._memory.view(number.dtype).reshape(_SLOTS, -1)[:, 0].unbind()
        slot = self._next_slot
        self._next_slot = (slot + 1) % _SLOTS
        self._words[slot] = _EMPTY
        source = number.detach() if number.dim() == 0 else number.detach().reshape(())
        self._views[number.dtype][slot].copy_(source, non_blocking=True)
        self._pending.append(_Copy(slot, number.dtype, label))

    def forget(self) -> None:
        self._pending.clear()

    def arrived(self, patience: float | None = None) -> Iterator[tuple[float, Label]]:
        """Yield the numbers that have arrived, in order. It makes no CUDA call: the GPU may wait for a dead rank.

        Args:
            patience: Outside a step, how many seconds to wait for the rest.
        """
        if patience is not None and not (self._pending and self._is_mapped()):
            return
        deadline = time.monotonic() + (patience or 0)
        while self._pending:
            if self._words[self._pending[0].slot] != _EMPTY:
                slot, dtype, label = self._pending.popleft()
                code, padding = _FORMATS[dtype]
                yield struct.unpack_from(code, padding + struct.pack("q", self._words[slot]))[0], label
            elif time.monotonic() < deadline:
                time.sleep(0.005)
            else:
                return

    def _is_mapped(self) -> bool:
        """Return False if the program has closed its CUDA context, after which a read would crash."""
        try:
            read_if_mapped(self._words)
        except OSError:
            return False
        return True
