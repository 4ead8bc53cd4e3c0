"""With nan="raise", backward() raises before the optimizer can step."""

import pickle

import pytest
import torch
from nan_checks import HAS_LINES, error_of, needs_lines, needs_unpack_hooks
from nan_faults import mlp
from torch.utils.checkpoint import checkpoint

import gpuguard


def log_loss(model, x):
    return (model(x).abs() * x[:, :1]).log().mean()


def test_the_error_pickles_whole_and_its_traceback_ends_in_torch():
    gpuguard.install(nan="raise")
    error = error_of(log_loss(mlp(), torch.zeros(2, 6)).backward)
    assert isinstance(error, FloatingPointError)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (gpuguard.NonFiniteError, str(error), vars(error))
    assert set(vars(error)) == {"op", "module", "sample", "source", "caller", "filename", "lineno", "hint"}
    assert error.caller == ((__file__, log_loss.__code__.co_firstlineno + 1) if HAS_LINES else None)
    (finding,) = gpuguard.findings()
    assert (finding.kind, finding.outcome, finding.step, finding.message) == ("non_finite", "raised", 1, str(error))
    assert (finding.op, finding.lineno) == (error.op, error.lineno)
    traceback = error.__traceback__
    while traceback.tb_next:
        traceback = traceback.tb_next
    assert traceback.tb_frame.f_code.co_name == "_engine_run_backward"


def test_a_job_that_catches_it_trains_as_if_the_batch_had_not_come(device):
    def train(inputs):
        torch.manual_seed(0)
        model = mlp().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        errors = []
        for value in inputs:
            try:
                log_loss(model, torch.full((2, 6), value, device=device)).backward()
            except gpuguard.NonFiniteError as error:
                errors.append(str(error))
                continue
            optimizer.step()
            optimizer.zero_grad()
        return torch.nn.utils.parameters_to_vector(model.parameters()), errors

    assert train([1.0, 0.0, 2.0])[0].isnan().any()
    without_bad_batches, _ = train([1.0, 2.0])
    gpuguard.install(nan="raise")
    weights, errors = train([1.0, 0.0, 0.0, 2.0])
    assert weights.equal(without_bad_batches)
    assert [error.endswith("the gradients are as they were.") for error in errors] == [True, True]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [pytest.param(False, marks=needs_unpack_hooks), True])
def test_it_says_so_when_a_checkpoint_made_backward_run(reentrant):
    gpuguard.install(nan="raise")
    model = mlp()
    error = error_of(
        checkpoint(log_loss, model, torch.zeros(2, 6, requires_grad=True), use_reentrant=reentrant).backward
    )
    assert error.op == "log"
    assert model[0].weight.grad.isnan().any()
    assert str(error).endswith("Zero them before the optimizer steps.")


def test_a_gradient_that_no_usual_suspect_made_is_traced_the_next_time():
    class Broken(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 0

    def step():
        model.zero_grad()
        Broken.apply(model(torch.ones(2, 6))).sum().backward()

    gpuguard.install(nan="raise")
    model = mlp()
    error = error_of(step)
    assert "It began during backward" in str(error) and "detect_anomaly" in error.hint
    assert error.op is None
    assert error_of(step).op == "Broken.apply"


def test_a_root_whose_bad_gradient_was_stopped_is_not_blamed_for_another():
    gpuguard.install(nan="raise")
    outputs = mlp()(torch.ones(2, 6))
    outputs.register_hook(lambda gradient: gradient * torch.nan)
    error = error_of((outputs - 99).relu().sum(1).sqrt().sum().backward)
    assert error.op is None and "sqrt" not in str(error)


def test_of_two_roots_the_one_at_fault_is_named():
    gpuguard.install(nan="raise")
    outputs = mlp()(torch.ones(2, 6))
    loss = outputs.exp().sqrt().sum() + (outputs * 0).pow(0.5).sum()
    assert error_of(loss.backward).op == "pow"


def test_several_suspects_fill_the_fields_on_which_they_agree():
    gpuguard.install(nan="raise")
    zeros = mlp()(torch.ones(2, 6)) * 0
    first = zeros.sqrt().sum()
    error = error_of((first + zeros.sqrt().sum()).backward)
    assert (error.op, error.lineno) == ("sqrt", None) and "2 calls of sqrt" in str(error)


def test_a_bad_gradient_that_relu_stops_is_no_finding():
    gpuguard.install(nan="raise")
    x = torch.tensor([-1.0, 4.0], requires_grad=True)
    x.relu().sqrt().sum().backward()
    assert x.grad.tolist() == [0, 0.25]


def test_float16_gradients_may_overflow_for_a_scaler_that_is_not_torchs():
    gpuguard.install(nan="raise")
    model = mlp().half()
    (model(torch.ones(2, 6).half()).float().sum() * 2.0**20).backward()
    assert not model[0].weight.grad.isfinite().all()


@needs_unpack_hooks
def test_the_programs_own_error_in_backward_is_the_one_that_it_gets(capfd):
    gpuguard.install(nan="raise")
    loss = checkpoint(log_loss, mlp(), torch.zeros(2, 6), use_reentrant=False)
    loss.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert "the loss is infinite at step 1" in capfd.readouterr().err


def test_a_scope_takes_the_setting_from_install_or_has_its_own(capfd):
    gpuguard.install(nan="raise")
    with gpuguard.guard():
        error_of(log_loss(mlp(), torch.zeros(2, 6)).backward)
    gpuguard.install(nan="off")
    with gpuguard.guard(checks="all"):
        log_loss(mlp(), torch.zeros(2, 6)).backward()
    assert capfd.readouterr().err == ""
    with gpuguard.guard(nan="raise"):
        error_of(log_loss(mlp(), torch.zeros(2, 6)).backward)


def test_the_variable_sets_it_and_a_bad_value_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="'warn' or 'raise' or 'off'"):
        gpuguard.install(nan="skip")
    monkeypatch.setenv("GPUGUARD_NAN", "raise")
    gpuguard.install()
    error_of(log_loss(mlp(), torch.zeros(2, 6)).backward)


@needs_lines
def test_nothing_is_noted_after_uninstall():
    gpuguard.install(nan="raise")
    x = torch.ones(1, requires_grad=True)
    assert x.log().grad_fn.metadata
    gpuguard.uninstall()
    assert not x.log().grad_fn.metadata
