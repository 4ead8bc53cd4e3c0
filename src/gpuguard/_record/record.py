"""The latest batches of each dataset, within a fixed budget of memory and of file descriptors."""

import threading
from collections import deque

from .._diagnose.samples.batch import Batch
from .._fork import never_free
from .._torch.private.dynamo import hidden_from_dynamo
from .delivery import Delivery, Source

# A trainer fetches a whole gradient accumulation ahead, and an asynchronous finding comes later still.
_MAX_BATCHES = 256
_MAX_BYTES = 48 * 2**20
_MAX_DATASETS = 8
# A tensor from a worker holds a file descriptor and its part of /dev/shm.
_BATCHES_WITH_LARGE_FIELDS = 2


class _History:
    """One dataset's batches, over all of its epochs."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.deliveries: deque[Delivery] = deque()
        self.delivered = 0
        self.cost = 0


class Record:
    def __init__(self) -> None:
        #: The number of the latest batch, or 0 before the first.
        self.newest_number = 0
        self._histories: dict[int, _History] = {}  # by the dataset's id
        self._with_large_fields: deque[Delivery] = deque()
        self._cost = 0
        self._lock = threading.RLock()

    def add(self, delivery: Delivery) -> None:
        with self._lock:
            history = self._history_of(delivery.source)
            self.newest_number += 1
            delivery.number = self.newest_number
            delivery.earlier = history.delivered
            history.delivered += 1
            history.deliveries.append(delivery)
            history.cost += delivery.cost
            self._cost += delivery.cost
            if len(history.deliveries) > _MAX_BATCHES:
                self._drop_oldest(history)
            # The largest history gives way, so that a long validation does not push out the training batches.
            while self._cost > _MAX_BYTES:
                self._drop_oldest(max(self._histories.values(), key=lambda other: other.cost))
            self._with_large_fields.append(delivery)
            if len(self._with_large_fields) > _BATCHES_WITH_LARGE_FIELDS:
                self._with_large_fields.popleft().kept = {}

    def _history_of(self, source: Source) -> _History:
        history = self._histories.get(source.dataset_id)
        if history is not None and history.source is source:
            return history
        if history is not None and history.source.dataset() is not None:
            history.source = source
            return history
        # A new dataset may have been given the id of one that is gone.
        if history is not None or len(self._histories) >= _MAX_DATASETS:
            stale = history or min(self._histories.values(), key=_newest_number)
            self._cost -= self._histories.pop(stale.source.dataset_id).cost
        return self._histories.setdefault(source.dataset_id, _History(source))

    def _drop_oldest(self, history: _History) -> None:
        cost = history.deliveries.popleft().cost
        history.cost -= cost
        self._cost -= cost

    @hidden_from_dynamo
    def release_orphans(self, _freed: object) -> None:
        """Let go of the large fields of a dataset that the program has dropped. A weak reference calls this."""
        for delivery in self._with_large_fields.copy():
            if delivery.source.dataset() is None:
                delivery.kept = {}

    def release_large_fields(self) -> None:
        """Let go of all large fields at once. The record refers to itself, so only the garbage collector frees it."""
        for delivery in self._with_large_fields.copy():
            delivery.kept = {}

    def never_free(self) -> None:
        """Keep this record for good, in a forked child. Freeing a pinned tensor there calls CUDA, which aborts."""
        never_free([delivery.kept for delivery in self._with_large_fields])

    def batches(self) -> list[Batch]:
        return [Batch(delivery) for delivery in self.deliveries()]

    def deliveries(self) -> list[Delivery]:
        """Return the recorded batches of all loaders, newest first."""
        with self._lock:
            deliveries = [delivery for history in self._histories.values() for delivery in history.deliveries]
        return sorted(deliveries, key=lambda delivery: -delivery.number)


def _newest_number(history: _History) -> int:
    return history.deliveries[-1].number if history.deliveries else 0
