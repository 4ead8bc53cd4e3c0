"""The test that the kernel must pass on each device before it is believed."""

import math
import struct
from typing import NamedTuple

from .._cuda import driver
from .._report import kinds as roles
from .._report.kinds import Role
from .launcher import KernelError, Launcher
from .layout import FORMATS, Region, describe
from .result_buffer import mailboxes, mapped_words


class _Case(NamedTuple):
    """The last of the values is bad, and no other."""

    role: Role
    dtype: str
    code: str  # of the struct module
    values: tuple[float, ...]
    bound: tuple[float, float, int | None]
    mended: tuple[int, ...] = ()
    stride: int = 1


_CASES = (
    _Case(roles.INDEX, "int32", "i", (-5, 77, 4, 77, -6), (-5, 4, None), (-5, 4, 0), stride=2),
    _Case(roles.TARGET, "int64", "q", (0, -100, 9, 2**32), (0, 9, -100), (0, -100, 9, -100)),
    _Case(roles.TARGET, "uint8", "B", (0, 150, 156), (0, 150, -100), (0, 150, -100)),
    _Case(roles.OFFSET, "int64", "q", (0, 2, 1), (0, 5, None), (0, 5, 5)),
    _Case(roles.PROBABILITY, "float16", "e", (-0.0, 1.0, math.nan), (0, 1, None)),
    _Case(roles.ROW_SUM, "float32", "f", (0.5, -0.0), (0, 0, None)),
)
_WORDS = 4  # for a case's values, and as many for its copy


def _region(case: _Case, address: int, size: int) -> Region:
    shape, strides = (size, 1), None if case.stride == 1 else (case.stride, 1)
    if case.role is roles.OFFSET:
        shape = shape[:1]  # type: ignore[assignment]
    description = describe(case.role, FORMATS[case.dtype], shape, strides, *case.bound, 8 * bool(case.mended))
    return address, address + 8 * _WORDS if case.mended else 0, description


def verify(launcher: Launcher) -> None:
    stream = launcher.own_stream.value or 0
    with driver.inside(launcher.context):
        words, start = mapped_words(2 * _WORDS * len(_CASES))
        (ring,) = mailboxes(1, 2, launcher.own_stream)
        good, bad, right = [], [], []
        for index, case in enumerate(_CASES):
            place, size = 2 * _WORDS * index, len(case.values[:: case.stride])
            struct.pack_into(f"{len(case.values)}{case.code}", words, 8 * place, *case.values)
            good.append(_region(case, start + 8 * place, size - 1))
            bad.append(_region(case, start + 8 * place, size))
            report = launcher.check(stream, bad[-1:])
            right.append(report is not None and (report.role, report.position[0]) == (case.role, size - 1))
            right.append(tuple(words[place + _WORDS :][: len(case.mended)]) == case.mended)

        launcher.idle.append(launcher.launch(stream, [good[1], bad[0]], ring=ring, site=7))
        right.append(launcher.check(stream, good) is None)
        right.append([(report.site, report.value) for report in ring.peek()[1]] == [(7, -6)])
    if not all(right):
        raise KernelError("the kernel gave a wrong answer in its known-answer test")
