"""Packs the kernel's arguments and unpacks its results. It mirrors the structs of check.cu, whose fields are words.

A word is 8 bytes. An operand is one array that the kernel reads, with its valid range.
"""

import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

MAX_OPERANDS = 8
MAX_RANK = 8

# The struct Arguments is a header and then the operands. An Operand is two addresses and then its description.
HEADER = struct.Struct("QqqQq")
_DESCRIPTION = struct.Struct(f"{13 + 2 * MAX_RANK}q")
OPERAND = struct.Struct(f"QQ{_DESCRIPTION.size}s")
ARGUMENTS_SIZE = HEADER.size + MAX_OPERANDS * OPERAND.size
#: The word of the arguments that holds the launch's number.
LAUNCH_WORD = 1

# The words of the struct ResultBuffer. A result begins with the number of its launch.
LATEST_LAUNCH, SIGNATURE, FIRST_RESULT = range(3)
RESULT_WORDS = 5 + OPERAND.size // 8
SCRATCH_SIZE = 8 * (2 * MAX_OPERANDS + 2)

_WARP_SIZE = 32
_BLOCK_SIZE = 256
_ELEMENTS_PER_THREAD = 4
_MAX_BLOCKS = 1024  # This fills the largest GPU.

_UNSIGNED, _SIGNED, _FLOAT = range(3)


class Test(IntEnum):
    """What the kernel requires of an operand."""

    #: Each value is in the range.
    RANGE = 0
    #: Each value is in the range, the first is 0, and none is smaller than the one before it.
    OFFSETS = 1
    #: Each row has a value that is not 0.
    ROWS = 2


class ElementType(NamedTuple):
    name: str
    width: int
    encoding: int
    #: For a float, its format in the struct module. A bfloat16 is the upper half of a float32.
    struct_format: str = ""


_ELEMENT_TYPES = [
    *(ElementType(f"int{8 * width}", width, _SIGNED) for width in (1, 2, 4, 8)),
    *(ElementType(f"uint{8 * width}", width, _UNSIGNED) for width in (1, 2, 4, 8)),
    ElementType("bool", 1, _UNSIGNED),
    ElementType("float16", 2, _FLOAT, "<e"),
    ElementType("bfloat16", 2, _FLOAT, "<f"),
    ElementType("float32", 4, _FLOAT, "<f"),
    ElementType("float64", 8, _FLOAT, "<d"),
]
#: By the dtype's name in torch and NumPy.
ELEMENT_TYPES = {element.name: element for element in _ELEMENT_TYPES}


class Description(NamedTuple):
    """All of an operand but its addresses, and the launch size that suits it."""

    packed: bytes
    element_width: int
    #: It is 0 if there is nothing to read.
    blocks: int
    threads: int


class Operand(NamedTuple):
    address: int
    #: Where to write a sanitized copy, or 0 for none.
    copy_address: int
    description: Description


class KernelResult(NamedTuple):
    """One bad value, as the kernel saw it."""

    launch: int
    #: Counts the results that have been written to the same buffer.
    sequence: int
    #: The numbers that the caller gave to the call site and to the operand.
    site: int
    tag: int
    dtype: str
    shape: tuple[int, ...]
    position: tuple[int, ...]
    value: float
    low: float
    high: float
    ignored: int | None


def address_word(operand_index: int) -> int:
    """Return the word of the arguments that holds an operand's address. The next holds that of its copy."""
    return (HEADER.size + operand_index * OPERAND.size) // 8


# The kernel compares floats as ordinals: the bits of the magnitude, read as an integer and given the float's sign.


def _to_ordinal(limit: float, element: ElementType) -> int:
    """Return the ordinal of a float that is not negative and that the element type holds exactly."""
    return int.from_bytes(struct.pack(element.struct_format, limit)[-element.width :], "little")


def _from_ordinal(ordinal: int, element: ElementType) -> float:
    if element.encoding != _FLOAT:
        return ordinal
    magnitude = abs(ordinal).to_bytes(element.width, "little").rjust(struct.calcsize(element.struct_format), b"\0")
    return math.copysign(struct.unpack(element.struct_format, magnitude)[0], ordinal)


def _launch_size(test: Test, count: int, shape: Sequence[int]) -> tuple[int, int]:
    """Return the number of blocks, and of threads in each, for reading `count` elements."""
    if count and test is Test.ROWS:
        length = shape[-1]
        blocks = count // length
    else:
        length = count
        blocks = math.ceil(count / (_BLOCK_SIZE * _ELEMENTS_PER_THREAD))
    threads = _BLOCK_SIZE if length > _WARP_SIZE * _ELEMENTS_PER_THREAD else _WARP_SIZE
    return min(blocks, _MAX_BLOCKS), threads


def describe(
    test: Test,
    tag: int,
    element: ElementType,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    low: float,
    high: float,
    ignored: int | None,
    copy_width: int = 0,
) -> Description:
    """Pack an array's layout and range. `tag` comes back with a result. Strides count elements; None is dense."""
    if element.encoding == _FLOAT:
        low = _to_ordinal(low, element)
        high = _to_ordinal(high, element)
    count = math.prod(shape)
    # An expanded dimension repeats its values, so it is read once, unless each position must be copied or compared.
    skips_repeats = strides is not None and test is Test.RANGE and not copy_width
    if count and strides and skips_repeats:
        count = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
    rank = len(shape)
    padding = [0] * (MAX_RANK - rank)
    packed = _DESCRIPTION.pack(
        count, element.width, copy_width, element.encoding, test,
        low, high, ignored is not None, ignored or 0,
        tag << 8 | _ELEMENT_TYPES.index(element), strides is None, skips_repeats,
        rank, *shape, *padding, *(strides or [0] * rank), *padding,
    )  # fmt: skip
    return Description(packed, element.width, *_launch_size(test, count, shape))


def unpack_result(words: Sequence[int]) -> KernelResult:
    """Read a struct Result, which ends with a copy of the operand that held the bad value."""
    launch, sequence, site, flat_index, value = words[:5]
    test, low, high, has_ignored, ignored, tag_and_type, _, skips_repeats, rank, *sizes_and_strides = words[11:]
    element = _ELEMENT_TYPES[tag_and_type & 0xFF]
    shape = sizes_and_strides[:rank]
    strides = sizes_and_strides[MAX_RANK:]
    position = [0] * rank
    for dim in reversed(range(rank)):
        if strides[dim] or not skips_repeats:
            flat_index, position[dim] = divmod(flat_index, shape[dim])
    is_row = test == Test.ROWS  # Then the bad value is the row's sum, and the position is the row's.
    return KernelResult(
        launch,
        sequence,
        site,
        tag=tag_and_type >> 8,
        dtype=element.name,
        shape=tuple(shape),
        position=tuple(position[:-1] if is_row else position),
        value=0 if is_row else _from_ordinal(value, element),
        low=_from_ordinal(low, element),
        high=_from_ordinal(high, element),
        ignored=ignored if has_ignored else None,
    )
