"""Each hint has an input where it must speak, and a near miss where it must not."""

import pytest
from cases import evaluate

import gpuguard
from gpuguard._checks import message
from gpuguard._checks.hints import HINTS, hint_for


def labels(classes, values, options=""):
    return f"F.cross_entropy(Z(1,{classes},{len(values)}), T([{values}]){options})"


def ids(rows, values):
    return f"F.embedding(T({values}), Z({rows},1))"


def margin(values):
    return f"F.multi_margin_loss(Z({len(values)},5), T({values}))"


def bce(input, target):
    return f"F.binary_cross_entropy(T([{input}]), T([{target}]))"


INPUTS = {
    "garbage": (labels(5, [0, 2**40]), labels(5, [0, 9000])),
    "binary mask": (labels(2, [0, 255]), labels(2, [0, 1, 255])),
    "interpolated mask": (labels(2, [0, 131, 255]), labels(19, [0, 3, 19, 255])),
    "void and more": (labels(19, [0, 33, 255]), labels(19, [0, 33, 34])),
    "void": (labels(19, [0, 7, 255]), labels(1, [0, 255])),
    "signs": (labels(2, [1, -1]), labels(2, [0, 1, -1])),
    "other marker": (labels(5, [1, -100], ", ignore_index=-1"), labels(5, [1, -7])),
    "marker without ignore_index": (margin([1, -100]), labels(5, [1, -1])),
    "labels from 1": (labels(3, [1, 2, 3]), labels(3, [0, 2, 3])),
    "num_classes one short": ("gpuguard.check_targets(T([0, 3]), 3)", "gpuguard.check_targets(T([0, 4]), 3)"),
    "head one short": (labels(3, [0, 3]), labels(3, [0, 3, 4])),
    "outlier": (labels(5, [1, 44]), labels(5, [1, 44, 45])),
    "class count": (labels(4, [0, 6, 9]), labels(4, [0, -6])),
    "labels as input": (ids(9, [3, -100]), ids(9, [3, -99])),
    "negative padding": (ids(9, [3, -1]), ids(9, [3, -2])),
    "token types": (ids(1, [0, 0, 1]), ids(1, [0, 0, 7])),
    "offset positions": (ids(6, [2, 3, 4, 5, 6]), ids(6, [2, 4, 3, 5, 6])),
    "positions": (ids(4, [0, 1, 2, 3, 4]), ids(4, [3, 4])),
    "added tokens": (ids(1000, [7, 1001]), ids(1000, [7, 1500])),
    "larger vocabulary": (ids(40, [3, 57]), ids(40, [3, -57])),
    "full cache": ("Z(4).index_copy(0, T([4]), Z(1))", "Z(4).index_copy(0, T([9]), Z(1))"),
    "one channel": ("Z(1).gather(0, T([0,1]))", "Z(1).gather(0, T([0,5]))"),
    "two-class table": ("Z(2).gather(0, T([0,4]))", "Z(3).gather(0, T([0,4]))"),
    "indices from 1": ("Z(3)[T([1,3])]", "Z(3)[T([0,3])]"),
    "masked labels as indices": ("Z(9).gather(0, T([-100]))", "Z(9).gather(0, T([-50]))"),
    "no wrapping": ("Z(3).gather(0, T([-1]))", "Z(3)[T([-4])]"),
    "nan": (bce("nan", 0.0), bce(2.0, 0.0)),
    "overflow": ("torch.multinomial(T([1,inf]), 1)", "torch.multinomial(T([1,-inf]), 1)"),
    "logits in a loss": (bce(3.1, 0.0), bce(1.0001, 0.0)),
    "unscaled mask": (bce(0.5, 255.0), bce(0.5, 2.0)),
    "logits in sampling": ("torch.bernoulli(T([-2.]))", "torch.bernoulli(T([-1e-6]))"),
    "all filtered": ("torch.multinomial(Z(2), 1)", "torch.multinomial(T([0,nan]), 1)"),
}


def outcome(code):
    """The name of the hint's row, and the error."""
    rows = []
    message.hint_for = lambda found: rows.append(hint_for(found)) or rows[-1]
    with gpuguard.guard(), pytest.raises(gpuguard.OutOfRangeError) as caught:
        evaluate(code, "cpu")
    return rows[-1] and rows[-1].name, caught.value


@pytest.mark.parametrize("name", [hint.name for hint in HINTS])
def test_it_fires_only_where_it_fits(name):
    fitting, near_miss = INPUTS[name]
    row, error = outcome(fitting)
    assert row == name
    assert error.hint in " ".join(str(error).split())
    assert outcome(near_miss)[0] != name


@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize("values", [[0, 255], [255, 255]])
def test_a_binary_masks_foreground_is_never_called_void(classes, values):
    assert "ignore" not in outcome(labels(classes, values))[1].hint


def test_weak_evidence_gets_no_hint():
    _, error = outcome("Z(9)[T([0, 20])]")
    assert error.hint is None
    assert "hint " not in str(error)
