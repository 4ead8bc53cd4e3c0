"""Each fault's finding names the operation, the module, the line and the sample. Healthy jobs print nothing."""

import ctypes

import application_faults
import nan_faults
import pytest
import torch
import torch.nn.functional as F
from helpers import flat, needs_version
from hypothesis import given, settings
from hypothesis import strategies as st
from nan_checks import SHOWS_UNPACK_HOOKS, assert_op, check_printed, check_raised, error_of, findings, rows
from nan_faults import HEALTHY, assert_same_bits, mlp, train
from torch import nn

import gpuguard
from gpuguard._diagnose.nan.forward_values import replay
from gpuguard._nan.finiteness import level_of, level_of_number
from gpuguard._nan.saved_tensors import Saved, read_saved

FAULTS = nan_faults.FAULTS | application_faults.FAULTS
if not SHOWS_UNPACK_HOOKS:
    del FAULTS["in_checkpoint"], FAULTS["in_selective"], FAULTS["in_nested"]


@pytest.mark.filterwarnings("ignore:std.*degrees of freedom", "ignore::FutureWarning")
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name, capfd):
    check_raised(FAULTS[name])
    check_printed(FAULTS[name], capfd)


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted({"nan_pixel", "nan_target", "in_checkpoint", "additive_mask"} & set(FAULTS)))
def test_a_fault_is_named_on_a_gpu(name, capfd):
    check_raised(FAULTS[name], "cuda")
    check_printed(FAULTS[name], capfd, "cuda")


@pytest.mark.parametrize("nan", ["warn", "raise"])
@pytest.mark.parametrize(
    ("name", "device"),
    [*((name, "cpu") for name in HEALTHY), pytest.param("scaled_loss_overflows", "cuda", marks=pytest.mark.gpu)],
)
def test_a_healthy_job_is_left_alone(name, device, nan, capfd):
    stock = train(HEALTHY[name], device)
    gpuguard.install(nan=nan)
    assert_same_bits(train(HEALTHY[name], device), stock)
    gpuguard.uninstall()
    assert "gpuguard" not in capfd.readouterr().err


def test_a_job_without_the_node_hook_gets_the_operation_and_the_module(monkeypatch, capfd):
    monkeypatch.delattr(torch.autograd.graph, "node_creation_hook", raising=False)
    gpuguard.install(nan="raise")
    error = error_of(lambda: train(FAULTS["masked_row"]))
    assert_op(error, "masked_fill")
    assert (error.module, error.lineno) == (None, None)
    assert rows(error)["module"] == "after blocks.0.qkv"
    gpuguard.install()
    train(FAULTS["float16_overflow"])
    stderr = capfd.readouterr().err
    assert rows(stderr)["module"] == "blocks.1.down"
    assert "will look for the line" not in stderr


def test_a_nan_that_the_program_drops_is_not_blamed_for_a_later_one():
    gpuguard.install(nan="raise")
    x = torch.tensor([-1.0, 4.0, 9.0], requires_grad=True)
    roots = torch.where(x > 0, x.sqrt(), 0)
    error = error_of((roots + (x - 4).abs().log()).sum().backward)
    assert error.op == "log"


def test_a_masks_infinity_that_the_loss_leaves_out_is_not_blamed_for_another():
    gpuguard.install(nan="raise")
    x = torch.zeros(2, 3, requires_grad=True)
    masked = x.masked_fill(torch.tensor([False, False, True]), -torch.inf)
    assert error_of((F.cross_entropy(masked, torch.tensor([0, 1])) - x.log().mean()).backward).op == "log"


def test_a_mask_that_is_multiplied_by_0_is_not_called_data():
    gpuguard.install(nan="raise")
    mask = torch.tensor([False, True])
    loss = (torch.ones(2, requires_grad=True).masked_fill(mask, -torch.inf) * ~mask).sum()
    assert "masked_fill, which seems to have filled in an infinity" in str(error_of(loss.backward))


