"""Follows each field of a dataset through its recorded batches."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._record.recorded_fields import Field
from ..._text import printable
from ..samples.batch import Batch
from ..samples.overlap import USUAL_IGNORE_INDEX

_MAX_COLUMNS = 32
_MAX_NAME_LENGTH = 60
_VOID = 255


class Point(NamedTuple):
    """What one batch held in one field, or in one of its columns."""

    batch: Batch
    field: Field
    #: The distinct values in rising order if they are whole numbers, and else the two extremes. All are finite.
    values: list[float]
    #: A NaN or an infinity, if there is one.
    non_finite: float | None


class Series(NamedTuple):
    #: The field's name, printable, with the column if this is one.
    name: str
    #: Oldest first.
    points: list[Point]
    is_whole: bool
    column: int | None = None
    #: How many columns are followed side by side. Each is one more chance of a coincidence.
    columns: int = 1

    def position_of(self, point: Point, value: float) -> int:
        """Return where the point's flattened field first holds a value."""
        values = point.field.tensor()
        assert values is not None
        holds = values.isnan() if math.isnan(value) else values == value
        if self.column is not None:
            holds = holds & (torch.arange(self.columns, device="cpu") == self.column)
        return int(holds.reshape(-1).nonzero()[0])


def name_of(field: Field) -> str:
    return printable(field.name, _MAX_NAME_LENGTH)


def follow(batches: Sequence[Batch]) -> Iterator[Series]:
    """Yield the series of each field's values. A narrow table, such as boxes, also has one for each column."""
    histories: dict[object, list[tuple[Batch, Field, Tensor]]] = {}
    for batch in batches:
        for path, field in batch.fields.items():
            if (values := field.tensor()) is not None and values.numel() and values.dtype is not torch.bool:
                histories.setdefault(path, []).append((batch, field, values))
    for rows in histories.values():
        name = name_of(rows[0][1])
        yield _series(name, rows)
        width, *others = {values.shape[-1] if values.dim() > 1 else 1 for _, _, values in rows}
        for column in range(width if not others and 1 < width <= _MAX_COLUMNS else 0):
            part = [(batch, field, values[..., column]) for batch, field, values in rows]
            yield _series(f"column {column} of {name}", part)._replace(column=column, columns=width)


def _series(name: str, rows: list[tuple[Batch, Field, Tensor]]) -> Series:
    is_whole = all(_are_whole(values) for _, _, values in rows)
    points = []
    for batch, field, values in rows:
        non_finite = None
        if values.is_floating_point() and not bool((is_finite := values.isfinite()).all()):
            non_finite = math.nan if bool(values.isnan().any()) else float(values[~is_finite][0])
            values = values[is_finite]
        distinct: list[float]
        if is_whole:
            distinct = [int(value) for value in values.unique().tolist() if value != USUAL_IGNORE_INDEX]
        else:
            distinct = [extreme.item() for extreme in values.aminmax()] if values.numel() else []
        points.append(Point(batch, field, distinct, non_finite))
    return Series(name, _without_void(points) if is_whole else points, is_whole)


def _are_whole(values: Tensor) -> bool:
    return not values.is_floating_point() or bool(((values == values.floor()) | values.isnan()).all())


def _without_void(points: list[Point]) -> list[Point]:
    """Leave out a mask's usual 255 for unlabelled pixels, which would hide any stray label below it."""
    holders = sum(point.values[-1:] == [_VOID] for point in points)
    is_alone = all(_VOID - 1 not in point.values[-2:] and point.values[-1:] <= [_VOID] for point in points)
    if holders < 2 or not is_alone:
        return points
    return [point._replace(values=[value for value in point.values if value != _VOID]) for point in points]
