"""The latest batches of all loaders, within a fixed budget of memory, and what is held of each and of its loader."""

import contextlib
import threading
import weakref
from collections import deque
from typing import Any

from .._torch import clock
from .._torch.private import loader
from .._torch.private.state import count_graph_nodes
from .layouts import kind_of
from .snapshot import Leaf, Snapshot

_BYTES_FOR_A_LEAF = 400  # What Python spends on the tuples around the data.
# A trainer fetches a whole gradient accumulation ahead, from any number of loaders.
_MAX_BATCHES = 512
_MAX_BYTES = 44 * 2**20
#: Large fields are kept for the latest few batches, as far as they fit into this. Trainers read ahead, and a GPU's
#: assert is raised a batch late.
MAX_LARGE_BYTES = 12 * 2**20
_MAX_WITH_LARGE_FIELDS = 4


class Source(loader.IteratorFacts):
    """Where the batches of one DataLoader iterator come from. It keeps nothing of the user's alive."""

    def __init__(self, iterator: object) -> None:
        super().__init__(iterator)
        dataset = loader.attribute(iterator, loader.DATASET)
        self.dataset_id = id(dataset)
        #: Whether the dataset is given a batch's indices at once, and so may return its samples in another order.
        self.reads_batches = any("__getitems__" in vars(cls) for cls in type(dataset).__mro__)
        #: The dataset's length, if torch's own sampler was seen to obtain it.
        self.length: int | None = None
        self._holders: list[tuple[weakref.ref[Any], str | None]] = []
        self.add_holder(dataset)
        self.add_holder(iterator, loader.DATASET)

    def add_holder(self, holder: object, attribute: str | None = None) -> None:
        """Refer weakly to the dataset, or to an object that has it as an attribute.

        Only its iterator or its loader can lead to a list, which cannot be referred to weakly, and to an array or a
        tensor, which could then not be resized or swapped.
        """
        if kind_of(holder) not in ("array", "tensor"):
            with contextlib.suppress(TypeError):
                self._holders.append((weakref.ref(holder), attribute))

    def dataset(self) -> object:
        """Return the dataset, or None if the program has dropped it."""
        for reference, attribute in self._holders:
            holder = reference()
            dataset = holder if holder is None or attribute is None else vars(holder).get(attribute)
            if id(dataset) == self.dataset_id:
                return dataset
        return None


class Delivery:
    """What is copied of a batch as the loader delivers it. Nothing is decoded until there is a finding."""

    def __init__(self, source: Source, position: int, indices: bytes, snapshot: Snapshot, samples: bytes) -> None:
        self.source = source
        #: Its place in its epoch.
        self.position = position
        #: What the sampler yielded, packed. For a stream, that is a list of None.
        self.indices = indices
        self.leaves = snapshot.leaves
        #: The notes on the samples, if a custom collate function made the batch.
        self.samples = samples
        #: Whole copies that take the place of some probes among the leaves. Only the latest batches keep theirs.
        self.large: dict[int, Leaf] = {}
        #: How many batches of the same dataset came before it.
        self.earlier = 0
        #: How many nodes autograd had made on this thread. Batches that were fetched together have the same count.
        self.graph_nodes = count_graph_nodes()
        #: How many backward passes had begun.
        self.backward_passes = clock.backward_passes
        #: About how many bytes it takes.
        self.cost = snapshot.cost + _BYTES_FOR_A_LEAF * len(self.leaves) + len(indices) + len(samples)


class Record:
    """Ctrl-C can arrive at any call. So no call stands between a change to the batches and the change to their cost."""

    def __init__(self) -> None:
        self._deliveries: deque[Delivery] = deque()
        self._cost = 0
        #: The `large` of each batch that has any. Holding the batch itself would keep it after it has left the record.
        self._large_fields: deque[dict[int, Leaf]] = deque()
        self._large_cost = 0
        #: By a dataset's id, its latest source and how many batches it has given, from the least recently started.
        self._datasets: dict[int, tuple[Source, int]] = {}
        self._lock = threading.RLock()

    def add(self, delivery: Delivery) -> None:
        source = delivery.source
        with self._lock:
            latest, count = self._datasets.get(source.dataset_id, (None, 0))
            delivery.earlier = count if latest is source else self._start_epoch(source.dataset_id)
            self._datasets[source.dataset_id] = source, delivery.earlier + 1
            self._cost += delivery.cost
            self._deliveries.append(delivery)
            if delivery.large:
                self._large_fields.append(delivery.large)
                self._trim_large_fields(_MAX_WITH_LARGE_FIELDS)
            while len(self._deliveries) > _MAX_BATCHES or self._cost + self._large_cost > _MAX_BYTES:
                self._cost -= self._deliveries[0].cost
                del self._deliveries[0]

    def _start_epoch(self, dataset_id: int) -> int:
        """Return how many batches a dataset has given in its earlier epochs."""
        latest, count = self._datasets.pop(dataset_id, (None, 0))
        if len(self._datasets) >= _MAX_BATCHES:
            del self._datasets[next(iter(self._datasets))]
        if latest is not None and latest.dataset() is not None:
            return count
        # A new dataset may have been given the id of one that is gone.
        kept = deque(other for other in self._deliveries if other.source.dataset_id != dataset_id)
        self._deliveries, self._cost = kept, sum(other.cost for other in kept)
        return 0

    def _trim_large_fields(self, most: int) -> None:
        """Let go of the copies of large fields, except those of the latest few batches."""
        while True:
            self._large_cost = sum(len(leaf[-1]) for copies in self._large_fields for leaf in copies.values())
            if len(self._large_fields) <= most and self._large_cost <= MAX_LARGE_BYTES:
                return
            self._large_fields[0].clear()
            del self._large_fields[0]

    def end_epoch(self) -> None:
        """Keep the large fields of the last batch only, which a trainer that reads ahead has yet to use."""
        with self._lock:
            self._trim_large_fields(1)

    def deliveries(self) -> list[Delivery]:
        """Return the recorded batches, newest first."""
        with self._lock:
            return list(reversed(self._deliveries))
