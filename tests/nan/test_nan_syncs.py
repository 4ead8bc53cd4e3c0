"""Strict mode syncs once before each backward. The other modes learn of a bad loss later, without a sync."""

import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import LINGER, run, script
from nan_checks import error_of, findings
from nan_faults import BAD_SAMPLE, BAD_STEP, FAULTS, ORDER, assert_same_bits, mlp, train

import gpuguard

pytestmark = pytest.mark.simulator


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def regress(model, x, y):
    return model(x).square().mean()


def syncs_in_steps(loss_of, scaled=False, **settings):
    """Return the syncs of 20 steps, of which one has a NaN loss."""
    from simulator import controls

    gpuguard.uninstall()
    gpuguard.install(**settings)
    model = mlp().cuda()
    good = torch.ones(2, 6, device="cuda")
    bad = good * torch.nan
    y = torch.zeros(2, dtype=torch.int64, device="cuda")
    scaler = torch.amp.GradScaler(init_scale=2.0, enabled=scaled)
    loss_of(model, good, y).backward()  # The first check loads its kernel.
    with controls.count() as added:
        for step in range(20):
            loss = loss_of(model, bad if step == 5 and settings.get("nan") != "raise" else good, y)
            scaler.scale(loss).backward()
    return added.waits


@pytest.mark.parametrize("mode", ["record", "deferred"])
@pytest.mark.parametrize("scaled", [False, True])
def test_the_other_modes_add_no_sync_even_for_a_finding(mode, scaled, capfd):
    from simulator import controls

    without = syncs_in_steps(classify, scaled, nan="off", mode=mode)
    assert syncs_in_steps(classify, scaled, mode=mode) == without
    controls.settle()
    gpuguard.uninstall()
    (finding,) = findings(capfd.readouterr().err)
    assert finding.startswith("the loss is NaN at step 7.\n")
    assert 'nan="raise"' in finding


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("loss_of", [classify, regress])
def test_strict_mode_adds_one_sync_whatever_the_loss(loss_of, ranks, monkeypatch):
    from simulator import controls

    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    gpuguard.install()
    loss = loss_of(mlp().cuda(), torch.ones(2, 6, device="cuda"), torch.zeros(2, dtype=torch.int64, device="cuda"))
    with controls.count() as added:
        loss.backward()
    assert added.waits == 1


def test_raise_syncs_for_the_loss_and_for_the_gradients():
    assert syncs_in_steps(regress, nan="raise", mode="record") == 2 * 20


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_each_dtype_arrives_as_it_was_sent(dtype, capfd):
    from simulator import controls

    gpuguard.install(mode="record")
    x = torch.ones(1, dtype=dtype, device="cuda", requires_grad=True)
    for value in [torch.finfo(dtype).max, 0.0, -1.0, torch.nan, torch.nan, 1.0, -torch.inf, 1.0]:
        (x * value).backward()
        controls.settle()
    headlines = [text.splitlines()[0] for text in findings(capfd.readouterr().err)]
    assert headlines == ["the loss is NaN at step 4.", "the loss is infinite at step 7."]


def test_a_late_finding_names_the_sample_that_was_loaded_with_a_nan_and_changes_nothing():
    stock = train(FAULTS["nan_target"], "cuda")
    gpuguard.install(mode="record")
    assert_same_bits(train(FAULTS["nan_target"], "cuda"), stock)
    (finding,) = gpuguard.findings()
    assert (finding.step, finding.sample) == (BAD_STEP, BAD_SAMPLE)


def test_any_other_late_finding_lists_its_steps_samples():
    gpuguard.install(mode="record")
    train(FAULTS["log_of_zero"], "cuda")
    (finding,) = gpuguard.findings()
    assert (finding.sample, sorted(finding.candidates)) == (None, sorted(ORDER[8 * (BAD_STEP - 1) : 8 * BAD_STEP]))


@pytest.mark.parametrize("nan", ["warn", "raise"])
def test_a_captured_backward_is_left_alone(nan, capfd):
    x = torch.ones(3, device="cuda", requires_grad=True)
    graph = torch.cuda.CUDAGraph()
    gpuguard.install(nan=nan)
    x.log().sum().backward()
    x.grad = None
    with torch.cuda.graph(graph):
        x.log().sum().backward()
    x.data.zero_()
    graph.replay()
    assert x.grad.isinf().all()
    gpuguard.uninstall()
    assert capfd.readouterr().err == ""


def test_our_syncs_do_not_trip_the_programs_sync_debug_mode():
    gpuguard.install(nan="raise")
    loss = torch.zeros(3, device="cuda", requires_grad=True).log().sum()
    torch.cuda.set_sync_debug_mode("error")
    assert error_of(loss.backward).op == "log"
    assert torch.cuda.get_sync_debug_mode() == 2


@pytest.mark.parametrize("nan", ["warn", "raise"])
def test_a_lost_context_is_torchs_error_and_no_bug_of_ours(nan):
    from simulator import controls

    gpuguard.install(nan=nan)
    x = torch.ones(3, device="cuda", requires_grad=True)
    losses = [x.log().sum(), x.log().sum()]
    controls.inject_fault()
    for loss in losses:
        with pytest.raises(RuntimeError, match="CUDA error"):
            loss.backward()
            torch.cuda.synchronize()
    assert gpuguard.status().guards["nan"].state == "active"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "import os; os._exit(0)"])
def test_the_last_steps_loss_is_reported_at_exit(ending, tmp_path):
    program = """
        import gpuguard, torch
        gpuguard.install(mode="record")
        torch.zeros(3, device="cuda", requires_grad=True).log().sum().backward()
        torch.cuda.synchronize()
    """
    assert "the loss is infinite at step 1." in run(sys.executable, script(tmp_path, program, LINGER, ending)).stderr
