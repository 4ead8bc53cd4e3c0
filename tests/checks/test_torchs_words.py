"""Where gpuguard's error replaces torch's, whatever catches or matches torch's still does."""

import pytest
import torch
import torch.nn.functional as F
from cases import BAD, evaluate
from helpers import sanitizes

import gpuguard
from gpuguard import OutOfRangeError


def error_of(action):
    with pytest.raises((IndexError, RuntimeError)) as caught:
        action()
    return caught.value


def test_every_error_on_the_cpu_keeps_its_class_and_its_words():
    # torch lets falling offsets and CTC's labels through, and may crash on them.
    codes = [case.code for case in BAD if case.op != "ctc_loss" and "T([0,2,1])" not in case.code]
    stock = {code: error_of(lambda code=code: evaluate(code, "cpu")) for code in codes}
    gpuguard.install(checks="all")
    replaced = 0
    for code, torchs in stock.items():
        ours = error_of(lambda code=code: evaluate(code, "cpu"))
        assert isinstance(ours, type(torchs)), code
        assert str(torchs).partition("\n")[0] in str(ours), code
        replaced += isinstance(ours, OutOfRangeError)
    assert replaced > 60


@sanitizes
def test_so_does_one_that_was_not_tolerated():
    def loss():
        F.cross_entropy(torch.zeros(1, 3, requires_grad=True), torch.tensor([7]))

    torchs = error_of(loss)
    gpuguard.install(tolerate=1)
    ours = error_of(loss)
    assert isinstance(ours, OutOfRangeError) and isinstance(ours, IndexError)
    assert str(torchs) in str(ours)
