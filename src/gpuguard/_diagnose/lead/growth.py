"""Finds a batch that is far larger than any before it, and the sample that made it so."""

import math
from collections.abc import Iterable, Sequence

from ..._findings.sample import Basis
from ..._record.recorded_fields import Field
from ..._record.snapshot import Path
from ..samples.batch import Batch
from ..samples.naming import Place, name

_FAR_LARGER = 1.5
# A field that is small beside the input, such as an image's boxes, varies a lot and seldom does harm by its size.
_FAR_LARGER_IF_SMALL = 4
_MIN_SIZE_IF_SMALL = 256
_BATCHES_TO_COMPARE = 16


def describe_growth(batch: Batch, earlier: Sequence[Batch]) -> str | None:
    """Complete "The last batch ", if one of its fields is far larger than ever before."""
    largest = _largest(field for other in earlier for field in other.fields.values())
    for rank, field in enumerate(sorted(batch.fields.values(), key=_size, reverse=True)):
        before = largest.get(field.path, field)
        needed = max(_FAR_LARGER_IF_SMALL * _size(before), _MIN_SIZE_IF_SMALL) if rank else _FAR_LARGER * _size(before)
        if 0 < needed <= _size(field):
            return (
                f"was far larger than any of the {len(earlier)} before it: {field.name} has {_extent(field)}, "
                f"where the largest had {_extent(before)}.{_describe_sample(batch, earlier, field)}"
            )
    return None


def _describe_sample(batch: Batch, earlier: Sequence[Batch], field: Field) -> str:
    before = (sample for other in earlier[-_BATCHES_TO_COMPARE:] for sample in other.noted_samples)
    largest = _largest(own for sample in before for own in sample.values())
    grown = {
        own: Place(batch, slot)
        for slot, sample in enumerate(batch.noted_samples)
        for path, own in sample.items()
        if path in largest and _size(own) >= _FAR_LARGER * _size(largest[path])
    }
    if not grown and batch.size != 1:
        return ""
    # Padding goes by the largest sample.
    most = max(grown, key=_size, default=field)
    sample = name([grown.get(most, Place(batch, 0))], Basis.ONLY_HOLDER, every_file=True)
    return f" It is in {sample.describe()}, which has {_extent(most)}."


def _size(field: Field) -> int:
    """Return how many values a field had as it was delivered, or how many characters if it is a text."""
    return field.text_length() or sum(map(math.prod, field.shapes()))


def _extent(field: Field) -> str:
    if field.text_length() or field.is_list:
        return f"{_size(field):,} {'values' if field.is_list else 'characters'}"
    return f"shape {list(field.shape)}"


def _largest(fields: Iterable[Field]) -> dict[Path, Field]:
    """Return the largest field for each path, unless they are all empty."""
    return {field.path: field for field in sorted(fields, key=_size) if _size(field)}
