"""The structs of check.cu, and how numbers are spelled in them."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_OPERANDS = 8
MAX_RANK = 8

_UNSIGNED, _SIGNED, _FLOAT = range(3)

_DESCRIPTION = struct.Struct(f"{10 + 2 * MAX_RANK}q")  # an Operand after its address
SLOT = struct.Struct("qq")
HEADER = struct.Struct("QqQQ")
OPERAND = struct.Struct(f"Q{_DESCRIPTION.size}s")
ARGUMENTS_SIZE = HEADER.size + MAX_OPERANDS * OPERAND.size
MAILBOX_WORDS = 4 + OPERAND.size // 8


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

#: Memory to check: its address, then what `describe` gives. A plain tuple, because one is built for every check.
Region = tuple[int, bytes, int]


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


def _to_ordinal(bound: float, element: Format) -> int:
    """The kernel's integer for a float that is not negative and that the format can hold."""
    return int.from_bytes(struct.pack(element.code, bound)[-element.width :], "little")


def _from_ordinal(ordinal: int, element: Format) -> float:
    if element.encoding != _FLOAT:
        return ordinal
    raw = abs(ordinal).to_bytes(element.width, "little").rjust(struct.calcsize(element.code), b"\0")
    return math.copysign(struct.unpack(element.code, raw)[0], ordinal)


def describe(
    element: Format,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    low: Any,
    high: Any,
    ignored: int | None,
    label: int = 0,
) -> tuple[bytes, int]:
    """An Operand without its address, and the number of elements to read.

    Strides count elements, and are None if dense. The label comes back with a finding.
    """
    if element.encoding == _FLOAT:
        low, high = _to_ordinal(low, element), _to_ordinal(high, element)
    count, rank = math.prod(shape), len(shape)
    if count and strides is not None:
        count = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
    unused = [0] * (MAX_RANK - rank)
    packed = _DESCRIPTION.pack(
        count, element.width, element.encoding, low, high, ignored is not None, ignored or 0,
        label << 8 | element.number, strides is None, rank, *shape, *unused, *(strides or [0] * rank), *unused,
    )  # fmt: skip
    return packed, count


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
