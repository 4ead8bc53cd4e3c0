"""The test that the kernel must pass on each device before its answers are believed."""

import math
import struct
from typing import NamedTuple

from .._cuda import driver
from .launcher import KernelError, Launcher
from .layout import ELEMENT_TYPES, Operand, Test, describe
from .result_buffer import allocate_mapped_words, allocate_result_buffers


class _Case(NamedTuple):
    """An array in which the last value is bad, and no other that the stride reaches."""

    test: Test
    dtype: str
    struct_format: str
    values: tuple[float, ...]
    #: The lowest and the highest valid value, and the ignored one.
    valid: tuple[float, float, int | None]
    #: What the sanitized copy must hold, if one is made.
    sanitized: tuple[int, ...] = ()
    stride: int = 1


_CASES = (
    _Case(Test.RANGE, "int32", "i", (-5, 77, 4, 77, -6), (-5, 4, None), (-5, 4, 0), stride=2),
    _Case(Test.RANGE, "int64", "q", (0, -100, 9, 2**32), (0, 9, -100), (0, -100, 9, -100)),
    _Case(Test.RANGE, "uint8", "B", (0, 150, 156), (0, 150, -100), (0, 150, -100)),
    _Case(Test.OFFSETS, "int64", "q", (0, 2, 1), (0, 5, None), (0, 5, 5)),
    _Case(Test.RANGE, "float16", "e", (-0.0, 1.0, math.nan), (0, 1, None)),
    _Case(Test.ROWS, "float32", "f", (0.5, -0.0), (0, 0, None)),
)
#: Each case has this many words for its values, and as many for its copy.
_WORDS = 4
_SITE = 7


def _operand(case: _Case, tag: int, address: int, length: int) -> Operand:
    """Describe the first `length` values of a case, as a column unless they are offsets."""
    shape = (length,) if case.test is Test.OFFSETS else (length, 1)
    strides = None if case.stride == 1 else (case.stride, 1)
    copy_width = 8 if case.sanitized else 0
    description = describe(case.test, tag, ELEMENT_TYPES[case.dtype], shape, strides, *case.valid, copy_width)
    return Operand(address, address + 8 * _WORDS if case.sanitized else 0, description)


def _require(is_right: bool) -> None:
    if not is_right:
        raise KernelError("the kernel gave a wrong answer in its known-answer test")


def verify(launcher: Launcher) -> None:
    """Raise KernelError unless the kernel finds each bad value, copies rightly, and passes the good values."""
    stream = launcher.own_stream.value or 0
    with driver.inside(launcher.context):
        words, start_address = allocate_mapped_words(2 * _WORDS * len(_CASES))
        good, bad = [], []
        for tag, case in enumerate(_CASES):
            first_word = 2 * _WORDS * tag
            length = len(case.values[:: case.stride])
            struct.pack_into(f"{len(case.values)}{case.struct_format}", words, 8 * first_word, *case.values)
            good.append(_operand(case, tag, start_address + 8 * first_word, length - 1))
            bad.append(_operand(case, tag, start_address + 8 * first_word, length))
            result = launcher.check(stream, [bad[tag]])
            _require(result is not None and (result.tag, result.position[0]) == (tag, length - 1))
            _require(tuple(words[first_word + _WORDS :][: len(case.sanitized)]) == case.sanitized)

        (ring,) = allocate_result_buffers(1, 2, launcher.own_stream)
        launcher.record(stream, [good[1], bad[0]], _SITE, ring)
        _require(launcher.check(stream, good) is None)
        _, recorded = ring.peek()
        _require([(result.site, result.value) for result in recorded] == [(_SITE, _CASES[0].values[-1])])
