"""Whole jobs in which a label that the loss tolerates goes on to a real library."""

import sys

import pytest
from helpers import flat, needs, run, sanitizes, script

from gpuguard._explain.markers import SUMMARY

pytestmark = [pytest.mark.slow, pytest.mark.gpu, sanitizes]

JOB = """
    import warnings, torch, gpuguard
    from torch.utils.data import DataLoader, TensorDataset
    warnings.filterwarnings("ignore")
    gpuguard.install(mode="{mode}", tolerate=10)
    torch.manual_seed(0)
    labels = torch.randint(10, (520,))
    labels[481] = 38
    model = torch.nn.Linear(4, 10).to("{device}")
    {set_up}
    for x, y in DataLoader(TensorDataset(torch.randn(520, 4), labels), 4):
        logits, y = model(x.to("{device}")), y.to("{device}")
        loss = criterion(logits, y)
        metric(logits, y)
        loss.backward()
        loss.item()
"""


def log_of(folder, set_up, mode, device):
    path = script(folder, JOB.format(set_up=set_up, mode=mode, device=device))
    done = run(sys.executable, path, status=None)
    assert done.returncode
    assert "goes on" not in done.stderr
    return done.stderr


def explained(folder, log):
    (folder / "job.log").write_text(log)
    return flat(run(sys.executable, "-m", "gpuguard", "explain", folder / "job.log").stdout)


@needs("torchmetrics")
@pytest.mark.parametrize(("mode", "device"), [("strict", "cpu"), ("deferred", "cuda")])
def test_a_metric_that_fails_on_the_original_label(tmp_path, mode, device):
    set_up = (
        "import torchmetrics; criterion = torch.nn.CrossEntropyLoss(); "
        "metric = torchmetrics.classification.MulticlassAccuracy(10, validate_args=False).to(model.weight.device)"
    )
    log = log_of(tmp_path, set_up, mode, device)
    note = flat(log.partition("Traceback")[2].partition("tolerated just before this error")[2])
    assert note.startswith(", and may be its cause. label 38, which cross_entropy ignored sample dataset[481]")
    assert "gpuguard.skip_bad(dataset, num_classes, training=True)" in note
    assert log.count(SUMMARY) == 1

    explanation = explained(tmp_path, log)
    assert "tolerated just before this error" in explanation
    assert "cross_entropy got target 38" in explanation
    assert SUMMARY not in explanation


@needs("timm")
def test_label_smoothing_by_gather_gets_the_line_and_is_given_the_reason_once(tmp_path):
    set_up = "import timm.loss; criterion = timm.loss.LabelSmoothingCrossEntropy(); metric = lambda *_: None"
    log = log_of(tmp_path, set_up, "strict", "cuda")
    assert log.count("It was not tolerated, because only the class targets of cross_entropy") == 1
    report, _, note = log.partition(SUMMARY)[0].partition("Traceback")
    for part in (report, note):
        assert part.count("gather got index 38") == 1 and "first called from train.py:12" in part
    assert "Restart needed" in note
    assert "gpuguard.skip_bad" in note

    explanation = explained(tmp_path, log)
    assert explanation.count("a bad value at index[1, 0]") == 1
