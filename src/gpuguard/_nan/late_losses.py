"""Watches the losses of deferred and record mode, which may not sync. It learns that a loss was bad, but not why.

Each loss is copied to a slot in pinned memory, and read from there once it has arrived.
"""

import ctypes
import functools
import math
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._kernel.result_buffer import read_if_mapped
from .._torch.engine import AfterBackward
from .._torch.private.state import local_shard
from .._torch.unobserved import runs_unobserved
from .finiteness import level_of_number
from .losses import Loss, model_of

if TYPE_CHECKING:
    from .nan_guard import NanGuard

#: The launch queue is too short for the host to get this many steps ahead of the GPU.
_SLOTS = 256
#: What a slot holds until its number arrives. Its first bytes are a tiny number in every dtype, which no loss will be.
_EMPTY = 0x0001_8001_8001_8001


class LateLosses:
    @runs_unobserved
    def __init__(self, guard: "NanGuard", device: torch.device) -> None:
        self._guard = guard
        with syncs_allowed(device):
            self._memory = torch.empty(_SLOTS, dtype=torch.int64, device="cpu", pin_memory=True)
        # Freeing pinned memory calls CUDA, which aborts the process after an assert or in a forked child.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
        self._words = (ctypes.c_int64 * _SLOTS).from_address(self._memory.data_ptr())
        self._views: dict[torch.dtype, Sequence[Tensor]] = {}
        #: The slot, a view of it and the label of each copy that has not been read.
        self.pending: deque[tuple[int, Tensor, Loss]] = deque(maxlen=_SLOTS)
        self._next_slot = 0

    def copy_after_backward(self, losses: list[Tensor], step: int) -> AfterBackward:
        """The copies wait for backward, which orders the current stream behind any other that made the loss."""
        self._take_arrivals()
        return functools.partial(self._send, losses, step)

    @runs_unobserved
    def _send(self, losses: list[Tensor], step: int, backward_error: BaseException | None) -> None:
        for number in losses if backward_error is None else ():
            label = Loss(step, model=model_of(number), may_be_scaled=self._guard.scalers.may_have_scaled(number))
            if number.dtype not in self._views:  # A copy that converts would launch a kernel.
                self._views[number.dtype] = self._memory.view(number.dtype).reshape(_SLOTS, -1)[:, 0].unbind()
            slot = self._next_slot
            self._next_slot = (slot + 1) % _SLOTS
            self._words[slot] = _EMPTY
            view = self._views[number.dtype][slot]
            view.copy_(local_shard(number).detach().reshape(()), non_blocking=True)
            self.pending.append((slot, view, label))

    @runs_unobserved
    def wait(self, seconds: float) -> None:
        """Take what arrives in time. It makes no CUDA call, since the GPU may be waiting for a dead rank."""
        deadline = time.monotonic() + seconds
        while self.pending:
            try:
                read_if_mapped(self._words)
            except OSError:  # The program has closed its CUDA context, after which a read would crash.
                return
            self._take_arrivals()
            if not self.pending or time.monotonic() >= deadline:
                return
            time.sleep(0.005)

    def _take_arrivals(self) -> None:
        guard = self._guard
        while self.pending and self._words[self.pending[0][0]] != _EMPTY:
            _, view, label = self.pending.popleft()
            number = view.item()
            if math.isfinite(number):
                guard.history.finite_losses.append(number)
                guard.history.runs.pop(label.model, None)
            elif guard.history.wants(label.model) and (math.isnan(number) or not label.may_be_scaled):
                bad = label._replace(level=level_of_number(number))
                guard.make_diagnosis().report_unsearched_loss(bad, is_late=True)
