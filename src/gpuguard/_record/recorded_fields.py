"""Turns a snapshot's leaves back into tensors and strings. This happens only after a finding."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .._text import printable
from . import array_copies
from .plain_values import unpack
from .snapshot import EACH, PYTHON, Leaf, Path

_MAX_NAME_LENGTH = 60


class Field:
    """One field of a batch or a sample. A list of like things, such as `targets[*]["labels"]`, is one field."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: Whether the values come from the items of a list, and have been joined.
        self.is_list = EACH in path
        self._leaves: list[Leaf] = []

    @property
    def name(self) -> str:
        """Return `labels` or `target.boxes`, or `batch[1]` for a field that has only a position."""
        names = [step for step in self.path if type(step) is str and step != EACH]
        positions = "".join(f"[{step}]" for step in self.path if step != EACH)
        return printable(".".join(names) or f"batch{positions}", _MAX_NAME_LENGTH)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Return the shape as delivered, which is known even where the values were too many to keep."""
        _, _, encoding, shape, _ = self._leaves[0]
        if encoding != PYTHON and not self.is_list:
            return shape
        values = self.tensor()
        return (len(self.texts()) or len(self._leaves),) if values is None else tuple(values.shape)

    @property
    def row_count(self) -> int:
        """Return the length of the first dimension, or the number of the list's items."""
        if self.is_list:
            return self._leaves[-1][1] + 1
        return self.shape[0] if self.shape else 0

    @functools.cached_property
    def size(self) -> int:
        """Return how many values the field had as it was delivered, or how many characters if it is one string."""
        if self._leaves[0][2] == PYTHON and (values := self.tensor()) is not None:
            return values.numel()
        return sum(math.prod(shape) for _, _, _, shape, _ in self._leaves)

    def tensor(self) -> Tensor | None:
        """Return the values on the CPU, not to be changed. None if they are no numbers, or too many to have kept."""
        return self._joined[0]

    def recorded_values(self) -> tuple[Tensor | None, int]:
        """Return the values and 1, or if the record has only a probe of a large array, that and its step."""
        _, _, encoding, shape, data = self._leaves[0]
        if self.is_list or encoding == PYTHON or array_copies.is_whole(encoding, shape, data):
            return self.tensor(), 1
        return _to_tensor(encoding, data), array_copies.probe_step(math.prod(shape))

    def row_at(self, position: int) -> int | None:
        """Return the row, or the list's item, that holds the value at a position of the flattened field."""
        sizes = self._joined[1]
        if sizes:
            return next(row for row, end in enumerate(itertools.accumulate(sizes)) if position < end)
        return position // math.prod(self.shape[1:]) if self.shape else None

    def texts(self) -> list[str]:
        """Return the strings that the field holds. One that was too long to keep is empty."""
        values = [unpack(data) for _, _, encoding, _, data in self._leaves if encoding == PYTHON]
        items = values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values
        return list(items) if all(type(item) is str for item in items) else []

    @functools.cached_property
    def _joined(self) -> tuple[Tensor | None, list[int]]:
        """Return the values, and for a list how many of them each item has."""
        if not self.is_list:
            return _decode(self._leaves[0]), []
        sizes = [0] * self.row_count
        pieces = []
        for leaf in self._leaves:
            if (values := _decode(leaf)) is None:
                return None, []
            sizes[leaf[1]] += values.numel()
            pieces.append(values)
        # An image with no objects often has an empty tensor of another dtype and shape.
        pieces = [piece for piece in pieces if piece.numel()] or pieces
        row_shapes = {piece.shape[1:] for piece in pieces}
        joined = torch.cat([piece.reshape(-1) for piece in pieces])
        return (joined.reshape(-1, *row_shapes.pop()) if len(row_shapes) == 1 and joined.numel() else joined), sizes


def _to_tensor(dtype_name: str, data: bytes | memoryview) -> Tensor:
    dtype = vars(torch)[dtype_name]
    values = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return values.long() if dtype in (torch.uint16, torch.uint32) else values  # Few operators take those two.


def _decode(leaf: Leaf) -> Tensor | None:
    _, _, encoding, shape, data = leaf
    if encoding != PYTHON:
        return _to_tensor(encoding, data).reshape(shape) if array_copies.is_whole(encoding, shape, data) else None
    value = unpack(data)
    rows = value if isinstance(value, list | tuple) else [value]
    types = {type(number) for row in rows for number in (row if type(row) is list else [row])}
    # A long list was judged by its ends alone, and torch would never finish with one that holds itself.
    if not types <= {int, float, bool}:
        return None
    try:
        return torch.tensor(value, dtype=torch.float64 if float in types else None, device="cpu")
    except (OverflowError, RuntimeError, TypeError, ValueError):  # Its rows differ in length, or an integer is huge.
        return None


def read_fields(leaves: Iterable[Leaf], large: Mapping[int, Leaf] = {}) -> dict[Path, Field]:
    """Group a snapshot's leaves into fields. `large` has the whole copies that take the place of some, by position."""
    fields: dict[Path, Field] = {}
    for position, leaf in enumerate(leaves):
        fields.setdefault(leaf[0], Field(leaf[0]))._leaves.append(large.get(position, leaf))
    return fields
