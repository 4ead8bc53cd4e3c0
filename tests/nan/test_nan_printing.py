"""With nan="warn" a finding is printed at once, and a model gets only a few."""

import re
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import INSTALL, run, script
from nan_checks import findings, needs_lines, rows
from nan_faults import mlp

import gpuguard

LOG_LINE = "test_nan_printing.py:{} in loss_of"


def loss_of(model, bad):
    return (model(torch.ones(2, 6)).abs() * (not bad)).log().mean()


def train(model, bad_steps, steps):
    for step in range(1, steps + 1):
        model.zero_grad()
        loss_of(model, step in bad_steps).backward()


def test_it_is_printed_before_backward_runs(capfd):
    gpuguard.install()
    loss = loss_of(mlp(), bad=True)
    printed = []
    loss.register_hook(lambda _: printed.append(capfd.readouterr()))
    loss.backward()
    assert printed[0].err.startswith("gpuguard: the loss is infinite at step 1. It began in log, which got 0.\n")
    assert printed[0].out == ""


def test_a_run_of_bad_losses_is_one_finding_and_a_model_gets_three(capfd):
    gpuguard.install()
    train(mlp(), {2, 3, 4, 7, 9, 11, 13}, 14)
    printed = findings(capfd.readouterr().err)
    assert [text.split(".")[0].split()[-1] for text in printed] == ["2", "7", "9"]
    assert "prints no more" in printed[-1]
    assert "3 printed" in gpuguard.status().guards["nan"].reason


def test_the_weights_that_an_accumulated_nan_spoils_are_no_second_finding(capfd):
    gpuguard.install()
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(1, 13):
        loss_of(model, step == 2).backward()
        if step % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert model[0].weight.isnan().any()
    assert len(findings(capfd.readouterr().err)) == 1


def test_another_models_nan_is_not_part_of_the_run(capfd):
    gpuguard.install()
    models = [mlp(), mlp()]
    for model in models * 2:
        train(model, {1}, 1)
    assert len(findings(capfd.readouterr().err)) == 2


@pytest.mark.parametrize("mode", ["strict", "record"])
@pytest.mark.parametrize("bad_steps", [range(2, 20), range(2, 20, 2)], ids=["one run", "many runs"])
def test_one_models_nans_do_not_use_up_anothers_findings(bad_steps, mode, device):
    gpuguard.install(mode=mode)
    first, second = mlp().to(device), mlp().to(device)
    for step in range(1, 13):
        for model, is_bad in [(first, step in bad_steps), (second, step == 11)]:
            model.zero_grad()
            loss = (model(torch.ones(2, 6, device=device)).abs() * (not is_bad)).log().mean()
            loss.backward()
            loss.item()
    assert [finding.step for finding in gpuguard.findings()] == ([3, 22] if bad_steps.step == 1 else [3, 7, 11, 22])


def test_install_brings_the_reports_back_as_a_notebook_needs():
    model = mlp()
    for findings_so_far in (3, 6):
        gpuguard.install()
        train(model, range(1, 12, 2), 11)
        assert len(gpuguard.findings()) == findings_so_far


@needs_lines
def test_where_later_passes_differ_each_line_is_given_and_none_is_a_field(capfd):
    gpuguard.install()
    model = mlp()
    for step in range(6):
        model.zero_grad()
        if step % 2 == 0:
            loss_of(model, bad=step == 0).backward()
        else:
            (model(torch.ones(2, 6)).abs() * 2).log().mean().backward()
    lines = re.findall(r"where +\S+ in (\w+)", capfd.readouterr().err)
    assert len(lines) == 2 and "loss_of" in lines
    assert [finding.lineno for finding in gpuguard.findings()] == [None]


def test_a_scope_for_each_step_does_not_start_the_count_again_but_uninstall_does(capfd):
    model = mlp()
    for _ in range(5):
        with gpuguard.guard():
            train(model, {1}, 1)
    assert len(findings(capfd.readouterr().err)) == 1
    gpuguard.uninstall()
    gpuguard.install()
    train(model, {1}, 1)
    assert "at step 1." in capfd.readouterr().err


def test_batches_without_targets_do_not_hide_a_real_nan(capfd):
    gpuguard.install()
    model = mlp()
    for target in [-100, 0] * 5 + [-100]:
        F.cross_entropy(model(torch.ones(1, 6)), torch.tensor([target])).backward()
    train(model, {1}, 1)
    harmless, real = findings(capfd.readouterr().err)
    assert "all ignore_index" in harmless
    assert "began in log" in real


