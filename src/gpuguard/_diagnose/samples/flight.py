"""Says which of the recorded batches a step may be working on. Those are the batches in flight.

The last batch is not always the current one: accelerate reads one ahead, and a trainer fetches a whole gradient
accumulation at once. That shows in the record as several deliveries with no backward pass and no new graph between
them. A loop that builds no graph leaves no such trace, so all of its batches count as in flight.
"""

import itertools
from collections.abc import Iterable, Sequence

from .batch import Batch

# A loader that has been idle for more backward passes than this, for each batch that it gave, does not feed the model.
_MAX_PASSES_FOR_A_BATCH = 64
#: The GPU reports an assert at a later sync, when the loop may have fetched this many more batches.
LAG = 2


def by_dataset(batches: Iterable[Batch]) -> list[list[Batch]]:
    """Return each dataset's batches, in the order in which they are given."""
    histories: dict[int, list[Batch]] = {}
    for batch in batches:
        histories.setdefault(batch.source.dataset_id, []).append(batch)
    return list(histories.values())


def in_flight(batches: Sequence[Batch], step: int | None, *, whole_graph: bool = False) -> list[Batch]:
    """Return the batches that a step may have used. They are given and returned newest first.

    Args:
        batches: All that are recorded.
        step: The number of the step's backward pass. None stands for the last few steps, as after an assert.
        whole_graph: Whether to count every batch since the last backward pass, since one loss may sum over several.
    """
    delivered = [batch for batch in batches if step is None or batch.delivery.backward_passes < step]
    lag = LAG if step is None else 0
    flying: set[Batch] = set()
    for history in by_dataset(delivered):
        count = _read_ahead(history, whole_graph) + lag
        last_active = history[0].delivery.backward_passes
        # A loader is out of use once others have gone on without it, for as many passes as it had batches in hand.
        # The batches of a validation look as if they were in hand too, so a loss is not traced to those.
        passes_left = lag or (0 if whole_graph else count - 1)
        is_replaced = last_active + passes_left < delivered[0].delivery.backward_passes
        is_idle = step is not None and step - last_active > _MAX_PASSES_FOR_A_BATCH * count
        if not is_replaced and not is_idle:
            flying.update(history[:count])
    # In a notebook, the record still has the batches of the datasets that earlier cells made.
    alive = (batch for batch in delivered if batch.source.dataset() is not None or batch.source is delivered[0].source)
    return [batch for batch in alive if batch in flying]


def _read_ahead(history: list[Batch], whole_graph: bool) -> int:
    """Return the most batches of a dataset that the loop has held at once, in its current epoch."""

    def moment(batch: Batch) -> tuple[int, int]:
        return batch.delivery.backward_passes, 0 if whole_graph else batch.delivery.graph_nodes

    def bursts(batches: list[Batch]) -> list[int]:
        return [len(list(burst)) for _, burst in itertools.groupby(batches, moment)]

    epoch = [batch for batch in history if batch.source is history[0].source]
    # Reading one ahead shows only at an epoch's start. If the record no longer has that, assume it.
    unseen = 0 if any(batch.delivery.position == 0 for batch in epoch) else 1
    return max(bursts(history)[0], *bursts(epoch)) + unseen