@needs_version("torch", "2.5")
def test_an_overflow_after_an_unsaved_constant_stays_a_suspect():
    gpuguard.install(nan="raise")
    loss = ((torch.ones(2, dtype=torch.float16, requires_grad=True) + 100) * 1000).sum()
    assert "or else  mul" in str(error_of(loss.backward))


def test_suspects_that_cannot_be_told_apart_are_all_given():
    gpuguard.install(nan="raise")
    x = torch.ones(3, requires_grad=True)
    error = error_of(((x + torch.ones(3)) - torch.tensor([0, torch.nan, 0])).sum().backward)
    assert error.op is None
    assert "an operand of add or sub" in str(error)


def test_a_tied_head_is_not_mistaken_for_the_embedding(capfd):
    model = nn.ModuleDict({"embedding": nn.Embedding(5, 4), "head": nn.Linear(4, 5, bias=False)})
    model.head.weight = model.embedding.weight
    model.head.weight.data.fill_(1e30)
    gpuguard.install()
    model.head(model.embedding(torch.tensor([1]))).sum().backward()
    (finding,) = findings(capfd.readouterr().err)
    assert rows(finding)["module"] == "head"
    assert gpuguard.findings()[0].module == "head"


def test_batch_norms_spoiled_statistics_are_named():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    model(torch.full((2, 6), torch.nan))
    gpuguard.install(nan="raise")
    error = error_of(model.eval()(torch.ones(2, 6)).sum().backward)
    assert "already in the running_mean of native_batch_norm" in str(error)


def test_a_frozen_weight_between_trained_layers_is_named():
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
    model[1].weight[0, 0] = torch.nan
    gpuguard.install(nan="raise")
    assert "already in the parameter 1.weight" in str(error_of(model(torch.ones(2, 6)).sum().backward))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.ones(2, 6)).sum()
    assert "a frozen layer's weight" in error_of(loss.backward).hint  # The graph holds only a copy of it.


def test_an_input_that_needs_a_gradient_is_named_where_it_enters():
    gpuguard.install(nan="raise")
    x = torch.tensor([[1.0] * 6, [torch.nan] * 6], requires_grad=True)
    error = error_of(mlp()(x).sum().backward)
    assert "already in the input of addmm" in str(error)
    assert rows(error)["found"] == "NaN in row 1 of a tensor of shape [2, 6]"


def test_an_optimizer_that_spoils_finite_gradients_is_no_fault_of_a_root():
    gpuguard.install(nan="raise")
    model = mlp()
    model(torch.ones(2, 6)).square().sum().sqrt().backward()
    torch.optim.SGD(model.parameters(), lr=torch.inf).step()
    error = error_of(model(torch.ones(2, 6)).square().sum().sqrt().backward)
    assert "or the optimizer did that" in flat(error) and "sqrt" not in str(error)
    assert error.op is None


HARMLESS_STEPS = [
    torch.tanh,
    F.gelu,
    lambda x: x * 0.5 + 0.1,
    lambda x: x.T.contiguous().T,
    lambda x: x.reshape(-1).reshape(4, 6),
    lambda x: x @ torch.eye(6),
    lambda x: F.layer_norm(x, [6]),
    lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda x: x + x.mean(1, keepdim=True),
    lambda x: x.double().float(),
    lambda x: x.masked_fill(torch.eye(4, 6).bool(), -torch.inf).softmax(-1),
    lambda x: x / (x.square().sum(1, keepdim=True) + 1).sqrt(),
]
# Each is NaN in the one entry where `hit` is 1.
FAILING_STEPS = {
    "log": lambda x, hit: ((x.abs() + 1) * (1 - 2 * hit)).log(),
    "sqrt": lambda x, hit: ((x.abs() + 1) * (1 - 2 * hit)).sqrt(),
    "div": lambda x, hit: x * (1 - hit) / (1 - hit),
    "acos": lambda x, hit: (x.tanh().abs().add(1) * (0.25 + hit)).acos(),
}


