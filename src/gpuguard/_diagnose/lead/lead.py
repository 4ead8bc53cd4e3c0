"""The lead on an assert that no check caught: what the latest batches held that the earlier ones did not.

A lead is a fact about the data, and is never worded as the cause. The record of batches is in host memory, so this
makes no CUDA call, and it does not matter which kernel asserted.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..._findings.sample import Sample
from ..._record.delivery import Delivery
from ..._record.recorded_fields import Field
from ..._torch.unobserved import unobserved
from ..samples.batch import Batch
from .novelty import TAIL, chance_of_jump
from .series import Point, Series, fields_over_time, follow, name_of

# The GPU reports an assert at a later sync, and accelerate reads one batch ahead.
_LAG = 2
_MAX_READ_AHEAD = 128
# The most that chance may explain a lead. Summed over fields and batches, it keeps false leads under 1 in 50.
_MAX_CHANCE = 0.004
_FAR_LONGER = 1.5
_MAX_RANGES = 6


class _Lead(NamedTuple):
    chance: float
    batch: Batch
    #: How many earlier batches it was compared with.
    earlier: int
    #: Completes "The last batch held ".
    fact: str
    find_sample: Callable[[], Sample]


def find_memory_lead(deliveries: Sequence[Delivery]) -> str | None:
    """Return the lead on running out of GPU memory, or None if the latest batches are no larger than the others."""
    lead = find_lead(deliveries)
    return lead if lead and "a longer sequence" in lead else None


def find_lead(deliveries: Sequence[Delivery]) -> str | None:
    """Return the lead in plain sentences, or None if the latest batches are like the others. They are newest first."""
    with unobserved():
        batches = [item if isinstance(item, Batch) else Batch(item) for item in deliveries]
        suspects = _suspects(batches)
        histories = [
            [batch for batch in reversed(batches) if batch.source.dataset_id == dataset_id]
            for dataset_id in dict.fromkeys(batch.source.dataset_id for batch in suspects)
        ]
        if not histories:
            return None
        leads = [lead for history in histories for lead in _leads(history, suspects[-1].number)]
        if leads:
            return _describe(min(leads, key=lambda lead: lead.chance), batches)
        earlier = [batch for batch in histories[0] if batch.number < suspects[-1].number]
        return _describe_ranges(histories[0]) if len(earlier) < TAIL else None


def _suspects(batches: Sequence[Batch]) -> Sequence[Batch]:
    """Return the batches that the GPU may have been working on.

    A trainer fetches a whole gradient accumulation at once. That shows in the record, since autograd has built no
    graph between those batches.
    """
    together = itertools.takewhile(lambda batch: batch.graph_nodes == batches[0].graph_nodes, batches)
    return batches[: min(len(list(together)), _MAX_READ_AHEAD) + _LAG]


def _leads(history: list[Batch], first_suspect: int) -> Iterator[_Lead]:
    for field_history in fields_over_time(history):
        candidates = [(lead, 1) for lead in _long_sequences(field_history, first_suspect)]
        for series in follow(field_history):
            finders = (_non_finite, _new_extremes)
            candidates += [(lead, series.columns) for find in finders for lead in find(series, first_suspect)]
        for lead, columns in candidates:
            # Any batch is as likely to set a record as any other, so being among the last is evidence too.
            recency = max(_LAG, history[-1].earlier - lead.batch.earlier + 1) / (lead.earlier + 1)
            chance = lead.chance * min(1, recency) * columns
            if chance <= _MAX_CHANCE:
                yield lead._replace(chance=chance)


def _lead_at(series: Series, point: Point, value: float, earlier: int, chance: float, before: str) -> _Lead:
    def find_sample() -> Sample:
        slots = point.batch.slots_of_value(point.field, series.position_of(point, value))
        return point.batch.name(slots, every_file=not math.isfinite(value))

    fact = f"a value that none of the {earlier} before it did: {series.name} has {_number(value)}, {before}"
    return _Lead(chance, point.batch, earlier, fact, find_sample)


def _non_finite(series: Series, first_suspect: int) -> Iterator[_Lead]:
    for earlier, point in enumerate(series.points):
        if point.non_finite is not None:
            if series.column is None and earlier >= TAIL and point.batch.number >= first_suspect:
                yield _lead_at(series, point, point.non_finite, earlier, 0.0, "where they had only finite numbers")
            return


def _new_extremes(series: Series, first_suspect: int) -> Iterator[_Lead]:
    points = [point for point in series.points if point.values]
    seen: Counter[float] = Counter()
    lowest = math.inf
    highest = -math.inf
    for count, point in enumerate(points):
        # Other floats, such as features, have no bound that a kernel could rely on.
        has_bounds = series.is_whole or 0 <= lowest <= highest <= 1
        if count >= TAIL and point.batch.number >= first_suspect and has_bounds:
            before = f"where they had {_number(lowest)}..{_number(highest)}"
            ends = [(1, -1, highest, lowest), (-1, 0, lowest, highest)]
            for sign, end, extreme, opposite in ends:
                value = point.values[end]
                if sign * value > sign * extreme and (series.is_whole or not 0 <= value <= 1):
                    maxima = [sign * earlier.values[end] for earlier in points[:count]]
                    signed = Counter({sign * number: times for number, times in seen.items()})
                    chance = chance_of_jump(sign * value, maxima, sign * opposite, signed or None)
                    yield _lead_at(series, point, value, count, chance, before)
        if series.is_whole:
            seen.update(point.values)
        lowest = min(lowest, point.values[0])
        highest = max(highest, point.values[-1])


def _long_sequences(history: list[tuple[Batch, Field]], first_suspect: int) -> Iterator[_Lead]:
    lengths = [batch.sequence_length(field) for batch, field in history]
    for count, ((batch, field), length) in enumerate(zip(history, lengths, strict=True)):
        longest = max(lengths[:count], default=0)
        if longest and batch.number >= first_suspect and length >= _FAR_LONGER * longest:
            fact = (
                f"a longer sequence than any of the {count} before it: {name_of(field)} has length {length:,}, "
                f"where they had at most {longest:,}"
            )
            chance = chance_of_jump(length, lengths[:count], 0, None)
            yield _Lead(chance, batch, count, fact, functools.partial(batch.longest_sample, length))


def _number(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    if math.isnan(value):
        return "NaN"
    short = f"{round(value, 3) if 0 <= value <= 1 else value:.3g}"
    return f"{value:.9g}" if float(short) == 1 < value else short


def _describe(lead: _Lead, batches: Sequence[Batch]) -> str:
    age = batches[0].number - lead.batch.number
    batch = f"One of the last {age + 1} batches" if age else "The last batch"
    sample = lead.find_sample().text
    return f"{batch} held {lead.fact}. It is in {sample}."


def _describe_ranges(history: list[Batch]) -> str | None:
    """Return the ranges of the integer fields, which is often enough to see a wrong class count."""
    ranges = []
    for field_history in fields_over_time(history):
        series = next(follow(field_history), None)
        values = [value for point in series.points for value in point.values[:1] + point.values[-1:]] if series else []
        if series and values and not any(point.field.is_float for point in series.points):
            ranges.append(f"{series.name} has {min(values)}..{max(values)}")
    if not ranges:
        return None
    if history[0].earlier:  # The record has dropped the first ones.
        batches = "the last batch" if len(history) == 1 else f"the last {len(history)} batches"
    else:
        batches = "the only batch so far" if len(history) == 1 else f"the {len(history)} batches so far"
    text = f"In {batches}, {', '.join(ranges[:_MAX_RANGES])}."
    return f"There are too few earlier batches to compare with. {text}" if len(history) < TAIL + _LAG + 1 else text
