"""A NaN whose cause lies in the steps before: a run that diverged, or a parameter that one step spoiled."""

import pytest
import torch
import torch.nn.functional as F
from helpers import flat
from hypothesis import given
from hypothesis import strategies as st
from nan_checks import rows
from nan_faults import BAD_STEP, FAULTS, ORDER, features, mlp, train
from torch.distributions import Categorical, Normal
from torch.utils.data import DataLoader, TensorDataset

import gpuguard
from gpuguard._diagnose.nan.divergence import growing_losses
from gpuguard._session import session


@pytest.mark.parametrize("mode", ["strict", "record"])
def test_a_run_that_diverged_shows_its_losses_and_blames_no_sample(mode, device):
    gpuguard.install(mode=mode)
    torch.manual_seed(0)
    model = mlp().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=3)
    losses = []
    for x, y in DataLoader(TensorDataset(features(), features(4)), 4):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    (finding,) = gpuguard.findings()
    assert "The run diverged." in finding.message and "learning rate" in finding.hint
    shown = ", ".join(f"{loss:.3g}" for loss in losses[: finding.step - 1][-3:])
    assert shown in rows(finding.message)["losses"]
    assert (finding.sample, finding.candidates) == (None, None)


@given(st.lists(st.floats(0, 50), max_size=64), st.floats(1, 1e9))
def test_noisy_losses_have_not_diverged_and_nor_have_two_of_different_sizes(noise, size):
    assert not growing_losses(noise)
    assert not growing_losses([size, 0.01] * len(noise))
    assert not growing_losses(noise + [size] * 6)  # The next task's loss is larger, and does not grow.


def test_scaled_losses_are_shown_as_such():
    gpuguard.install()
    scaler = torch.amp.GradScaler("cpu")
    weight = torch.nn.Parameter(torch.ones(()))
    for size in (1, 1e3, 1e9, 1e30):
        scaler.scale((weight * size).square()).backward()
    (finding,) = gpuguard.findings()
    assert "times GradScaler's scale" in rows(finding.message)["losses"]


@pytest.mark.parametrize("accumulated", [1, 2, 4, 80])
def test_with_accumulation_the_candidates_are_all_batches_of_the_update_or_none(accumulated):
    gpuguard.install()
    inputs = torch.ones(6 * accumulated, 3)
    inputs[2 * accumulated] = 0  # The first sample of the second update.
    model = torch.nn.Linear(3, 3, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    for step, (x,) in enumerate(DataLoader(TensorDataset(inputs), 2), 1):
        model(x).square().sum(1).sqrt().mean().backward()
        if step % accumulated == 0:
            optimizer.step()
            optimizer.zero_grad()
    (finding,) = gpuguard.findings()
    assert finding.candidates == (None if accumulated == 80 else tuple(range(2 * accumulated, 4 * accumulated)))
    assert f"{2 * accumulated} trained" in flat(finding.message)


def test_a_spoiled_parameter_comes_with_the_batch_of_the_step_before_and_its_cause_is_only_a_guess():
    gpuguard.install()
    train(FAULTS["root_at_zero"])
    (finding,) = gpuguard.findings()
    assert (finding.step, finding.module) == (BAD_STEP + 1, "0")
    assert sorted(finding.candidates) == sorted(ORDER[16:24])
    assert f"step {BAD_STEP} trained" in rows(finding.message)["sample"]
    assert "likeliest cause is the gradient of sqrt" in finding.message
    assert (finding.op, finding.lineno, finding.sample) == (None, None, None)


@pytest.mark.parametrize("frozen", [-torch.inf, torch.nan])
def test_an_infinite_target_is_not_blamed_on_a_frozen_parameter_such_as_a_mask(frozen):
    gpuguard.install()
    model = torch.nn.Linear(2, 2)
    model.mask = torch.nn.Parameter(torch.tensor([frozen]), requires_grad=False)
    F.mse_loss(model(torch.ones(3, 2)), torch.full((3, 2), torch.inf)).backward()
    (finding,) = gpuguard.findings()
    assert "the target of mse_loss" in finding.message
    assert finding.module is None


def note_on(action):
    with pytest.raises(ValueError, match="Expected") as caught:
        action()
    session.annotate(caught.value)
    return flat("\n".join(getattr(caught.value, "__notes__", ())))


def test_a_distribution_that_refuses_a_nan_gets_its_origin(device):
    gpuguard.install()
    torch.manual_seed(0)  # If every output is positive, the search can only say that it probably began in sqrt.
    policy = mlp().to(device)
    outputs = policy(torch.ones(3, 6, device=device))
    note = note_on(lambda: Categorical(logits=(outputs - 99).sqrt()))
    assert "the logits argument of Categorical is NaN at step 1. It began in sqrt" in note
    note = note_on(lambda: Normal(outputs, 1).log_prob((outputs * 0).log() * 0))
    assert "the value argument of Normal is NaN at step 1. It began in log" in note


def test_a_rollout_without_a_graph_gets_the_spoiled_parameter():
    gpuguard.install()
    policy = mlp()
    optimizer = torch.optim.SGD(policy.parameters())
    observations = torch.ones(3, 6)
    with torch.no_grad():
        note = note_on(lambda: Categorical(logits=policy(observations * torch.nan)))
    assert "no parameter was found to hold it" in note and "audit" not in note
    policy(observations).log_softmax(-1).mul(torch.ones(1).std()).mean().backward()
    optimizer.step()
    with torch.no_grad():
        note = note_on(lambda: Categorical(logits=policy(observations)))
    assert "already in the parameter 0.weight" in note and "loss of step 1 was bad too" in note


def test_a_value_that_is_only_out_of_range_gets_no_note_and_nor_does_any_with_the_guard_off():
    gpuguard.install()
    scale = -torch.ones(2, requires_grad=True)
    assert note_on(lambda: Normal(0, scale)) == ""
    gpuguard.install(nan="off")
    assert note_on(lambda: Normal(scale.log(), 1)) == ""


@pytest.mark.parametrize("roots", [2, 40])
def test_a_spoiled_parameter_gets_a_guess_only_among_few_operations(roots):
    gpuguard.install()
    layer = torch.nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.SGD(layer.parameters())
    for _ in range(2):
        hidden = layer(torch.zeros(1, 2)).square()
        sum(hidden.sqrt() for _ in range(roots)).sum().backward()
        optimizer.step()
    (finding,) = gpuguard.findings()
    assert "already in the parameter weight" in finding.message and finding.op is None
    assert ("calls of sqrt" in flat(finding.message)) == (roots == 2)
