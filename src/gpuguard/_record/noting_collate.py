"""Notes each sample's small fields before a custom collate function sorts, pads or concatenates them.

A worker's notes travel with its batch, in an envelope that opens itself as it is unpickled. So whatever reads the
workers' queue gets the bare batch, and no shared memory, descriptor or thread is needed on any platform.
"""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import wrapt

from .._guard import Guard
from .._torch.frames import outward
from .._torch.private.dynamo import hidden_from_dynamo, skipped_by_dynamo
from .._torch.private.loader import is_fetch, running_worker_task
from .._torch.private.state import DisableTorchFunction, is_jit_tracing
from . import failures
from .failures import OnFailure
from .snapshot import pack_samples

_MAX_WAITING_BYTES = 8 * 2**20
_WRAPPERS = ("gpuguard.", "wrapt.")

#: For each live iterator by its id, the notes of the batches that are not yet delivered, by their tasks' numbers.
#: An iterator that has no workers has the one task None.
mailboxes: dict[int, dict[int | None, bytes]] = {}


@hidden_from_dynamo
def _receive(iterator_id: int, task: int | None, notes: bytes, batch: object) -> object:
    mailbox = mailboxes.get(iterator_id)
    # Many workers may run ahead of one that is slow. The lists are copies, since the pinning thread calls this.
    waiting = 0 if task is None else sum(sum(map(len, list(box.values()))) for box in list(mailboxes.values()))
    if mailbox is not None and waiting + len(notes) <= _MAX_WAITING_BYTES:
        mailbox[task] = notes
    return batch


class _Envelope:
    def __init__(self, *contents: object) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[object, ...]:
        return _receive, self._contents


class CollateSetup(NamedTuple):
    #: The id of the iterator, which is the key of its mailbox, and the process that it lives in.
    iterator_id: int
    pid: int
    has_workers: bool
    takes_notes: bool
    on_failure: OnFailure


class NotingCollate(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Takes the place of an iterator's collate function. The loader's own `collate_fn` stays as it is."""

    def __init__(self, collate: Callable[[Any], Any], setup: CollateSetup, guard: Guard) -> None:
        super().__init__(collate)
        self._self_state = (setup, guard)

    # wrapt's proxies refuse to be copied or pickled, and a spawned worker is sent this one.
    __copy__ = __deepcopy__ = None  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _rebuild, (self.__wrapped__, self._self_state[0])

    @skipped_by_dynamo
    def __call__(self, samples: Any) -> Any:
        __tracebackhide__ = True
        setup, guard = self._self_state
        notes = _take_notes(samples, guard) if setup.takes_notes else b""
        batch = self.__wrapped__(samples)
        if not notes:
            return batch
        if setup.has_workers:
            return _send_from_worker(setup, guard, notes, batch)
        return _receive(setup.iterator_id, None, notes, batch)


def _rebuild(collate: Callable[[Any], Any], setup: CollateSetup) -> NotingCollate:
    """Rebuild the wrapper after pickling. A spawned worker has none of gpuguard's patches until then."""
    guard = Guard()
    guard.name = "samples"
    if os.getpid() != setup.pid:
        with guard.contain_internal_errors():
            failures.watch_reads(guard, setup.on_failure, lambda dataset: None)
    return NotingCollate(collate, setup, guard)


@hidden_from_dynamo
def _take_notes(samples: Any, guard: Guard) -> bytes:
    try:
        with DisableTorchFunction():
            if not is_jit_tracing():
                return pack_samples(samples)
    except Exception as error:
        guard.report_bug(error)
    return b""


@hidden_from_dynamo
def _send_from_worker(setup: CollateSetup, guard: Guard, notes: bytes, batch: object) -> object:
    """Deliver the notes, and return what the collate function should."""
    with guard.contain_internal_errors():
        stack = outward(sys._getframe(1))
        callers = (frame for frame in stack if not str(frame.f_globals.get("__name__")).startswith(_WRAPPERS))
        fetch, task = next(callers, None), running_worker_task(next(callers, None))
        if os.getpid() == setup.pid:  # The worker is a thread.
            return _receive(setup.iterator_id, task, notes, batch)
        # Only torch's own fetcher and main loop are sure to pickle the envelope without looking into it.
        if task is not None and is_fetch(fetch):
            return _Envelope(setup.iterator_id, task, notes, batch)
    return batch
