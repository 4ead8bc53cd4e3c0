"""The kinds of value that are checked, such as a class target or an id, and the words for each."""

from typing import NamedTuple

from .._kernel.layout import Test


class ValueKind(NamedTuple):
    #: Its index in `KINDS`. This is what the kernel is given, and hands back with a bad value.
    number: int
    #: What torch's public function calls the argument.
    argument: str
    #: Completes "<operator> got". `size` is the highest valid value plus one, and `s`, `es` and `are` agree with it.
    problem: str
    #: The message's `allowed` row.
    allowed: str
    test: Test

    @property
    def may_come_from_data(self) -> bool:
        """Whether such a value can come straight from a dataset, so that its sample is worth looking for."""
        return self in (TARGET, LABEL, CTC_LABEL, CLASS, SOFT_TARGET, ID, INDEX)


KINDS: list[ValueKind] = []


def _kind(argument: str, problem: str, allowed: str = "{low}..{high}", test: Test = Test.RANGE) -> ValueKind:
    KINDS.append(ValueKind(len(KINDS), argument, problem, allowed, test))
    return KINDS[-1]


_UNIT = "0 to 1"

# Losses. LABEL is for check_targets, and CLASS for one_hot.
TARGET = _kind("target", "target {value}, but the input has {size} class{es}")
LABEL = _kind("targets", "target {value}, but there {are} {size} class{es}")
CTC_LABEL = _kind("targets", "target {value}, but the input has {size} class{es}")
CLASS = _kind("tensor", "class {value}, but num_classes is {size}")
PREDICTION = _kind("input", "input {value}, which is not a probability", _UNIT)
SOFT_TARGET = _kind("target", "target {value}, which is not a probability", _UNIT)

# Embeddings. The kernel tests only OFFSET; the two after it word the ways in which that test can fail.
ID = _kind("input", "id {value}, but the table has {size} row{s}")
OFFSET = _kind("offsets", "offset {value}, but there are {high} ids", test=Test.OFFSETS)
FIRST_OFFSET = _kind("offsets", "a first offset of {value}", "0")
FALLING_OFFSET = _kind("offsets", "offset {value} after a larger one", "offsets that never decrease")

# Sampling
WEIGHT = _kind("input", "weight {value}", "finite and not negative")
ROW_SUM = _kind("row", "a row of weights that sums to {value}", "at least one weight above 0 in each row", Test.ROWS)
PROBABILITY = _kind("input", "probability {value}", _UNIT)
RATE = _kind("input", "rate {value}", "0 or more")

# Indexing
INDEX = _kind("index", "index {value}, but the dimension has size {size}")
FLAT_INDEX = _kind("index", "index {value}, but the tensor has {size} element{s}")
POOL_INDEX = _kind("indices", "index {value}, but each channel of the output has {size} element{s}")
MASK_COUNT = _kind("mask.sum()", "a mask that selects {value} elements, but the source has {high}")
REPEAT = _kind("repeats", "repeat count {value}", "0 or more")
REPEAT_SUM = _kind("repeats.sum()", "repeats that sum to {value}, but output_size is {high}", "{high}")
