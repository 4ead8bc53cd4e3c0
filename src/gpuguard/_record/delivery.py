"""What the record holds of one batch, and of the loader that it came from."""

import contextlib
import weakref
from typing import Any

from .._torch import clock
from .._torch.private import loader
from .._torch.private.state import count_graph_nodes
from .layouts import kind_of
from .snapshot import Leaf, Snapshot

_BYTES_FOR_A_LEAF = 400  # What Python spends on the tuples around the data.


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
