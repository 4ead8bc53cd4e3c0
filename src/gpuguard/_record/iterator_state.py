"""Follows one DataLoader iterator, to pair each batch that it delivers with the indices that it asked for."""

import math
import os
import time
from collections.abc import Iterable
from typing import Any

from torch.utils.data import default_collate, default_convert

from .._guard import Guard
from .._torch.private import loader
from .._torch.private.state import DisableTorchFunction
from .array_copies import copy_large, is_float
from .delivery import Delivery, Source
from .failures import LONG_WAIT, Cause, Failure, OnFailure
from .layouts import reference_that_removes
from .noting_collate import CollateSetup, NotingCollate, mailboxes
from .record import MAX_LARGE_BYTES, Record
from .sampler_indices import pack_indices, unpack_indices
from .snapshot import BATCH_LIMITS, EACH, Leaf, Snapshot

_MAX_LARGE_FIELDS = 4
_MAX_UNCLAIMED = 64
_SECONDS_UNTIL_SIGCHLD = 1


class IteratorState:
    """Each method is given the iterator, since holding it here would keep its workers alive."""

    def __init__(self, iterator: object, record: Record, guard: Guard, on_failure: OnFailure) -> None:
        facts = loader.iterator_facts(iterator)
        self._record = record
        self._guard = guard
        self._on_failure = on_failure
        self._has_workers = facts.has_workers
        self._knows_indices = not loader.overrides_next_index(iterator)
        self._is_stacked = facts.collate_fn is default_collate and facts.collates
        self._has_sampled = False
        self.source = Source(
            facts.dataset,
            collates=facts.collates,
            has_custom_collate=facts.collate_fn is not default_collate and facts.collate_fn is not default_convert,
            is_stream=facts.is_stream,
        )
        self.source.add_holder(iterator, loader.DATASET)
        # Of the batches that are on their way, by task. Without workers, the one task is None.
        self._indices: dict[int | None, bytes] = {}
        self._notes: dict[int | None, bytes] = {}
        self._mailbox_remover = reference_that_removes(iterator, mailboxes)
        mailboxes[id(iterator)] = self._notes

    def note_loader(self, iterator: object, data_loader: object) -> None:
        """Remember the loader, since a trainer uses an epoch's last batches after their iterator is gone."""
        self.source.add_holder(data_loader, "dataset")

    def wrap_collate(self, iterator: object, collate: Any) -> object:
        """Return the collate function that the iterator should use."""
        takes_notes = self.source.collates and self.source.has_custom_collate
        # Even with no notes to take, the wrapper is what brings the note on a failed read to a spawned worker.
        if takes_notes or self._has_workers:
            setup = CollateSetup(id(iterator), os.getpid(), self._has_workers, takes_notes, self._on_failure)
            return NotingCollate(collate, setup, self._guard)
        return collate

    def note_request(self, iterator: object, indices: object) -> None:
        """Remember the indices that the sampler has just yielded."""
        if not self._has_sampled:  # The sampler has now measured the dataset.
            self._has_sampled = True
            self.source.length = loader.sampled_length(iterator)
        task = None
        if self._has_workers:
            task, pending = loader.worker_tasks(iterator)
            if task == 0:  # Persistent workers have begun another epoch, and what was left of the last is dropped.
                self._indices.clear()
                self._notes.clear()
            elif len(self._indices) > len(pending) + _MAX_UNCLAIMED:  # A subclass delivers the batches in its own way.
                self._take_finished(iterator)
        if self._knows_indices:
            # The length is known only from torch's own samplers, whose indices need no checking.
            self._indices[task] = pack_indices(indices, self.source.collates, self.source.length is not None)
        else:
            self._indices[task] = b""

    def _take_finished(self, iterator: object) -> tuple[bytes, bytes]:
        """Return the indices and the notes of the batch that has just been delivered, or has failed."""
        if not self._has_workers:
            return self._indices.pop(None, b""), self._notes.pop(None, b"")
        next_task, pending = loader.worker_tasks(iterator)
        finished = [task for task in self._indices if task not in pending and task != next_task]
        indices = [self._indices.pop(task) for task in finished]
        notes = [self._notes.pop(task) for task in finished if task in self._notes]
        # The tasks that a stream's exhausted workers were given end too, with no batch. A stream's are all alike.
        is_known = len(indices) == 1 or (indices and self.source.is_stream)
        return (indices[0] if is_known else b""), (notes[0] if is_known and len(notes) == 1 else b"")

    def note_delivery(self, iterator: object, batch: object) -> None:
        """Record the batch that has just been delivered."""
        indices, notes = self._take_finished(iterator)
        # Only a custom collate function makes lists with an item for each sample.
        asked = unpack_indices(indices) if self.source.has_custom_collate else None
        with DisableTorchFunction():
            snapshot = Snapshot(batch, BATCH_LIMITS, len(asked) if type(asked) is list else -1, self._is_stacked)
            delivery = Delivery(self.source, loader.batches_delivered(iterator), indices, snapshot, notes)
            if snapshot.large:
                delivery.large = _copy_large_labels(snapshot)
        self._record.add(delivery)

    def note_error(self, iterator: object, error_and_wait: tuple[BaseException, float]) -> None:
        """Handle what the iterator has raised in place of a batch. The program may go on to the next."""
        error, seconds = error_and_wait
        indices, _ = self._take_finished(iterator)
        if isinstance(error, StopIteration):
            self._record.end_epoch()
        elif not self._has_workers:
            return  # The fetcher has seen the error, and knows more.
        elif isinstance(error, KeyboardInterrupt):
            if seconds >= LONG_WAIT:
                self._report(error, Cause.INTERRUPT, self._being_read(iterator))
        elif loader.dead_workers(error):
            self.note_death(iterator, error)
        elif loader.is_timeout(error):
            self._report(error, Cause.TIMEOUT, self._being_read(iterator))
        elif indices:
            self._report(error, Cause.READ_IN_WORKER, [indices])
        elif isinstance(error, OSError | EOFError) and loader.has_dying_worker(iterator):
            # The worker died while a batch of its was being received. torch's handler of SIGCHLD is about to raise
            # the real error, which gets the samples only if the iterator is still there.
            time.sleep(_SECONDS_UNTIL_SIGCHLD)

    def note_death(self, iterator: object, error: BaseException) -> None:
        """Report all that a dead worker still owed. Whether it had finished some of those batches is not known."""
        if self._has_workers:
            owed = loader.unreceived_tasks(iterator)
            tasks = [task for pid in loader.dead_workers(error) for task in owed.get(pid, ())]
            self._report(error, Cause.DEATH, (self._indices.get(task, b"") for task in tasks))

    def _being_read(self, iterator: object) -> list[bytes]:
        """Return the first batch that each worker owes. After a long wait, none is finished and only on its way."""
        return [self._indices.get(tasks[0], b"") for tasks in loader.unreceived_tasks(iterator).values()]

    def _report(self, error: BaseException, cause: Cause, batches: Iterable[bytes]) -> None:
        asked = map(unpack_indices, batches)
        indices = [index for batch in asked for index in (batch if isinstance(batch, list) else [batch])]
        self._on_failure(Failure(error, cause, self.source.dataset(), self.source.length, indices))


def _copy_large_labels(snapshot: Snapshot) -> dict[int, Leaf]:
    """Copy the large fields that may be labels. Images are left out, or else the largest float field, as the input."""
    labels: list[tuple[int, int]] = []  # the number of values and the position of each
    floats: list[tuple[int, int]] = []
    has_images = False
    for position in snapshot.large:
        path, _, dtype_name, shape, _ = snapshot.leaves[position]
        # A loader gives colour images or videos in bytes if the GPU is to normalize them.
        if dtype_name == "uint8" and len(shape) > 3 and 3 in (shape[1], shape[-3], shape[-1]):
            has_images = True
        elif EACH not in path:
            (floats if is_float(dtype_name) else labels).append((math.prod(shape), position))
    labels += floats if has_images else sorted(floats)[:-1]
    copies = {}
    room = MAX_LARGE_BYTES
    for _, position in labels[:_MAX_LARGE_FIELDS]:
        path, item, dtype_name, shape, _ = snapshot.leaves[position]
        if copy := copy_large(snapshot.large[position], dtype_name, room):
            dtype_name, data = copy
            copies[position] = path, item, dtype_name, shape, data
            room -= len(data)
    return copies
