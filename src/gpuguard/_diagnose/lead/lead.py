"""The lead on a failure that names no sample: what the latest batches held that the earlier ones did not.

A lead is a fact about the data, and is never worded as the cause. The record of batches is in host memory, so this
makes no CUDA call, and it does not matter which kernel asserted.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..._findings.sample import Basis
from ..._record.delivery import Delivery
from ..._torch.unobserved import runs_unobserved
from ..samples.batch import Batch
from ..samples.census import history_of
from ..samples.flight import LAG, by_dataset, in_flight
from ..samples.naming import Place, distinct, name
from . import growth
from .novelty import TAIL, chance_of_jump
from .series import Point, Series, follow

# The most that chance may explain a lead. Summed over fields and batches, it keeps false leads under 1 in 50.
_MAX_CHANCE = 0.004
_MAX_RANGES = 6

#: How many batches came before a point, its new value, the chance of that, and what those batches had in its place.
_NewValue = tuple[int, Point, float, float, str]


class _Lead(NamedTuple):
    chance: float
    batch: Batch
    #: How many earlier batches it was compared with.
    earlier: int
    #: Completes "The last batch ". It is called only for the best lead, since it looks for the sample.
    describe: Callable[[], str]


@runs_unobserved
def find_lead(deliveries: Sequence[Delivery]) -> str | None:
    """Return the lead on an assert, or None if the latest batches are like the others. They are newest first."""
    batches = list(map(Batch, deliveries))
    histories = list(_histories(batches, in_flight(batches, None)))
    leads = []
    for history, first in histories:
        for lead in itertools.chain(_new_values(history, first), _large_batches(history, first)):
            # Any batch is as likely to set a record as any other, so being among the last is evidence too.
            recency = max(LAG, len(history) - history.index(lead.batch)) / (lead.earlier + 1)
            leads.append(lead._replace(chance=lead.chance * min(1, recency)))
    best = min(leads, key=lambda lead: lead.chance, default=None)
    if best and best.chance <= _MAX_CHANCE:
        return _describe(best, batches)
    return next((_describe_ranges(history) for history, first in histories if first < TAIL), None)


@runs_unobserved
def find_memory_lead(deliveries: Sequence[Delivery]) -> str | None:
    """Return the lead on running out of GPU memory, or None unless a batch in flight is far larger than any before."""
    batches = list(map(Batch, deliveries))
    # The allocation fails at once, so the batch is one of the current step's.
    flying = in_flight(batches, deliveries[0].backward_passes + 1, whole_graph=True) if deliveries else []
    for history, first in _histories(batches, flying):
        if leads := list(_large_batches(history, first)):
            return _describe(leads[-1], batches)
    return None


def _histories(batches: Sequence[Batch], flying: Sequence[Batch]) -> Iterator[tuple[list[Batch], int]]:
    """Yield the batches of each dataset in flight, oldest first, and how many of them the loop has finished with."""
    for history in by_dataset(batches):
        if count := sum(batch in flying for batch in history):
            yield history[::-1], len(history) - count


def _describe(lead: _Lead, batches: Sequence[Batch]) -> str:
    age = batches.index(lead.batch)
    return f"One of the last {age + 1} batches {lead.describe()}" if age else f"The last batch {lead.describe()}"


def _large_batches(history: list[Batch], first: int) -> Iterator[_Lead]:
    # A loop that builds no graph has all of its batches in flight, but has got through all except the latest.
    first = first or max(1, len(history) - LAG)
    for count, batch in enumerate(history[first:], first):
        earlier = history[:count]
        if fields := growth.grown_field(batch, earlier):
            sizes = [growth.size_of(field) for field in history_of(earlier, batch, fields[0])]
            chance = chance_of_jump(growth.size_of(fields[0]), sizes, 0, None)
            yield _Lead(chance, batch, count, functools.partial(growth.describe, batch, earlier, *fields))


def _new_values(history: list[Batch], first: int) -> Iterator[_Lead]:
    suspects = set(history[first:])
    for series in follow(history):
        for count, point, value, chance, before in itertools.chain(
            _non_finite(series), _new_extremes(series, suspects)
        ):
            if count >= TAIL and point.batch in suspects:
                fact = f"none of the {count} before it did: {series.name} has {_number(value)}, where they had {before}"
                describe = functools.partial(_describe_value, fact, series, point, value)
                yield _Lead(chance * series.columns, point.batch, count, describe)


def _describe_value(fact: str, series: Series, point: Point, value: float) -> str:
    places = [
        Place(point.batch, slot) for slot in point.batch.slots_of_value(point.field, series.position_of(point, value))
    ]
    if not places:  # The collate function made it.
        return f"held a value that {fact}."
    sample = name(distinct(places), Basis.ONLY_HOLDER, every_file=not math.isfinite(value))
    return f"held a value that {fact}. It is in {sample.describe()}."


def _non_finite(series: Series) -> Iterator[_NewValue]:
    for count, point in enumerate(series.points if series.column is None else ()):
        if point.non_finite is not None:
            yield count, point, point.non_finite, 0.0, "only finite numbers"
            return


def _new_extremes(series: Series, suspects: set[Batch]) -> Iterator[_NewValue]:
    points = [point for point in series.points if point.values]
    seen: Counter[float] = Counter()
    lowest = math.inf
    highest = -math.inf
    for count, point in enumerate(points):
        # Other floats, such as features, have no bound that a kernel could rely on.
        if count and point.batch in suspects and (series.is_whole or 0 <= lowest <= highest <= 1):
            for sign, end, extreme, opposite in [(1, -1, highest, lowest), (-1, 0, lowest, highest)]:
                value = point.values[end]
                if sign * value > sign * extreme and (series.is_whole or not 0 <= value <= 1):
                    maxima = [sign * earlier.values[end] for earlier in points[:count]]
                    signed = Counter({sign * number: times for number, times in seen.items()})
                    chance = chance_of_jump(sign * value, maxima, sign * opposite, signed or None)
                    yield count, point, value, chance, f"{_number(lowest)}..{_number(highest)}"
        if series.is_whole:
            seen.update(point.values)
        lowest = min(lowest, point.values[0])
        highest = max(highest, point.values[-1])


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
    for series in follow(history):
        values = [value for point in series.points for value in point.values[:1] + point.values[-1:]]
        if values and series.column is None and not series.points[0].field.is_float:
            ranges.append(f"{series.name} has {min(values)}..{max(values)}")
    if not ranges:
        return None
    if history[0].delivery.earlier:  # The record has dropped the first ones.
        batches = "the last batch" if len(history) == 1 else f"the last {len(history)} batches"
    else:
        batches = "the only batch so far" if len(history) == 1 else f"the {len(history)} batches so far"
    text = f"In {batches}, {', '.join(ranges[:_MAX_RANGES])}."
    return f"There are too few earlier batches to compare with. {text}" if len(history) < TAIL + LAG + 1 else text
