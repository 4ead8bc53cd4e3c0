"""The lead on a failure that names no sample: what the latest batches held that the earlier ones did not.

A lead is a fact about the data, and is never worded as the cause. The record of batches is in host memory, so this
makes no CUDA call, and it does not matter which kernel asserted.

Innocent data sets new records all the time: an id column at every step, and rare tokens or rare classes now and then.
So a new value counts only if the earlier range had settled, and a new size only if it is far larger.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ..._findings.sample import Basis
from ..._record.delivery import Delivery
from ..._record.recorded_fields import Field
from ..._record.snapshot import Path
from ..._torch.unobserved import runs_unobserved
from ..samples.batch import Batch, history_of
from ..samples.flight import LAG, by_dataset, in_flight
from ..samples.naming import Place, distinct, name
from ..samples.overlap import USUAL_IGNORE_INDEX, positions_of

# The fewest earlier batches that can show a settled range.
_MIN_EARLIER = 8
# A record must pass the old one by more than this many times what the old one was still moving.
_JUMP = 2
_VOID = 255
_MAX_RANGES = 6
_FAR_LARGER = 1.5
# A field that is small beside the input, such as an image's boxes, varies a lot and seldom does harm by its size.
_FAR_LARGER_IF_SMALL = 4
_MIN_SIZE_IF_SMALL = 256
_BATCHES_TO_COMPARE = 16
_SIZE = operator.attrgetter("size")


@runs_unobserved
def find_lead(deliveries: Sequence[Delivery]) -> str | None:
    """Return the lead on an assert, or None if the latest batches are like the others. They are newest first."""
    batches = list(map(Batch, deliveries))
    summarize = functools.cache(_Summary)
    for subject, batch, earlier in _suspects(batches, None):
        text = _describe_new_value(batch, earlier, summarize) or _describe_growth(batch, earlier)
        if text and len(earlier) >= _MIN_EARLIER:
            return f"{subject} {text}"
    latest = by_dataset(batches)[0] if batches else []
    return _describe_ranges(latest) if len(latest) <= _MIN_EARLIER + LAG else None


@runs_unobserved
def find_memory_lead(deliveries: Sequence[Delivery]) -> str | None:
    """Return the lead on running out of GPU memory, or None unless a batch in flight is far larger than any before."""
    # The allocation fails at once, so the batch is one of the current step's.
    step = deliveries[0].backward_passes + 1 if deliveries else 0
    for subject, batch, earlier in _suspects(list(map(Batch, deliveries)), step):
        if text := _describe_growth(batch, earlier):
            return f"{subject} {text}"
    return None


def _suspects(batches: list[Batch], step: int | None) -> Iterator[tuple[str, Batch, list[Batch]]]:
    """Yield each unfinished batch, newest first, with the words for it and its dataset's earlier ones, oldest first."""
    flying = in_flight(batches, step, whole_graph=step is not None)
    for own in by_dataset(batches):
        count = sum(batch in flying for batch in own)
        # A loop that builds no graph has all of its batches in flight, but has got through all except the latest.
        for position, batch in enumerate(own[: count if count < len(own) else LAG + 1]):
            age = batches.index(batch)
            yield f"One of the last {age + 1} batches" if age else "The last batch", batch, own[:position:-1]


class _Summary:
    """What one batch held in one field. Whole numbers are kept apart, since a row may hold a class beside a box."""

    def __init__(self, values: Tensor) -> None:
        self.non_finite: list[float] = []
        #: The lowest and the highest value that is not a whole number.
        self.fractions: list[float] = []
        if values.is_floating_point():
            self.non_finite = values[~values.isfinite()][:1].tolist()
            values = values[values.isfinite()]
            if len(fractions := values[values != values.floor()]):
                self.fractions = [extreme.item() for extreme in fractions.aminmax()]
            values = values[values == values.floor()]
        whole = [value for value in values.unique().tolist() if value != USUAL_IGNORE_INDEX]
        #: The lowest whole number and the two highest.
        self.whole = whole[:1] + whole[-2:]


