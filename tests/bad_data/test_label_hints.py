"""Each label hint has labels for which it says certain words, a near miss where it does not, and mostly a cure."""

import re
from typing import NamedTuple

import pytest
from cases import evaluate

import gpuguard
from gpuguard._diagnose.labels import label_hints


class Case(NamedTuple):
    words: str  # the advice that matters
    fitting: str
    near_miss: str
    cured: str | None = None  # the same program with the advice followed


def labels(classes, values, options=""):
    return f"F.cross_entropy(Z(1,{classes},{len(values)}), T([{values}]){options})"


def margin(values):
    return f"F.multi_margin_loss(Z({len(values)},5), T({values}))"


CASES = {
    "one class": Case("the head is wrong", labels(1, [0, 1, 4]), labels(2, [0, 1, 4]), labels(5, [0, 1, 4])),
    "tokens": Case(
        "60000 is corrupt or comes from another tokenizer", labels(50257, [7, 60000]), labels(100, [7, 600])
    ),
    "binary mask": Case(
        "255 is its foreground. Map 255 to 1", labels(2, [0, 255]), labels(2, [0, 1, 255]), labels(2, [0, 1])
    ),
    "interpolated mask": Case("Resize with mode='nearest'", labels(2, [0, 131, 255]), labels(19, [0, 3, 19, 255])),
    "void and more": Case(
        "other labels are out of range too. Check the number of classes",
        labels(19, [0, 33, 255]),
        labels(19, [0, 33, 34]),
    ),
    "signs": Case("map -1 to 0", labels(2, [1, -1]), labels(2, [0, 1, -1]), labels(2, [1, 0])),
    "unlabelled": Case(
        "only -1, as in a test split whose labels are withheld. Leave this data out",
        labels(3, [-1, -1, -1]),
        labels(3, [-1, 2, -1]),
    ),
    "two markers": Case("map 255 to -100", labels(5, [1, -100, 255]), labels(5, [1, 255]), labels(5, [1, -100, -100])),
    "marker or first class": Case(
        "so that 2 never occurs, add 1 to each", labels(3, [-1, 0, 1]), labels(3, [-1, 0, 2]), labels(3, [0, 1, 2])
    ),
    "marker": Case(
        "pass ignore_index=255",
        labels(19, [0, 7, 255]),
        labels(254, [0, 255]),
        labels(19, [0, 7, 255], ", ignore_index=255"),
    ),
    "marker without ignore_index": Case(
        "multi_margin_loss has no ignore_index. If so, replace them with 0",
        margin([1, -100]),
        labels(5, [4, -1]),
        margin([1, 0]),
    ),
    "negative": Case("corrupt, or the labels must be mapped to 0..4", labels(5, [1, -7]), labels(5, [1, 7])),
    "one short": Case("one short: label 3 needs 4 outputs", labels(3, [0, 3]), labels(3, [0, 3, 4]), labels(4, [0, 3])),
    "labels from 1": Case(
        "start at 1 and need 1 subtracted", labels(3, [1, 2, 3]), labels(3, [0, 2, 3]), labels(3, [0, 1, 2])
    ),
    "class count": Case(
        "more classes than 4, and label 9 needs 10 outputs",
        labels(4, [0, 6, 9]),
        labels(4, [0, -6]),
        labels(10, [0, 6, 9]),
    ),
}


def hint_of(program):
    with gpuguard.guard(), pytest.raises(gpuguard.OutOfRangeError) as caught:
        evaluate(program, "cpu")
    return caught.value.hint


def test_every_hint_has_a_case():
    assert {hint.name for hint in (*label_hints.BY_VALUE, *label_hints.BY_RANGE)} == CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_it_speaks_only_where_it_fits_and_its_advice_works(name):
    case = CASES[name]
    assert case.words in hint_of(case.fitting)
    assert re.sub(r"\d+", "", case.words) not in re.sub(r"\d+", "", hint_of(case.near_miss))
    if case.cured:
        with gpuguard.guard():
            assert evaluate(case.cured, "cpu").isfinite().all()


def test_a_marker_that_is_not_the_ignore_index():
    assert "pass ignore_index=-100" in hint_of(labels(5, [1, -100], ", ignore_index=-1"))


def test_a_binary_mask_under_one_output_is_cured_in_two_steps():
    assert "Map 255 to 1" in hint_of(labels(1, [0, 255]))
    assert "2 for yes or no" in hint_of(labels(1, [0, 1]))
