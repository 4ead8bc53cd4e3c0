"""The lead on a failure that names no sample: what the latest batches held that the earlier ones did not.

A lead is a fact about the data, and is never worded as the cause. The record of batches is in host memory, so this
makes no CUDA call, and it does not matter which kernel asserted.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..._findings.sample import Basis
from ..._record.delivery import Delivery
from ..._record.recorded_fields import Field
from ..._torch.unobserved import runs_unobserved
from ..samples.batch import Batch
from ..samples.flight import LAG, by_dataset, in_flight
from ..samples.naming import Place, name
from . import sizes
from .novelty import TAIL, chance_of_jump
from .series import Point, Series, fields_over_time, follow, name_of

# The most that chance may explain a lead. Summed over fields and batches, it keeps false leads under 1 in 50.
_MAX_CHANCE = 0.004
_MAX_RANGES = 6


class _Lead(NamedTuple):
    chance: float
    batch: Batch
    #: How many earlier batches it was compared with.
    earlier: int
    #: Completes "The last batch held ".
    fact: str
    find_samples: Callable[[], list[Place]]
    #: Whether any of a sample's files may hold it, and not only that of its label.
    every_file: bool = False


@runs_unobserved
def find_lead(deliveries: Sequence[Delivery]) -> str | None:
    """Return the lead on an assert, or None if the latest batches are like the others. They are newest first."""
    batches = list(map(Batch, deliveries))
    histories = list(_histories(batches, in_flight(batches, None)))
    leads = [lead for history, first in histories for lead in _leads(history, history[first].delivery.number)]
    if leads:
        lead = min(leads, key=lambda lead: lead.chance)
        places = lead.find_samples()
        sample = f" It is in {_names(places, lead.every_file)}." if places else ""
        return f"{_which(lead.batch, batches)} held {lead.fact}.{sample}"
    return next((_describe_ranges(history) for history, first in histories if first < TAIL), None)


@runs_unobserved
def find_memory_lead(deliveries: Sequence[Delivery]) -> str | None:
    """Return the lead on running out of GPU memory, or None unless a batch in flight is far larger than any before."""
    batches = list(map(Batch, deliveries))
    # The allocation fails at once, so the batch is one of the current step's.
    flying = in_flight(batches, deliveries[0].backward_passes + 1, whole_graph=True) if deliveries else []
    for history, first in _histories(batches, flying):
        # A loop that builds no graph has all of its batches in flight, but has got through all except the latest.
        first = first or max(1, len(history) - LAG)
        for count in reversed(range(first, len(history))):
            if growth := sizes.grown_field(history[count], history[:count]):
                return _describe_growth(growth, history[count], history[:count], batches)
    return None


def _histories(batches: Sequence[Batch], flying: Sequence[Batch]) -> Iterator[tuple[list[Batch], int]]:
    """Yield the batches of each dataset in flight, oldest first, and how many of them the loop has finished with."""
    for history in by_dataset(batches):
        if count := sum(batch in flying for batch in history):
            yield history[::-1], len(history) - count


def _which(batch: Batch, batches: Sequence[Batch]) -> str:
    age = batches[0].delivery.number - batch.delivery.number
    return f"One of the last {age + 1} batches" if age else "The last batch"


def _names(places: Sequence[Place], every_file: bool) -> str:
    return name(places, Basis.ONLY_HOLDER, every_file=every_file).describe()


def _describe_growth(growth: sizes.Growth, batch: Batch, earlier: list[Batch], batches: Sequence[Batch]) -> str:
    text = (
        f"{_which(batch, batches)} was far larger than any of the {len(earlier)} before it: {name_of(growth.field)} "
        f"has {_extent(growth.field)}, where the largest had {_extent(growth.largest_before)}."
    )
    places, field = sizes.grown_samples(batch, earlier)
    if field is None:
        return f"{text} It holds {_names(places, True)}." if len(places) == 1 else text
    return f"{text} Its largest sample is {_names(places, True)}, with {_extent(field)}."


def _extent(field: Field) -> str:
    if field.text_length() or field.is_list:
        return f"{sizes.size_of(field):,} {'values' if field.is_list else 'characters'}"
    return f"shape {list(field.shape)}"


def _leads(history: list[Batch], first_suspect: int) -> Iterator[_Lead]:
    for field_history in fields_over_time(history):
        candidates = [(lead, 1) for lead in _long_sequences(field_history, first_suspect)]
        for series in follow(field_history):
            finders = (_non_finite, _new_extremes)
            candidates += [(lead, series.columns) for find in finders for lead in find(series, first_suspect)]
        for lead, columns in candidates:
            # Any batch is as likely to set a record as any other, so being among the last is evidence too.
            recency = max(LAG, len(history) - history.index(lead.batch)) / (lead.earlier + 1)
            chance = lead.chance * min(1, recency) * columns
            if chance <= _MAX_CHANCE:
                yield lead._replace(chance=chance)


def _lead_at(series: Series, point: Point, value: float, earlier: int, chance: float, before: str) -> _Lead:
    def find_samples() -> list[Place]:
        slots = point.batch.slots_of_value(point.field, series.position_of(point, value))
        return [Place(point.batch, slot) for slot in slots]

    fact = f"a value that none of the {earlier} before it did: {series.name} has {_number(value)}, {before}"
    return _Lead(chance, point.batch, earlier, fact, find_samples, every_file=not math.isfinite(value))


def _non_finite(series: Series, first_suspect: int) -> Iterator[_Lead]:
    for earlier, point in enumerate(series.points):
        if point.non_finite is not None:
            if series.column is None and earlier >= TAIL and point.batch.delivery.number >= first_suspect:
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
        if count >= TAIL and point.batch.delivery.number >= first_suspect and has_bounds:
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
    lengths = [sizes.sequence_length(batch, field) for batch, field in history]
    for count, ((batch, field), length) in enumerate(zip(history, lengths, strict=True)):
        longest = max(lengths[:count], default=0)
        if longest and batch.delivery.number >= first_suspect and length >= sizes.FAR_LARGER * longest:
            fact = (
                f"a longer sequence than any of the {count} before it: {name_of(field)} has length {length:,}, "
                f"where they had at most {longest:,}"
            )
            chance = chance_of_jump(length, lengths[:count], 0, None)
            earlier = [other for other, _ in history[:count]]
            yield _Lead(chance, batch, count, fact, functools.partial(_longest_samples, batch, earlier))


def _longest_samples(batch: Batch, earlier: Sequence[Batch]) -> list[Place]:
    return sizes.grown_samples(batch, earlier)[0]


def _number(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    if math.isnan(value):
        return "NaN"
    short = f"{round(value, 3) if 0 <= value <= 1 else value:.3g}"
    return f"{value:.9g}" if float(short) == 1 < value else short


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
    if history[0].delivery.earlier:  # The record has dropped the first ones.
        batches = "the last batch" if len(history) == 1 else f"the last {len(history)} batches"
    else:
        batches = "the only batch so far" if len(history) == 1 else f"the {len(history)} batches so far"
    text = f"In {batches}, {', '.join(ranges[:_MAX_RANGES])}."
    return f"There are too few earlier batches to compare with. {text}" if len(history) < TAIL + LAG + 1 else text