def _values_of(field: Field, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
    """Return the numbers that each of the batches had in a field, as far as they are recorded."""
    tensors = (own.tensor() for own in history_of(batches, batch, field))
    return [values for values in tensors if values is not None and values.dtype is not torch.bool]


def _describe_ranges(batches: Sequence[Batch]) -> str | None:
    """With nothing to compare with, the integer fields' ranges are often enough to see a wrong class count."""
    ranges = []
    for field in batches[0].fields.values() if batches else ():
        tensors = _values_of(field, batches[0], batches)
        if whole := [value for values in tensors if not values.is_floating_point() for value in _Summary(values).whole]:
            ranges.append(f"{field.name} has {min(whole)}..{max(whole)}")
    last = "batch" if len(batches) == 1 else f"{len(batches)} batches"
    return f"In the last {last}, {', '.join(ranges[:_MAX_RANGES])}." if ranges else None


def _describe_new_value(batch: Batch, earlier: Sequence[Batch], summarize: Callable[[Tensor], _Summary]) -> str | None:
    """Complete "The last batch ", if it holds a value that the earlier ones rule out."""
    for field in batch.fields.values():
        history = list(map(summarize, _values_of(field, batch, earlier)))
        values = field.tensor()
        if values is not None and len(history) >= _MIN_EARLIER and (found := _new_value(summarize(values), history)):
            value, before = found
            fact = f"{field.name} has {_number(value)}, where they had {before}"
            position = int(positions_of(values.isnan() if math.isnan(value) else values == value)[0])
            places = distinct(Place(batch, slot) for slot in batch.slots_of_value(field, position))
            # There is no sample if the collate function made the value.
            sample = name(places, Basis.ONLY_HOLDER, every_file=not math.isfinite(value)) if places else None
            where = f" It is in {sample.describe()}." if sample else ""
            return f"held a value that none of the {len(history)} before it did: {fact}.{where}"
    return None


def _new_value(summary: _Summary, earlier: Sequence[_Summary]) -> tuple[float, str] | None:
    """Return a new value, and what the earlier batches had in its place."""
    if summary.non_finite and not any(other.non_finite for other in earlier):
        return summary.non_finite[0], "only finite numbers"
    if any(not 0 <= value <= 1 for other in earlier for value in other.fractions):
        return None  # Other floats, such as features, have no bound that a kernel could rely on.
    extremes = [other.whole + ([0, 1] if other.fractions else []) for other in earlier]
    seen = {value for own in extremes for value in own}
    for value in summary.fractions:
        if not 0 <= value <= 1 and _is_jump(value, [other.fractions for other in earlier]):
            return value, "0..1" if seen == {0, 1} else "0..1 and whole numbers"
    # A mask's usual 255 for unlabelled pixels would hide any stray label below it.
    void = {_VOID} if max(seen, default=0) == _VOID and _VOID - 1 not in seen else set()
    for value in summary.whole:
        if value not in void and _is_jump(value, [set(own) - void for own in extremes]):
            return value, f"{_number(min(seen - void))}..{_number(max(seen - void))}"
    return None


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else "NaN" if math.isnan(value) else f"{value:.8g}"


def _is_jump(value: float, earlier: Sequence[Collection[float]]) -> bool:
    """Return True if a value lies well beyond either end of a range that had settled. Each batch gives its extremes."""
    for sign in (1, -1):
        maxima = [max(sign * own for own in extremes) for extremes in earlier if extremes]
        if len(maxima) >= _MIN_EARLIER:
            # The end of a settled range was reached often, and early. In sorted data it is reached late.
            settled = min(sorted(maxima)[-_MIN_EARLIER], max(maxima[: len(maxima) // 2]))
            if sign * value - max(maxima) > _JUMP * (max(maxima) - settled):
                return True
    return False


def _describe_growth(batch: Batch, earlier: Sequence[Batch]) -> str | None:
    """Complete "The last batch ", if one of its fields is far larger than ever before."""
    largest = _largest(field for other in earlier for field in other.fields.values())
    for rank, field in enumerate(sorted(batch.fields.values(), key=_SIZE, reverse=True)):
        before = largest.get(field.path, field)
        needed = max(_FAR_LARGER_IF_SMALL * before.size, _MIN_SIZE_IF_SMALL) if rank else _FAR_LARGER * before.size
        if 0 < needed <= field.size:
            return (
                f"was far larger than any of the {len(earlier)} before it: {field.name} has {_extent(field)}, "
                f"where the largest had {_extent(before)}.{_describe_largest_sample(batch, earlier, field)}"
            )
    return None


def _describe_largest_sample(batch: Batch, earlier: Sequence[Batch], field: Field) -> str:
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
