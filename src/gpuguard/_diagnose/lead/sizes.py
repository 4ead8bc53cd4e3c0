"""Finds the fields and the samples of a batch that are far larger than any before them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..._record.recorded_fields import Field
from ..._record.snapshot import Path
from ..samples.batch import Batch
from ..samples.naming import Place, places_in

FAR_LARGER = 1.5
# A field that is small beside the input, such as an image's boxes, varies a lot and seldom fills the memory.
_FAR_LARGER_IF_SMALL = 4
_MIN_SIZE_IF_SMALL = 256
_BATCHES_TO_COMPARE = 16


class Growth(NamedTuple):
    field: Field
    #: The same field where it was largest before.
    largest_before: Field

    @property
    def ratio(self) -> float:
        return size_of(self.field) / size_of(self.largest_before)


def size_of(field: Field) -> int:
    """Return how many values a field had as it was delivered, or how many characters if it is a text."""
    return field.text_length() or sum(map(math.prod, field.shapes()))


def sequence_length(batch: Batch, field: Field) -> int:
    """Return how long the sequences in a field are, or 0 if it holds none."""
    shape = () if field.is_list else field.shape
    if batch.is_one_sample:
        return shape[0] if shape else 0
    if len(shape) not in (2, 3):
        return 0
    is_time_first = shape[0] != batch.size == shape[1]
    return shape[0] if is_time_first else shape[1]


def grown_field(batch: Batch, earlier: Sequence[Batch]) -> Growth | None:
    """Return the largest of the batch's fields that is far larger than it was in any earlier batch."""
    largest = _largest(field for other in earlier for field in other.fields.values())
    fields = sorted(batch.fields.values(), key=size_of, reverse=True)
    for field in fields:
        if field.path in largest:
            growth = Growth(field, largest[field.path])
            if field is fields[0] and growth.ratio >= FAR_LARGER:
                return growth
            if growth.ratio >= _FAR_LARGER_IF_SMALL and size_of(field) >= _MIN_SIZE_IF_SMALL:
                return growth
    return None


def grown_samples(batch: Batch, earlier: Sequence[Batch]) -> tuple[list[Place], Field | None]:
    """Return the samples that have made a batch large, with the grown field of the largest. Else return them all."""
    before = (sample for other in earlier[-_BATCHES_TO_COMPARE:] for sample in other.noted_samples)
    largest = _largest(field for sample in before for field in sample.values())
    growths = [
        (Growth(field, largest[path]), Place(batch, slot))
        for slot, sample in enumerate(batch.noted_samples)
        for path, field in sample.items()
        if path in largest and size_of(field) >= FAR_LARGER * size_of(largest[path])
    ]
    if not growths:
        return places_in([batch]), None
    most = max((growth for growth, _ in growths), key=lambda growth: size_of(growth.field)).field
    # Padding goes by the longest sample, so one that is much shorter than that is not at fault.
    alike = ((growth.field, place) for growth, place in growths if growth.field.path == most.path)
    return [place for field, place in alike if FAR_LARGER * size_of(field) > size_of(most)], most


def _largest(fields: Iterable[Field]) -> dict[Path, Field]:
    """Return the largest field for each path, unless they are all empty."""
    return {field.path: field for field in sorted(fields, key=size_of) if size_of(field)}