@pytest.mark.parametrize("number", [0.5, torch.inf, torch.nan])
def test_a_python_number_that_an_operation_saved_is_read_as_it_is(number):
    saved = (torch.ones(2, requires_grad=True) * number).grad_fn._saved_other
    assert level_of(saved) is level_of_number(number)


def test_a_loss_weight_that_is_nan_is_found():
    gpuguard.install(nan="raise")
    loss = torch.ones(3, requires_grad=True).log().sum() * torch.nan
    error = error_of(loss.backward)
    assert error.op == "mul" and "already in the input of mul" in flat(error)
    assert "data" not in str(error).splitlines()[0] and "audit" not in error.hint


def test_one_failing_operation_is_found_in_any_chain_of_harmless_ones():
    steps = st.lists(st.sampled_from(HARMLESS_STEPS), max_size=6)
    hit = torch.zeros(4, 6)
    hit[2, 3] = 1

    @settings(max_examples=25)
    @given(steps, st.sampled_from(sorted(FAILING_STEPS)), steps)
    def check(before, op, after):
        x = torch.linspace(-1, 1, 24).reshape(4, 6).requires_grad_()
        for step in before:
            x = step(x)
        x = FAILING_STEPS[op](x, hit)
        for step in after:
            x = step(x)
        if x.isnan().any():
            assert_op(error_of(x.sum().backward), op)

    gpuguard.install(nan="raise")
    check()


def test_a_module_is_shown_with_its_class_and_its_field_is_a_fact_or_none():
    gpuguard.install(nan="raise")
    model = mlp()
    inside = error_of(model(torch.full((2, 6), torch.nan)).sum().backward)
    assert (inside.module, rows(inside)["module"]) == ("0", "Sequential[0] (Linear)")
    outside = error_of((model(torch.ones(2, 6)) * 0).log().sum().backward)
    assert (outside.module, rows(outside)["module"]) == (None, "after Sequential[2] (Linear)")


@needs_version("torch", "2.8")
def test_what_attention_saves_beside_its_result_is_no_operand():
    def kernel(q, k, v, *rest, **options):
        """It stands in for the GPU's kernel, which the simulator lacks."""
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        scores = q @ k.mT
        state = torch.zeros(2, dtype=torch.uint64)
        output = (scores.softmax(-1) @ v).transpose(1, 2).clone()
        return output, scores.logsumexp(-1), state, state[0].clone(), torch.empty(0)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", kernel, "CPU")
    gpuguard.install(nan="raise")
    q = nn.Parameter(torch.ones(2, 5, 2, 4)) * 1e25
    output = torch.ops.aten._flash_attention_forward(q, q, q, None, None, 5, 5, 0.0, False, False)[0]
    assert "It began in flash_attention" in str(error_of(output.square().sum().backward))


@needs_version("torch", "2.5")
def test_a_slice_is_run_again_where_its_saved_end_has_32_bits(monkeypatch):
    monkeypatch.setattr(ctypes, "c_long", ctypes.c_int32)
    x = torch.arange(6.0, requires_grad=True)
    for part in (x[1:], x[:-1], x[-4::2]):
        assert replay(part.grad_fn, Saved(), [x.detach()])[0].equal(part)


@needs_version("torch", "2.5")
def test_batch_norm_is_never_run_again():
    layer = nn.BatchNorm1d(3)
    x = torch.rand(4, 3, requires_grad=True)
    node = layer(x).grad_fn
    assert replay(node, read_saved(node), [x, layer.weight, layer.bias]) is None


def test_ignored_targets_under_class_weights_are_not_taken_for_an_overflow():
    gpuguard.install(nan="raise")
    logits = torch.ones(2, 3, dtype=torch.float16, requires_grad=True)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([-100, -100]), torch.ones(3, dtype=torch.float16))
    error = error_of(loss.backward)
    assert (error.op, error.hint) == ("nll_loss", None)
