"""The NaN search in a script. This file imports no torch, so its test also runs on Windows, which has no fork."""

import pytest
from helpers import INSTALL, flat, needs, python

pytestmark = [needs("torch"), pytest.mark.slow]


def test_negative_arguments_are_read_from_the_graph():
    """autograd gives `ignore_index=-100` and `dim=-1` as unsigned C longs, whose width depends on the platform."""
    job = """
        import torch
        import torch.nn.functional as F

        F.cross_entropy(torch.nn.Linear(4, 3)(torch.ones(2, 4)), torch.tensor([-100, -100])).backward()

        mask = torch.tensor([[False, False, True], [True, True, True]])
        scores = torch.nn.Linear(4, 3)(torch.ones(2, 4)).masked_fill(mask, -torch.inf)
        scores.softmax(dim=-1).square().mean().backward()
    """
    printed = flat(python(INSTALL, job).stderr)
    assert "It began in nll_loss, whose targets are all ignore_index" in printed
    assert "It began in masked_fill, which seems to have masked a whole row before softmax" in printed
