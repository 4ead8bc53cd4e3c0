"""Notes each sample's small fields before a custom collate function sorts, pads or concatenates them.

A worker's notes travel with its batch, in an envelope that opens itself as it is unpickled. So whatever reads the
workers' queue gets the bare batch, and no shared memory, descriptor or thread is needed on any platform.
"""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from .._guard import PACKAGE, Guard
from .._torch.private.dynamo import hidden_from_dynamo, skipped_by_dynamo
from .._torch.private.loader import is_fetch, running_worker_task
from .._torch.private.state import DisableTorchFunction, is_jit_tracing
from . import read_errors
from .snapshot import READY_BATCH, is_list_of_samples, pack_samples

#: For each live iterator by its id, the notes of the batches that are not yet delivered, by their tasks' numbers.
#: An iterator that has no workers has the one task None.
mailboxes: dict[int, dict[int | None, bytes]] = {}


@hidden_from_dynamo
def _receive(address: int, task: int | None, notes: bytes, batch: object) -> object:
    mailbox = mailboxes.get(address)
    if mailbox is not None:
        mailbox[task] = notes
    return batch


class _Envelope:
    def __init__(self, *contents: object) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[object, ...]:
        return _receive, self._contents


class CollateSetup(NamedTuple):
    #: The id of the iterator, which is the key of its mailbox, and the process that it lives in.
    address: int
    pid: int
    has_workers: bool
    takes_notes: bool


class NotingCollate:
    """Takes the place of an iterator's collate function. The loader's own `collate_fn` stays as it is."""

    def __init__(self, collate: Callable[[Any], Any], setup: CollateSetup, guard: Guard) -> None:
        # One long name hides none of the collate object's own attributes, which are passed through.
        vars(self)["_gpuguard_state"] = (collate, setup, guard)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_gpuguard_state"][0], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._gpuguard_state[0], name, value)

    def __reduce__(self) -> tuple[object, ...]:
        collate, setup, _ = self._gpuguard_state
        return _rebuild, (collate, setup)

    @skipped_by_dynamo
    def __call__(self, samples: Any) -> Any:
        __tracebackhide__ = True
        collate, setup, guard = self._gpuguard_state
        notes = _take_notes(samples, guard) if setup.takes_notes else b""
        batch = collate(samples)
        if not notes or (notes is READY_BATCH and batch is not samples):
            return batch
        if setup.has_workers:
            return _send_from_worker(setup, guard, notes, batch)
        return _receive(setup.address, None, notes, batch)


def _rebuild(collate: Callable[[Any], Any], setup: CollateSetup) -> NotingCollate:
    """Rebuild the wrapper in a copy of a fetcher, or in a spawned worker, which has none of gpuguard's patches."""
    guard = Guard()
    guard.name = "samples"
    if os.getpid() != setup.pid:
        with guard.contain_internal_errors():
            read_errors.install(guard)
    return NotingCollate(collate, setup, guard)


@hidden_from_dynamo
def _take_notes(samples: Any, guard: Guard) -> bytes:
    with guard.contain_internal_errors(), DisableTorchFunction():
        if not is_jit_tracing():
            return pack_samples(samples) if is_list_of_samples(samples) else READY_BATCH
    return b""


@hidden_from_dynamo
def _send_from_worker(setup: CollateSetup, guard: Guard, notes: bytes, batch: object) -> object:
    """Deliver the notes, and return what the collate function should."""
    with guard.contain_internal_errors():
        fetch = _outside_gpuguard(sys._getframe(1))
        task = running_worker_task(_outside_gpuguard(fetch and fetch.f_back))
        if os.getpid() == setup.pid:  # The worker is a thread.
            return _receive(setup.address, task, notes, batch)
        # Only torch's own fetcher and main loop are sure to pickle the envelope without looking into it.
        if task is not None and is_fetch(fetch):
            return _Envelope(setup.address, task, notes, batch)
    return batch


def _outside_gpuguard(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame
