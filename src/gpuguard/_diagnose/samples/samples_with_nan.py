"""Looks in the record for the sample that brought a NaN, where the graph cannot say which row is whose."""

from collections.abc import Sequence

from ..._findings.sample import Sample
from ..._record.recorded_fields import Field
from .batch import Batch
from .matching import history_of

#: A field that has a NaN in a larger share of the earlier batches marks missing values that way.
_RARE = 0.1


def only_sample_with_nan(suspects: Sequence[Batch], recorded: Sequence[Batch]) -> Sample | None:
    """Return the sample of these batches that was delivered with an unusual NaN, if there is exactly one."""
    holders: set[tuple[Batch, int]] = set()
    for batch in suspects:
        for field in batch.fields.values():
            values = field.tensor()
            if values is None or not values.isnan().any() or _is_usual(batch, field, recorded):
                continue
            # The NaNs lie in one sample if the first and the last do.
            for position in values.reshape(-1).isnan().nonzero()[[0, -1], 0].tolist():
                holders.update((batch, slot) for slot in batch.slots_of_value(field, position))
    if len(holders) != 1:
        return None
    batch, slot = holders.pop()
    return batch.name([slot], every_file=True)


def _is_usual(batch: Batch, field: Field, recorded: Sequence[Batch]) -> bool:
    history = history_of(recorded, batch.source.dataset_id, field.path)
    earlier = [bool(values.isnan().any()) for other, values in history if other.number < batch.number]
    return sum(earlier) > _RARE * len(earlier)
