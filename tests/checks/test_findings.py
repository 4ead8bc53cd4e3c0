"""Each way in which a bad value comes out adds one Finding, with its facts."""

import pytest
import torch
import torch.nn.functional as F
from helpers import python, sanitizes
from torch.utils.data import DataLoader

import gpuguard
from gpuguard import OutOfRangeError


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.criterion = torch.nn.CrossEntropyLoss()

    def forward(self, labels):
        return self.criterion(torch.zeros(len(labels), 5, device=labels.device, requires_grad=True), labels)


def train(device):
    dataset = [(f"images/{index}.png", 38 if index == 21 else index * index // 3 % 5) for index in range(40)]
    model = Model()
    for _, labels in DataLoader(dataset, 8):
        loss = model(labels.to(device))
        loss.backward()
        loss.item()


@pytest.mark.parametrize("mode", ["strict", pytest.param("deferred", marks=sanitizes)])
def test_an_error_is_one_finding_with_the_same_facts(device, mode, capfd):
    gpuguard.install(mode=mode)
    with pytest.raises(OutOfRangeError) as caught:
        train(device)
    error, (finding,) = caught.value, gpuguard.findings()
    assert (finding.kind, finding.outcome, finding.message) == ("out_of_range", "raised", str(error))
    assert (finding.sample, finding.source, finding.step, finding.module) == (21, "images/21.png", 3, "criterion")
    for name in ("op", "value", "filename", "lineno", "sample", "source", "hint"):
        assert getattr(finding, name) == getattr(error, name) is not None
    assert capfd.readouterr().err == ""


@pytest.mark.gpu
def test_a_recorded_value_is_one_finding_that_is_printed_once(capfd):
    with pytest.raises(RuntimeError, match="device-side assert"), gpuguard.guard(mode="record"):
        train("cuda")
    (finding,) = [finding for finding in gpuguard.findings() if finding.kind == "out_of_range"]
    assert (finding.outcome, finding.value, finding.step, finding.filename) == ("reported", 38, 3, __file__)
    assert finding.sample == 21 or 21 in finding.candidates
    assert capfd.readouterr().err.count("got target 38") == 1


@pytest.mark.gpu
def test_a_value_that_is_recorded_in_validation_has_no_step_and_is_not_taken_for_training_data():
    labels = torch.randint(10, (320,), generator=torch.Generator().manual_seed(0))
    labels[301] = 57
    gpuguard.install(mode="record")
    with pytest.raises(RuntimeError, match="device-side assert"), torch.no_grad():
        for target in DataLoader([(0, label) for label in labels], 16):
            F.cross_entropy(torch.zeros(16, 10, device="cuda"), target[1].cuda()).item()
    (finding,) = gpuguard.findings()
    assert (finding.sample, finding.step) == (301, None)
    assert "training=False)" in finding.hint


def test_the_step_is_unknown_where_no_backward_pass_is_counted():
    for settings, scope in (({"nan": "off", "watch": (), "context": False}, torch.enable_grad), ({}, torch.no_grad)):
        gpuguard.install(**settings)
        with scope(), pytest.raises(OutOfRangeError):
            F.cross_entropy(torch.zeros(1, 2), torch.tensor([7]))
    assert [finding.step for finding in gpuguard.findings()] == [None, None]


def test_check_targets_adds_one_with_a_hint_and_imports_no_torch():
    done = python(
        """
        import contextlib, sys, numpy, gpuguard
        with contextlib.suppress(gpuguard.OutOfRangeError):
            gpuguard.check_targets(numpy.array([1, 2, 3]), 3)
        (finding,) = gpuguard.findings()
        print(finding.op, finding.value, bool(finding.hint), "torch" in sys.modules)
        """
    )
    assert done.stdout == "check_targets 3 True False\n"
