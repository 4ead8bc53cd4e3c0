"""Finds a batch that is far larger than any before it, and the sample that made it so."""

import operator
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
_SIZE = operator.attrgetter("size")


def describe_growth(batch: Batch, earlier: Sequence[Batch]) -> str | None:
    """Complete "The last batch ", if one of its fields is far larger than ever before."""
    largest = _largest(field for other in earlier for field in other.fields.values())
    for rank, field in enumerate(sorted(batch.fields.values(), key=_SIZE, reverse=True)):
        before = largest.get(field.path, field)
        needed = max(_FAR_LARGER_IF_SMALL * before.size, _MIN_SIZE_IF_SMALL) if rank else _FAR_LARGER * before.size
        if 0 < needed <= field.size:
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
        if path in largest and own.size >= _FAR_LARGER * largest[path].size
    }
    if not grown and batch.size != 1:
        return ""
    # Padding goes by the largest sample.
    most = max(grown, key=_SIZE, default=field)
    sample = name([grown.get(most, Place(batch, 0))], Basis.ONLY_HOLDER, every_file=True)
    return f" It is in {sample.describe()}, which has {_extent(most)}."


def _extent(field: Field) -> str:
    if field.texts() or field.is_list:
        return f"{field.size:,} {'characters' if field.texts() else 'values'}"
    return f"shape {list(field.shape)}"


def _largest(fields: Iterable[Field]) -> dict[Path, Field]:
    """Return the largest field for each path, unless they are all empty."""
    return {field.path: field for field in sorted(fields, key=_SIZE) if field.size}
