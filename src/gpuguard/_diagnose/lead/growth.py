"""Finds a batch that is far larger than any before it, and the sample that made it so."""

import math
from collections.abc import Iterable, Sequence

from ..._findings.sample import Basis
from ..._record.recorded_fields import Field
from ..._record.snapshot import Path
from ..samples.batch import Batch
from ..samples.naming import Place, name, places_in
from .series import name_of

_FAR_LARGER = 1.5
# A field that is small beside the input, such as an image's boxes, varies a lot and seldom does harm by its size.
_FAR_LARGER_IF_SMALL = 4
_MIN_SIZE_IF_SMALL = 256
_BATCHES_TO_COMPARE = 16


def size_of(field: Field) -> int:
    """Return how many values a field had as it was delivered, or how many characters if it is a text."""
    return field.text_length() or sum(map(math.prod, field.shapes()))


def grown_field(batch: Batch, earlier: Sequence[Batch]) -> tuple[Field, Field] | None:
    """Return the largest of the batch's fields that is far larger than ever before, and its largest until then."""
    largest = _largest(field for other in earlier for field in other.fields.values())
    for rank, field in enumerate(sorted(batch.fields.values(), key=size_of, reverse=True)):
        before = size_of(largest.get(field.path, field))
        needed = max(_FAR_LARGER_IF_SMALL * before, _MIN_SIZE_IF_SMALL) if rank else _FAR_LARGER * before
        if 0 < needed <= size_of(field):
            return field, largest[field.path]
    return None


def describe(batch: Batch, earlier: Sequence[Batch], field: Field, largest_before: Field) -> str:
    """Complete "The last batch "."""
    text = (
        f"was far larger than any of the {len(earlier)} before it: {name_of(field)} has {_extent(field)}, "
        f"where the largest had {_extent(largest_before)}."
    )
    before = (sample for other in earlier[-_BATCHES_TO_COMPARE:] for sample in other.noted_samples)
    largest = _largest(own for sample in before for own in sample.values())
    grown = {
        own: Place(batch, slot)
        for slot, sample in enumerate(batch.noted_samples)
        for path, own in sample.items()
        if path in largest and size_of(own) >= _FAR_LARGER * size_of(largest[path])
    }
    if not grown and batch.size != 1:
        return text
    # Padding goes by the largest sample.
    most = max(grown, key=size_of, default=field)
    sample = name([grown[most]] if grown else places_in([batch]), Basis.ONLY_HOLDER, every_file=True)
    return f"{text} It is in {sample.describe()}, which has {_extent(most)}."


def _extent(field: Field) -> str:
    if field.text_length() or field.is_list:
        return f"{size_of(field):,} {'values' if field.is_list else 'characters'}"
    return f"shape {list(field.shape)}"


def _largest(fields: Iterable[Field]) -> dict[Path, Field]:
    """Return the largest field for each path, unless they are all empty."""
    return {field.path: field for field in sorted(fields, key=size_of) if size_of(field)}
