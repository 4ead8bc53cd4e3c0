"""What the record holds of one batch, and of the loader that it came from."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from .._torch import clock
from .._torch.private.state import count_graph_nodes
from .array_copies import Kept
from .snapshot import Snapshot

_BYTES_FOR_A_LEAF = 300  # What Python spends on the tuples around the data.
_BYTES_FOR_AN_INDEX = 40


class Source:
    """Where the batches of one DataLoader iterator come from. It keeps nothing of the user's alive."""

    def __init__(self, dataset_id: int, *, collates: bool, has_custom_collate: bool, is_stream: bool) -> None:
        self.dataset_id = dataset_id
        #: False for `batch_size=None`, where the loader hands over what the dataset returns.
        self.collates = collates
        self.has_custom_collate = has_custom_collate
        self.is_stream = is_stream
        #: The dataset's length, if torch's own sampler was seen to obtain it.
        self.length: int | None = None
        self._holders: list[tuple[weakref.ref[Any], str | None]] = []

    def add_holder(self, holder: object, attribute: str | None, on_freed: Callable[[object], None]) -> None:
        """Refer weakly to the dataset, or to an object that has it as an attribute.

        A list cannot be referred to weakly, so only its iterator or its loader can lead to it.
        """
        with contextlib.suppress(TypeError):
            self._holders.append((weakref.ref(holder, on_freed), attribute))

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

    __slots__ = (
        "backward_passes",
        "cost",
        "earlier",
        "graph_nodes",
        "indices",
        "kept",
        "leaves",
        "number",
        "position",
        "samples",
        "source",
    )

    def __init__(self, source: Source, position: int, indices: object, snapshot: Snapshot, samples: bytes) -> None:
        self.source = source
        #: Its place in its epoch.
        self.position = position
        #: What the sampler yielded. For a stream, that is a list of None.
        self.indices = indices
        self.leaves = snapshot.leaves
        #: The notes on the samples, if a custom collate function made the batch.
        self.samples = samples
        #: The large arrays that can still be read, by the position of their leaves.
        self.kept: dict[int, Kept] = {}
        #: Its place among the batches of all loaders.
        self.number = 0
        #: How many batches of the same dataset came before it.
        self.earlier = 0
        #: How many nodes autograd had made on this thread. Batches that were fetched together have the same count.
        self.graph_nodes = count_graph_nodes()
        #: How many backward passes had begun.
        self.backward_passes = clock.backward_passes
        #: About how many bytes it takes.
        self.cost = snapshot.copied_bytes + _BYTES_FOR_A_LEAF * len(self.leaves) + len(samples)
        if type(indices) is list:
            self.cost += _BYTES_FOR_AN_INDEX * len(indices)
