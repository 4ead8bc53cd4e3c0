"""The structs of check.cu, and how numbers are spelled in them."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from .._report.kinds import ROLES, Role, Test

MAX_OPERANDS = 8
MAX_RANK = 8

_UNSIGNED, _SIGNED, _FLOAT = range(3)

_DESCRIPTION = struct.Struct(f"{13 + 2 * MAX_RANK}q")  # an Operand after its two addresses
HEADER = struct.Struct("QqqQq")
OPERAND = struct.Struct(f"QQ{_DESCRIPTION.size}s")
ARGUMENTS_SIZE = HEADER.size + MAX_OPERANDS * OPERAND.size
LAUNCH_WORD = 1  # of the arguments
SCRATCH_SIZE = 8 * (2 * MAX_OPERANDS + 2)
# A Mailbox, in words.
LATEST_LAUNCH, SIGNATURE, FIRST_REPORT = range(3)
REPORT_WORDS = 5 + OPERAND.size // 8

_WARP, _BLOCK, _ELEMENTS_A_THREAD = 32, 256, 4
_MOST_BLOCKS = 1024  # enough to fill the largest GPU


class Format(NamedTuple):
    """An element type."""

    name: str
    width: int
    encoding: int
    code: str = ""  # of the struct module; bfloat16 is the upper half of a float32


_FORMATS = [
    *(Format(f"int{8 * width}", width, _SIGNED) for width in (1, 2, 4, 8)),
    *(Format(f"uint{8 * width}", width, _UNSIGNED) for width in (1, 2, 4, 8)),
    Format("bool", 1, _UNSIGNED),
    Format("float16", 2, _FLOAT, "<e"),
    Format("bfloat16", 2, _FLOAT, "<f"),
    Format("float32", 4, _FLOAT, "<f"),
    Format("float64", 8, _FLOAT, "<d"),
]
FORMATS = {element.name: element for element in _FORMATS}


class Description(NamedTuple):
    """An Operand without its addresses, and the launch that suits it."""

    packed: bytes
    width: int
    blocks: int  # 0 if there is nothing to read
    threads: int


#: Memory to check: its address, its copy's address or 0, and its description.
Region = tuple[int, int, Description]


class Report(NamedTuple):
    """One bad value, as the kernel saw it."""

    launch: int
    sequence: int
    site: int
    role: Role
    dtype: str
    shape: tuple[int, ...]
    position: tuple[int, ...]
    value: float
    low: float
    high: float
    ignored: int | None


def address_word(operand: int) -> int:
    """Where the arguments hold an operand's address. That of its copy comes next."""
    return (HEADER.size + operand * OPERAND.size) // 8


def _to_ordinal(bound: float, element: Format) -> int:
    """The kernel's integer for a float that is not negative and that the format can hold."""
    return int.from_bytes(struct.pack(element.code, bound)[-element.width :], "little")


def _from_ordinal(ordinal: int, element: Format) -> float:
    if element.encoding != _FLOAT:
        return ordinal
    raw = abs(ordinal).to_bytes(element.width, "little").rjust(struct.calcsize(element.code), b"\0")
    return math.copysign(struct.unpack(element.code, raw)[0], ordinal)


def describe(
    role: Role,
    element: Format,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    low: float,
    high: float,
    ignored: int | None,
    copy_width: int = 0,
) -> Description:
    """Strides count elements, and are None if dense."""
    if element.encoding == _FLOAT:
        low, high = _to_ordinal(low, element), _to_ordinal(high, element)
    count, rank = math.prod(shape), len(shape)
    skips_repeats = strides is not None and role.test is Test.RANGE and not copy_width
    if count and strides and skips_repeats:
        count = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
    unused = [0] * (MAX_RANK - rank)
    packed = _DESCRIPTION.pack(
        count, element.width, copy_width, element.encoding, role.test, low, high, ignored is not None, ignored or 0,
        role.number << 8 | _FORMATS.index(element), strides is None, skips_repeats,
        rank, *shape, *unused, *(strides or [0] * rank), *unused,
    )  # fmt: skip
    by_row = count and role.test is Test.ROWS
    blocks = count // shape[-1] if by_row else -(-count // (_BLOCK * _ELEMENTS_A_THREAD))
    threads = _BLOCK if (shape[-1] if by_row else count) > _WARP * _ELEMENTS_A_THREAD else _WARP
    return Description(packed, element.width, min(blocks, _MOST_BLOCKS), threads)


def unpack_report(words: Sequence[int]) -> Report:
    launch, sequence, site, flat, value = words[:5]
    low, high, has_ignored, ignored, role_and_format, _, skips_repeats, rank, *rest = words[12:]
    role, element = ROLES[role_and_format >> 8], _FORMATS[role_and_format & 0xFF]
    shape, position = rest[:rank], [0] * rank
    for dim in reversed(range(rank)):
        if rest[MAX_RANK + dim] or not skips_repeats:
            flat, position[dim] = divmod(flat, shape[dim])
    found, lowest, highest = (_from_ordinal(ordinal, element) for ordinal in (value, low, high))
    if role.test is Test.ROWS:
        found, position = 0, position[:-1]
    return Report(
        launch, sequence, site, role, element.name, tuple(shape), tuple(position),
        found, lowest, highest, ignored if has_ignored else None,
    )  # fmt: skip
