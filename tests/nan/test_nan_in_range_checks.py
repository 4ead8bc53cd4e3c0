"""When a checked operator gets a NaN that has a graph, its error says where that began."""

import pytest
import torch
import torch.nn.functional as F
from helpers import flat
from nan_checks import HAS_LINES, findings, needs_lines, rows
from nan_faults import BAD_SAMPLE, features, labels, mlp, spoiled
from torch.utils.data import DataLoader, TensorDataset

import gpuguard


def normalized(model, x):
    scores = model(x).abs() * x[:, :1].abs()
    return scores / scores.sum(1, keepdim=True)


def binary_cross_entropy(probabilities):
    return F.binary_cross_entropy(probabilities, torch.zeros_like(probabilities))


def multinomial(probabilities):
    return torch.multinomial(probabilities, 1)


def error_of(operator, device):
    model = mlp().to(device)
    with pytest.raises(gpuguard.OutOfRangeError) as caught:
        for x, _ in DataLoader(TensorDataset(spoiled(features(), 0), labels()), 8):
            operator(normalized(model, x.to(device)))
    return caught.value


@pytest.mark.parametrize("operator", [binary_cross_entropy, multinomial])
def test_the_error_has_the_origin_and_the_sample(operator, device):
    gpuguard.install(checks="all")
    error = error_of(operator, device)
    assert rows(error)["origin"].startswith("It began in div, which divided by 0.")
    assert error.sample == BAD_SAMPLE
    gpuguard.install(checks="all", nan="raise")
    line = f"test_nan_in_range_checks.py:{normalized.__code__.co_firstlineno + 2} in normalized"
    assert (line in flat(error_of(operator, device))) == HAS_LINES


def test_without_a_graph_or_with_the_guard_off_there_is_no_origin():
    gpuguard.install()
    with torch.no_grad():
        assert "origin" not in rows(error_of(binary_cross_entropy, "cpu"))
    gpuguard.install(nan="off")
    assert "origin" not in rows(error_of(binary_cross_entropy, "cpu"))


def test_a_nan_gradient_is_traced_from_the_next_steps_check():
    gpuguard.install()
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(gpuguard.OutOfRangeError) as caught:
        for _ in range(2):
            binary_cross_entropy((model(torch.ones(2, 6)) * 0).sqrt().sigmoid()).backward()
            optimizer.step()
    assert "the likeliest cause is the gradient of sqrt" in flat(caught.value)


@needs_lines
def test_an_earlier_findings_line_is_printed_before_the_check_ends_the_job(capfd):
    gpuguard.install()
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(gpuguard.OutOfRangeError, match="already in the parameter"):
        for _ in range(2):
            logits = model(torch.ones(2, 6))
            penalty = (logits * 0).log().mean()
            (binary_cross_entropy(logits.sigmoid()) + penalty).backward()
            optimizer.step()
    stderr = capfd.readouterr().err
    assert len(findings(stderr)) == 1
    assert "test_nan_in_range_checks.py" in rows(stderr)["where"]
