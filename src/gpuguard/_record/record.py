"""The latest batches of each dataset, within a fixed budget of memory."""

import threading
from collections import OrderedDict, deque

from .delivery import Delivery, Source

# A trainer fetches a whole gradient accumulation ahead, and an asynchronous finding comes later still.
_MAX_BATCHES = 256
_MAX_BYTES = 44 * 2**20
# Every batch counts as so many bytes at least, which bounds the time of a search through many datasets.
_LEAST_COST = _MAX_BYTES // 2048
# Past this many datasets, one that the program has dropped makes room for a new one. Past the next, any does.
_USUAL_DATASETS = 8
_MAX_DATASETS = 512
#: Large fields are kept for the latest few batches, as far as they fit into this. Trainers read ahead, and a GPU's
#: assert is raised a batch late.
MAX_LARGE_BYTES = 12 * 2**20
_MAX_WITH_LARGE_FIELDS = 4


class _History:
    """One dataset's batches, over all of its epochs."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.deliveries: deque[Delivery] = deque()
        self.delivered = 0
        self.cost = 0


class Record:
    """Ctrl-C can arrive at any call. So no call stands between a change to the batches and the change to their cost."""

    def __init__(self) -> None:
        self._delivered = 0
        self._histories: OrderedDict[int, _History] = OrderedDict()  # by the dataset's id, from the least recently used
        self._cost = 0
        self._with_large_fields: deque[Delivery] = deque()
        self._large_cost = 0
        self._lock = threading.RLock()

    def add(self, delivery: Delivery) -> None:
        with self._lock:
            history = self._histories.get(delivery.source.dataset_id)
            if history is None or history.source is not delivery.source:
                history = self._start_epoch(delivery.source)
            delivery.number = self._delivered = self._delivered + 1
            delivery.earlier = history.delivered
            history.delivered += 1
            delivery.cost = max(delivery.cost, _LEAST_COST)
            history.cost += delivery.cost
            self._cost += delivery.cost
            history.deliveries.append(delivery)
            if len(history.deliveries) > _MAX_BATCHES:
                self._drop_oldest(history)
            if delivery.large:
                self._with_large_fields.append(delivery)
                self._trim_large_fields(_MAX_WITH_LARGE_FIELDS)
            # The largest history gives way, so that a long validation does not push out the training batches.
            while self._cost + self._large_cost > _MAX_BYTES:
                self._drop_oldest(max(self._histories.values(), key=lambda other: other.cost))

    def _start_epoch(self, source: Source) -> _History:
        history = self._histories.get(source.dataset_id)
        # A new dataset may have been given the id of one that is gone.
        if history is not None and history.source.dataset() is None:
            self._forget(history)
        elif history is None and len(self._histories) >= _USUAL_DATASETS:
            is_full = len(self._histories) >= _MAX_DATASETS
            stale = (other for other in self._histories.values() if is_full or other.source.dataset() is None)
            if oldest := next(stale, None):
                self._forget(oldest)
        history = self._histories.setdefault(source.dataset_id, _History(source))
        history.source = source
        self._histories.move_to_end(source.dataset_id)
        return history

    def _forget(self, history: _History) -> None:
        self._cost -= history.cost
        del self._histories[history.source.dataset_id]

    def _drop_oldest(self, history: _History) -> None:
        cost = history.deliveries[0].cost
        history.cost -= cost
        self._cost -= cost
        del history.deliveries[0]

    def _trim_large_fields(self, most: int) -> None:
        """Let go of the copies of large fields, except those of the latest few batches."""
        holders = self._with_large_fields
        while True:
            self._large_cost = sum(len(leaf[-1]) for holder in holders for leaf in holder.large.values())
            if len(holders) <= most and self._large_cost <= MAX_LARGE_BYTES:
                return
            holders.popleft().large = {}

    def end_epoch(self) -> None:
        """Keep the large fields of the last batch only, which a trainer that reads ahead has yet to use."""
        with self._lock:
            self._trim_large_fields(1)

    def deliveries(self) -> list[Delivery]:
        """Return the recorded batches of all loaders, newest first."""
        with self._lock:
            deliveries = [delivery for history in self._histories.values() for delivery in history.deliveries]
        return sorted(deliveries, key=lambda delivery: -delivery.number)
