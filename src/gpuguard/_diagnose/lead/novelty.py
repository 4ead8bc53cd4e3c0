"""Finds a value that is a break with the batches before it, and not only the next in a long tail.

Innocent data sets new records all the time: an id column at every step, and rare tokens or rare classes now and then.
So a record counts only if the earlier range had settled.
"""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..._findings.sample import Basis
from ..._record.recorded_fields import Field
from ..._record.snapshot import Path
from ..samples.batch import Batch
from ..samples.naming import Place, distinct, name
from ..samples.overlap import USUAL_IGNORE_INDEX, positions_of

#: The fewest earlier batches that can show a settled range.
MIN_EARLIER = 8
# A record must pass the old one by more than this many times what the old one was still moving.
_JUMP = 2
_VOID = 255
_MAX_RANGES = 6


class _Summary:
    """What one batch held in one field. Whole numbers are kept apart, since a row may hold a class beside a box."""

    def __init__(self, field: Field, values: Tensor) -> None:
        self.field = field
        self.non_finite: list[float] = []
        #: The lowest and the highest value that is not a whole number.
        self.fractions: list[float] = []
        if values.is_floating_point():
            self.non_finite = values[~values.isfinite()][:1].tolist()
            values = values[values.isfinite()]
            if len(fractions := values[values != values.floor()]):
                self.fractions = [extreme.item() for extreme in fractions.aminmax()]
            values = values[values == values.floor()]
        whole = [int(value) for value in values.unique().tolist() if value != USUAL_IGNORE_INDEX]
        #: The lowest whole number and the two highest.
        self.whole = whole[:1] + whole[-2:]


class History:
    """The values of one dataset's batches, oldest first."""

    def __init__(self, batches: list[Batch]) -> None:
        self.batches = batches
        self._fields: dict[Path, dict[int, _Summary]] = {}  # Each by the position of its batch.
        for position, batch in enumerate(batches):
            for path, field in batch.fields.items():
                if (values := field.tensor()) is not None and values.dtype is not torch.bool:
                    self._fields.setdefault(path, {})[position] = _Summary(field, values)

    def describe_new_value(self, position: int) -> str | None:
        """Complete "The last batch ", if the batch at this position holds a value that the earlier ones rule out."""
        for summaries in self._fields.values():
            earlier = [summary for other, summary in summaries.items() if other < position]
            if position in summaries and len(earlier) >= MIN_EARLIER:
                summary = summaries[position]
                if found := _new_value(summary, earlier):
                    return _describe(self.batches[position], summary.field, len(earlier), *found)
        return None

    def describe_ranges(self) -> str | None:
        ranges = []
        for summaries in self._fields.values():
            field = next(iter(summaries.values())).field
            if not field.is_float and (whole := [value for summary in summaries.values() for value in summary.whole]):
                ranges.append(f"{field.name} has {min(whole)}..{max(whole)}")
        batches = "batch" if len(self.batches) == 1 else f"{len(self.batches)} batches"
        return f"In the last {batches}, {', '.join(ranges[:_MAX_RANGES])}." if ranges else None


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
            return value, f"{min(seen - void)}..{max(seen - void)}"
    return None


def _is_jump(value: float, earlier: Sequence[Collection[float]]) -> bool:
    """Return True if a value lies well beyond either end of a range that had settled. Each batch gives its extremes."""
    for sign in (1, -1):
        maxima = [max(sign * own for own in extremes) for extremes in earlier if extremes]
        if len(maxima) >= MIN_EARLIER:
            # The end of a settled range was reached often, and early. In sorted data it is reached late.
            settled = min(sorted(maxima)[-MIN_EARLIER], max(maxima[: len(maxima) // 2]))
            if sign * value - max(maxima) > _JUMP * (max(maxima) - settled):
                return True
    return False


def _describe(batch: Batch, field: Field, count: int, value: float, before: str) -> str:
    number = str(value) if isinstance(value, int) else "NaN" if math.isnan(value) else f"{value:.8g}"
    text = f"held a value that none of the {count} before it did: {field.name} has {number}, where they had {before}."
    values = field.tensor()
    assert values is not None
    position = int(positions_of(values.isnan() if math.isnan(value) else values == value)[0])
    places = distinct(Place(batch, slot) for slot in batch.slots_of_value(field, position))
    if not places:  # The collate function made it.
        return text
    return f"{text} It is in {name(places, Basis.ONLY_HOLDER, every_file=not math.isfinite(value)).describe()}."
