"""What a checked value means to the user, and so the words for it."""

from enum import IntEnum
from typing import NamedTuple


class Test(IntEnum):
    """As in check.cu."""

    RANGE = 0
    #: In range, starting at 0, and never falling.
    OFFSETS = 1
    #: Each row has a value that is not 0.
    ROWS = 2


class Role(NamedTuple):
    number: int  # its place in ROLES; this is what travels through the GPU
    argument: str  # as torch's public function calls it
    problem: str  # `size` is the highest valid value plus one; `s` and `es` are its plural endings
    allowed: str
    test: Test


ROLES: list[Role] = []


def _role(argument: str, problem: str, allowed: str = "{low}..{high}", test: Test = Test.RANGE) -> Role:
    ROLES.append(Role(len(ROLES), argument, problem, allowed, test))
    return ROLES[-1]


_UNIT = "0 to 1"

TARGET = _role("target", "target {value}, but the input has {size} class{es}")
LABEL = _role("targets", "target {value}, but there {are} {size} class{es}")
CTC_LABEL = _role("targets", "target {value}, but the input has {size} class{es}")
CLASS = _role("tensor", "class {value}, but num_classes is {size}")
PREDICTION = _role("input", "input {value}, which is not a probability", _UNIT)
SOFT_TARGET = _role("target", "target {value}, which is not a probability", _UNIT)

ID = _role("input", "id {value}, but the table has {size} row{s}")
OFFSET = _role("offsets", "offset {value}, but there are {high} ids", test=Test.OFFSETS)
FIRST_OFFSET = _role("offsets", "a first offset of {value}", "0")
FALLING_OFFSET = _role("offsets", "offset {value} after a larger one", "offsets that never decrease")

WEIGHT = _role("input", "weight {value}", "finite and not negative")
ROW_SUM = _role("row", "a row of weights that sums to {value}", "at least one weight above 0 in each row", Test.ROWS)
PROBABILITY = _role("input", "probability {value}", _UNIT)
RATE = _role("input", "rate {value}", "0 or more")

INDEX = _role("index", "index {value}, but the dimension has size {size}")
FLAT_INDEX = _role("index", "index {value}, but the tensor has {size} element{s}")
POOL_INDEX = _role("indices", "index {value}, but each channel of the output has {size} element{s}")
MASK_COUNT = _role("mask.sum()", "a mask that selects {value} elements, but the source has {high}")
REPEAT = _role("repeats", "repeat count {value}", "0 or more")
REPEAT_SUM = _role("repeats.sum()", "repeats that sum to {value}, but output_size is {high}", "{high}")
