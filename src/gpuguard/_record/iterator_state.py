"""Follows one DataLoader iterator, to pair each batch that it delivers with the indices that it asked for."""

import math
import os
from typing import Any

from torch.utils.data import default_collate, default_convert

from .._guard import Guard
from .._torch.private.loader import DATASET, batches_delivered, iterator_facts, overrides_next_index, worker_tasks
from .._torch.private.state import DisableTorchFunction
from . import array_copies
from .array_copies import Kept
from .delivery import Delivery, Source
from .noting_collate import CollateSetup, NotingCollate
from .record import Record
from .sampler_indices import copy_indices
from .snapshot import BATCH_LIMITS, EACH, Snapshot

_MAX_KEPT_FIELDS = 4  # Each may hold a file descriptor.
_MAX_UNCLAIMED = 64


class IteratorState:
    """Each method is given the iterator, since holding it here would keep its workers alive."""

    def __init__(self, iterator: object, record: Record, guard: Guard) -> None:
        facts = iterator_facts(iterator)
        self._record = record
        self._guard = guard
        self._has_workers = facts.has_workers
        self._pins_memory = facts.pins_memory
        self._knows_indices = not overrides_next_index(iterator)
        self._source = Source(
            id(facts.dataset),
            collates=facts.collates,
            has_custom_collate=facts.collate_fn is not default_collate and facts.collate_fn is not default_convert,
            is_stream=facts.is_stream,
        )
        self._source.add_holder(facts.dataset, None, record.release_orphans)
        self._source.add_holder(iterator, DATASET, record.release_orphans)
        #: The samples' notes of the batches that are on their way, by task. Without workers, the one task is None.
        self.notes: dict[int | None, bytes] = {}
        self._indices: dict[int | None, object] = {}

    def note_loader(self, iterator: object, loader: object) -> None:
        """Remember the loader, since a trainer uses an epoch's last batches after their iterator is gone."""
        self._source.add_holder(loader, "dataset", self._record.release_orphans)

    def wrap_collate(self, iterator: object, collate: Any) -> object:
        """Return the collate function that the iterator should use."""
        takes_notes = self._source.collates and self._source.has_custom_collate
        # Even with no notes to take, the wrapper is what brings the note on a failed read to a spawned worker.
        if takes_notes or self._has_workers:
            setup = CollateSetup(id(iterator), os.getpid(), self._has_workers, takes_notes)
            return NotingCollate(collate, setup, self._guard)
        return collate

    def note_request(self, iterator: object, indices: object) -> None:
        """Remember the indices that the sampler has just yielded."""
        task = None
        if self._has_workers:
            task, pending = worker_tasks(iterator)
            if task == 0:  # Persistent workers have begun another epoch, and what was left of the last is dropped.
                self._indices.clear()
                self.notes.clear()
            elif len(self._indices) > len(pending) + _MAX_UNCLAIMED:  # A subclass delivers the batches in its own way.
                self._take_finished(iterator)
        self._indices[task] = copy_indices(indices, is_batch=self._source.collates) if self._knows_indices else None

    def note_failure(self, iterator: object, error: object) -> None:
        """Forget the indices of a batch that could not be read, since the program may go on to the next."""
        self._take_finished(iterator)

    def _take_finished(self, iterator: object) -> tuple[object, bytes]:
        """Return the indices and the notes of the batch that has just been delivered, or has failed."""
        if not self._has_workers:
            return self._indices.pop(None, None), self.notes.pop(None, b"")
        next_task, pending = worker_tasks(iterator)
        finished = [task for task in self._indices if task not in pending and task != next_task]
        indices = [self._indices.pop(task) for task in finished]
        notes = [self.notes.pop(task) for task in finished if task in self.notes]
        # The tasks that a stream's exhausted workers were given end too, with no batch. A stream's are all alike.
        is_known = len(indices) == 1 or (indices and self._source.is_stream)
        return (indices[0] if is_known else None), (notes[0] if is_known and len(notes) == 1 else b"")

    def note_delivery(self, iterator: object, batch: object) -> None:
        """Record the batch that has just been delivered."""
        indices, notes = self._take_finished(iterator)
        source = self._source
        # Only a custom collate function makes lists with an item for each sample.
        batch_size = len(indices) if source.has_custom_collate and type(indices) is list else -1
        with DisableTorchFunction():
            snapshot = Snapshot(batch, BATCH_LIMITS, batch_size)
            delivery = Delivery(source, batches_delivered(iterator), indices, snapshot, notes)
            if snapshot.large:
                delivery.kept = _keep_large_labels(snapshot, self._pins_memory)
        self._record.add(delivery)


def _keep_large_labels(snapshot: Snapshot, is_pinned: bool) -> dict[int, Kept]:
    """Keep the large fields that may be labels. Images are let go, or else the largest float field, as the input."""
    labels: list[tuple[int, int, str]] = []  # the number of values, the position and the dtype of each
    floats: list[tuple[int, int, str]] = []
    has_images = False
    for position in snapshot.large:
        path, _, dtype_name, shape, _ = snapshot.leaves[position]
        if array_copies.is_image_batch(dtype_name, shape):
            has_images = True
        elif EACH not in path:
            (floats if array_copies.is_float(dtype_name) else labels).append((math.prod(shape), position, dtype_name))
    labels += floats if has_images else sorted(floats)[:-1]
    kept = {
        position: array_copies.keep(snapshot.large[position], dtype_name, is_pinned=is_pinned)
        for _, position, dtype_name in labels[:_MAX_KEPT_FIELDS]
    }
    return {position: value for position, value in kept.items() if value is not None}
