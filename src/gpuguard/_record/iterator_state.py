"""Follows one DataLoader iterator, to pair each batch with the indices that it asked for and with its samples' notes.

The notes are each sample's small fields, before a custom collate function sorts, pads or concatenates them.
A worker's notes travel with its batch, in an envelope that opens itself as it is unpickled. So whatever reads the
workers' queue gets the bare batch, and no shared memory, descriptor or thread is needed on any platform.
"""

import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import wrapt

from .._guard import Guard
from .._torch.frames import outward
from .._torch.private import loader
from .._torch.private.dynamo import hidden_from_dynamo, skipped_by_dynamo
from .._torch.private.state import DisableTorchFunction, is_jit_tracing
from .array_copies import copy_large
from .delivery import MAX_LARGE_BYTES, Delivery, Record, Source
from .failures import LONG_WAIT, Cause, Failure, OnFailure, watch_reads
from .layouts import reference_that_removes
from .plain_values import unpack
from .sampler_indices import pack_indices
from .snapshot import BATCH_LIMITS, EACH, Leaf, Snapshot, pack_samples

_MAX_LARGE_FIELDS = 4
_MAX_UNCLAIMED = 64
_SECONDS_UNTIL_SIGCHLD = 1
_MAX_WAITING_BYTES = 8 * 2**20
_WRAPPERS = ("gpuguard.", "wrapt.")

#: For each live iterator by its id, the notes of the batches that are not yet delivered, by their tasks' numbers.
#: An iterator that has no workers has the one task None.
mailboxes: dict[int, dict[int | None, bytes]] = {}


class IteratorState:
    def __init__(self, reference: weakref.ref[object], record: Record, guard: Guard, on_failure: OnFailure) -> None:
        #: It is weak, since holding the iterator would keep its workers alive.
        self.iterator = reference
        iterator = reference()
        self.source = Source(iterator)
        self._record = record
        self._guard = guard
        self._on_failure = on_failure
        self._has_sampled = False
        # Of the batches that are on their way, by task. Without workers, the one task is None.
        self._indices: dict[int | None, bytes] = {}
        self._notes: dict[int | None, bytes] = {}
        self._mailbox_remover = reference_that_removes(iterator, mailboxes)
        mailboxes[id(iterator)] = self._notes

    def note_loader(self, data_loader: object) -> None:
        """Remember the loader, since a trainer uses an epoch's last batches after their iterator is gone."""
        self.source.add_holder(data_loader, "dataset")

    def wrap_collate(self, collate: Any) -> object:
        """Return the collate function that the iterator should use."""
        takes_notes = self.source.collates and self.source.has_custom_collate
        # Even with no notes to take, the wrapper is what brings the note on a failed read to a spawned worker.
        if not takes_notes and not self.source.has_workers:
            return collate
        setup = CollateSetup(id(self.iterator()), os.getpid(), self.source.has_workers, takes_notes, self._on_failure)
        return NotingCollate(collate, setup, self._guard)

    def note_request(self, indices: object) -> None:
        """Remember the indices that the sampler has just yielded."""
        if not self._has_sampled:  # The sampler has now measured the dataset.
            self._has_sampled = True
            self.source.length = loader.sampled_length(self.iterator())
        task = None
        if self.source.has_workers:
            task, pending = loader.worker_tasks(self.iterator())
            if task == 0:  # Persistent workers have begun another epoch, and what was left of the last is dropped.
                self._indices.clear()
                self._notes.clear()
            elif len(self._indices) > len(pending) + _MAX_UNCLAIMED:  # A subclass delivers the batches in its own way.
                self._take_finished()
        # The length is known only from torch's own samplers, whose indices need no checking.
        packed = pack_indices(indices, self.source.collates, self.source.length is not None)
        self._indices[task] = packed if self.source.has_known_indices else b""

    def _take_finished(self) -> tuple[bytes, bytes]:
        """Return the indices and the notes of the batch that has just been delivered, or has failed."""
        if not self.source.has_workers:
            return self._indices.pop(None, b""), self._notes.pop(None, b"")
        next_task, pending = loader.worker_tasks(self.iterator())
        finished = [task for task in self._indices if task not in pending and task != next_task]
        indices = [self._indices.pop(task) for task in finished]
        notes = [self._notes.pop(task) for task in finished if task in self._notes]
        # The tasks that a stream's exhausted workers were given end too, with no batch. A stream's are all alike.
        is_known = len(indices) == 1 or (indices and self.source.is_stream)
        return (indices[0] if is_known else b""), (notes[0] if is_known and len(notes) == 1 else b"")

    def note_delivery(self, batch: object) -> None:
        """Record the batch that has just been delivered."""
        indices, notes = self._take_finished()
        position = loader.attribute(self.iterator(), loader.BATCHES_DELIVERED)
        # Only a custom collate function makes lists with an item for each sample.
        asked = unpack(indices) if self.source.has_custom_collate else None
        with DisableTorchFunction():
            snapshot = Snapshot(batch, BATCH_LIMITS, len(asked) if type(asked) is list else -1, self.source.is_stacked)
            delivery = Delivery(self.source, position, indices, snapshot, notes)
            if snapshot.large:
                delivery.large = _copy_large_labels(snapshot)
        self._record.add(delivery)

    def note_error(self, error_and_wait: tuple[BaseException, float]) -> None:
        """Handle what the iterator has raised in place of a batch. The program may go on to the next."""
        error, seconds = error_and_wait
        indices, _ = self._take_finished()
        if isinstance(error, StopIteration):
            self._record.end_epoch()
        elif not self.source.has_workers:
            return  # The fetcher has seen the error, and knows more.
        elif isinstance(error, KeyboardInterrupt):
            if seconds >= LONG_WAIT:
                self._report(error, Cause.INTERRUPT, self._being_read())
        elif loader.dead_workers(error):
            self.note_death(error)
        elif loader.is_timeout(error):
            self._report(error, Cause.TIMEOUT, self._being_read())
        elif indices:
            self._report(error, Cause.READ_IN_WORKER, [indices])
        elif isinstance(error, OSError | EOFError) and loader.has_dying_worker(self.iterator()):
            # The worker died while a batch of its was being received. torch's handler of SIGCHLD is about to raise
            # the real error, which gets the samples only if the iterator is still there.
            time.sleep(_SECONDS_UNTIL_SIGCHLD)

    def note_death(self, error: BaseException) -> None:
        """Report all that a dead worker still owed. Whether it had finished some of those batches is not known."""
        if self.source.has_workers:
            owed = loader.unreceived_tasks(self.iterator())
            tasks = [task for pid in loader.dead_workers(error) for task in owed.get(pid, ())]
            self._report(error, Cause.DEATH, (self._indices.get(task, b"") for task in tasks))

    def _being_read(self) -> list[bytes]:
        """Return the first batch that each worker owes. After a long wait, none is finished and only on its way."""
        return [self._indices.get(tasks[0], b"") for tasks in loader.unreceived_tasks(self.iterator()).values()]

    def _report(self, error: BaseException, cause: Cause, batches: Iterable[bytes]) -> None:
        asked = map(unpack, batches)
        indices = [index for batch in asked for index in (batch if isinstance(batch, list) else [batch])]
        self._on_failure(Failure(error, cause, self.source.dataset(), self.source.length, indices))


