"""The test that the kernel must pass on each device before it is believed."""

import struct

from . import driver
from .launcher import KernelError, Launcher, mapped_words
from .layout import FORMATS, Region, describe

# format, struct code, values, stride, low, high, ignored. The last value alone is bad.
_CASES = (
    ("int64", "q", (0, -100, 9, 2**32), 1, 0, 9, -100),
    ("int32", "i", (-5, 77, 4, 77, -6), 2, -5, 4, None),
    ("uint8", "B", (0, 150, 156), 1, 0, 150, -100),
    ("float16", "e", (-0.0, 1.0, float("nan")), 1, 0, 1, None),
)
_WORDS_A_CASE = 4


def verify(launcher: Launcher, stream: int) -> None:
    with driver.inside(launcher.context):
        words, start = mapped_words(_WORDS_A_CASE * len(_CASES))
        good: list[Region] = []
        bad: list[Region] = []
        for label, (name, code, values, stride, *bounds) in enumerate(_CASES):
            offset, count = 8 * _WORDS_A_CASE * label, len(values[::stride])
            struct.pack_into(f"{len(values)}{code}", words, offset, *values)
            low, high, ignored = bounds
            for regions, size in ((good, count - 1), (bad, count)):
                strides = None if stride == 1 else (stride,)
                regions.append((start + offset, *describe(FORMATS[name], (size,), strides, low, high, ignored, label)))

        mailbox = launcher.mailboxes[True]
        launcher.launch(stream, [good[0], bad[1]], mailbox, token=7)
        answers = [launcher.launch(stream, good), *(launcher.launch(stream, [region]) for region in bad)]
        found = mailbox.read()
        mailbox.clear(stream)
    if answers != [True] + [False] * len(bad) or found != (7, 1, "int32", (3,), (2,), -6, -5, 4, None):
        raise KernelError("the kernel gave a wrong answer in its known-answer test")