def test_it_does_not_raise_where_warnings_are_errors_or_stderr_is_closed(monkeypatch):
    gpuguard.install()
    warnings.simplefilter("error")
    train(mlp(), {1}, 2)
    with monkeypatch.context() as patches:
        patches.setattr(sys, "stderr", None)
        train(mlp(), {1}, 2)
    assert "2 printed" in gpuguard.status().guards["nan"].reason


def test_off_prints_nothing_and_leaves_the_engine_alone(capfd):
    engine = torch.autograd.Variable._execution_engine
    gpuguard.install(nan="off", context=False, watch=())
    assert torch.autograd.Variable._execution_engine is engine
    train(mlp(), {1}, 2)
    assert capfd.readouterr().err == ""
    assert gpuguard.status().guards["nan"].state == "off"


def test_autograd_grad_and_a_list_of_losses_are_watched(capfd):
    gpuguard.install()
    model = mlp()
    torch.autograd.grad(loss_of(model, bad=True), list(model.parameters()))
    train(model, (), 1)
    torch.autograd.backward([loss_of(model, bad=False), loss_of(model, bad=True)])
    assert ["began in log" in text for text in findings(capfd.readouterr().err)] == [True, True]


def test_a_tensor_that_is_no_loss_may_hold_anything(capfd):
    gpuguard.install(nan="raise")
    logits = mlp()(torch.ones(2, 6)).masked_fill(torch.eye(2, 4).bool(), -torch.inf)
    logits.backward(torch.ones(2, 4))
    assert capfd.readouterr().err == ""


@needs_lines
def test_the_line_comes_from_the_right_one_of_two_alternating_models(capfd):
    gpuguard.install()
    generator = mlp()
    critic = mlp()
    train(generator, {1}, 1)
    (critic(torch.ones(2, 6)).abs() * 1).log().mean().backward()
    assert "where" not in rows(capfd.readouterr().err)
    train(generator, (), 1)
    assert rows(capfd.readouterr().err)["where"] == LOG_LINE.format(loss_of.__code__.co_firstlineno + 1)


@pytest.mark.parametrize("at_fault", [0, 1])
def test_a_collapsed_scale_is_reported_once_whichever_of_two_models_has_it(at_fault, device):
    gpuguard.install()
    models = [mlp().to(device) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    scalers = [torch.amp.GradScaler(device, 2.0**-8) for _ in models]
    for step in range(80):
        turn = step % 2
        optimizers[turn].zero_grad()
        outputs = models[turn](torch.ones(2, 6, device=device))
        scalers[turn].scale((outputs.exp() * (turn != at_fault)).sqrt().mean()).backward()
        scalers[turn].step(optimizers[turn])
        scalers[turn].update()
    (finding,) = gpuguard.findings()
    assert (finding.outcome, finding.op) == ("reported", "sqrt") and "has cut its scale to" in finding.message


@needs_lines
def test_a_metric_that_looks_like_the_culprit_does_not_hide_its_line(capfd):
    gpuguard.install()
    model = mlp()
    train(model, {1}, 1)
    metric = (model(torch.ones(2, 6)).abs() * 1).log()
    train(model, (), 20)
    assert metric.isfinite().all()
    stderr = capfd.readouterr().err
    assert stderr.count("  where ") == 2 and "may have too" in stderr
    assert rows(stderr)["where"] == LOG_LINE.format(loss_of.__code__.co_firstlineno + 1)
    assert not metric.log().grad_fn.metadata  # It has stopped looking.


@needs_lines
def test_where_a_model_runs_twice_in_a_step_neither_line_is_called_the_likelier(capfd):
    gpuguard.install()
    model = mlp()
    for step in range(3):
        first = loss_of(model, bad=False)
        second = (model(torch.ones(2, 6)).abs() * (step > 0)).log().mean()
        (first + second).backward()
    stderr = capfd.readouterr().err
    assert (stderr.count("may have too"), stderr.count("probably did too")) == (2, 0)


@needs_lines
def test_a_thread_that_trains_gets_its_line_and_can_end_while_lines_are_still_noted(capfd):
    gpuguard.install()
    thread = threading.Thread(target=train, args=(mlp(), {1, 3}, 3))
    thread.start()
    thread.join()
    stderr = capfd.readouterr().err
    assert (len(findings(stderr)), stderr.count(" in loss_of")) == (2, 2)


@needs_lines
@pytest.mark.slow
def test_the_line_is_printed_even_if_the_next_forward_pass_dies(tmp_path):
    program = """
        import torch
        weight = torch.nn.Parameter(torch.zeros(3))
        for step in range(2):
            logs = weight.log()
            assert step == 0
            logs.sum().backward()
    """
    stderr = run(sys.executable, "-W", "error", script(tmp_path, INSTALL, program), status=1).stderr
    assert stderr.index("It began in log") < stderr.index("train.py:5 in <module>") < stderr.index("AssertionError")