def _copy_large_labels(snapshot: Snapshot) -> dict[int, Leaf]:
    """Copy the large fields that may be labels. The largest one is the input if it holds floats."""
    large = {position: leaf for position in snapshot.large if EACH not in (leaf := snapshot.leaves[position])[0]}
    largest = max(large, key=lambda position: math.prod(large[position][3]), default=None)
    integers_first = sorted(large.items(), key=lambda pair: "float" in pair[1][2])
    copies: dict[int, Leaf] = {}
    room = MAX_LARGE_BYTES
    for position, (path, item, dtype_name, shape, _) in integers_first[:_MAX_LARGE_FIELDS]:
        # A loader gives colour images or videos in bytes if the GPU is to normalize them.
        is_image = dtype_name == "uint8" and len(shape) > 3 and 3 in (shape[1], shape[-3], shape[-1])
        is_input = is_image or (position == largest and "float" in dtype_name)
        if not is_input and (copy := copy_large(snapshot.large[position], dtype_name, room)):
            dtype_name, data = copy
            copies[position] = path, item, dtype_name, shape, data
            room -= len(data)
    return copies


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
            watch_reads(guard, setup.on_failure, lambda dataset: None)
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
        fetch, task = next(callers, None), loader.running_worker_task(next(callers, None))
        if os.getpid() == setup.pid:  # The worker is a thread.
            return _receive(setup.iterator_id, task, notes, batch)
        # Only torch's own fetcher and main loop are sure to pickle the envelope without looking into it.
        if task is not None and loader.is_fetch(fetch):
            return _Envelope(setup.iterator_id, task, notes, batch)
    return batch
