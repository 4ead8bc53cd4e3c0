"""The structs of check.cu, and how numbers are spelled in them."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_OPERANDS = 8
MAX_RANK = 8

_UNSIGNED, _SIGNED, _FLOAT = range(3)

HEADER = struct.Struct("QqQQ")
_FIELDS = struct.Struct("Q10q")
_DIMENSIONS = [struct.Struct(f"{rank}q") for rank in range(MAX_RANK + 1)]
_STRIDES_AT = _FIELDS.size + _DIMENSIONS[MAX_RANK].size
OPERAND_SIZE = _STRIDES_AT + _DIMENSIONS[MAX_RANK].size
ARGUMENTS_SIZE = HEADER.size + MAX_OPERANDS * OPERAND_SIZE
MAILBOX_WORDS = 4 + OPERAND_SIZE // 8


class Format(NamedTuple):
    """An element type."""

    number: int
    name: str
    width: int
    encoding: int
    code: str = ""  # of the struct module; bfloat16 is the upper half of a float32


_FORMATS = [
    *((f"int{8 * width}", width, _SIGNED, "") for width in (1, 2, 4, 8)),
    *((f"uint{8 * width}", width, _UNSIGNED, "") for width in (1, 2, 4, 8)),
    ("bool", 1, _UNSIGNED, ""),
    ("float16", 2, _FLOAT, "<e"),
    ("bfloat16", 2, _FLOAT, "<f"),
    ("float32", 4, _FLOAT, "<f"),
    ("float64", 8, _FLOAT, "<d"),
]
FORMATS = {row[0]: Format(number, *row) for number, row in enumerate(_FORMATS)}

#: Memory to check: address, format, shape, strides in elements (None if dense), the lowest and
#: highest valid value, one more valid value or None, and a number that comes back with a finding.
#: A plain tuple, because one is built for every check.
Region = tuple[int, Format, Sequence[int], Sequence[int] | None, Any, Any, int | None, int]


class Recorded(NamedTuple):
    """The contents of a mailbox."""

    token: int
    label: int
    dtype: str
    shape: tuple[int, ...]
    position: tuple[int, ...]
    value: float
    low: float
    high: float
    ignored: int | None


@functools.cache
def _to_ordinal(bound: float, element: Format) -> int:
    """The kernel's integer for a float that is not negative and that the format can hold."""
    return int.from_bytes(struct.pack(element.code, bound)[-element.width :], "little")


def _from_ordinal(ordinal: int, element: Format) -> float:
    if element.encoding != _FLOAT:
        return ordinal
    raw = abs(ordinal).to_bytes(element.width, "little").rjust(struct.calcsize(element.code), b"\0")
    return math.copysign(struct.unpack(element.code, raw)[0], ordinal)


def pack_operands(buffer: Any, regions: Sequence[Region], with_shapes: bool) -> int:
    """Write the regions after the header, and return the largest count."""
    offset, largest = HEADER.size, 0
    for address, element, shape, strides, low, high, ignored, label in regions:
        number, _, width, encoding, _ = element
        rank = len(shape)
        if encoding == _FLOAT:
            low, high = _to_ordinal(low, element), _to_ordinal(high, element)
        count = math.prod(shape)
        if strides is not None:
            count = count and math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
            _DIMENSIONS[rank].pack_into(buffer, offset + _STRIDES_AT, *strides)
        if with_shapes or strides is not None:
            _DIMENSIONS[rank].pack_into(buffer, offset + _FIELDS.size, *shape)
        _FIELDS.pack_into(
            buffer, offset, address, count, width, encoding, low, high,
            ignored is not None, ignored or 0, label << 8 | number, strides is None, rank,
        )  # fmt: skip
        offset += OPERAND_SIZE
        if count > largest:
            largest = count
    return largest


def unpack_mailbox(words: Sequence[int]) -> Recorded:
    _, token, flat, value, _, _, _, _, low, high, has_ignored, ignored, label, dense, rank, *rest = words
    element = list(FORMATS.values())[label & 0xFF]
    shape, position = rest[:rank], [0] * rank
    for dim in reversed(range(rank)):
        if dense or rest[MAX_RANK + dim]:
            flat, position[dim] = divmod(flat, shape[dim])
    found, lowest, highest = (_from_ordinal(ordinal, element) for ordinal in (value, low, high))
    return Recorded(
        token, label >> 8, element.name, tuple(shape), tuple(position),
        found, lowest, highest, ignored if has_ignored else None,
    )  # fmt: skip
