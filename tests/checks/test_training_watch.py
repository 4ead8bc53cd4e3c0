"""A bare `install()` watches `x[index]` on CUDA, once the program trains."""

import os
import re

import pytest
import torch
from cases import LEGAL, OTHER_GROUPS, evaluate
from helpers import notes
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._checks import policy, rules

pytestmark = pytest.mark.gpu


def T(values):
    return torch.tensor(values, device="cuda")


def build_optimizer():
    torch.optim.SGD([T([1.0]).requires_grad_()])


def run_backward():
    T(1.0).requires_grad_().backward()


def is_hooked():
    return "\nAutogradCUDA:" in torch._C._dispatch_dump("aten::index.Tensor")


def states():
    status = gpuguard.status()
    return status.guards["indexing"].state, status.groups["indexing"]


def late_note(action):
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        action()
        torch.cuda.synchronize()
    gpuguard._session.session.annotate(caught.value)
    return notes(caught.value)[0]


@pytest.mark.parametrize("nan", ["warn", "off"])
@pytest.mark.parametrize("train", [build_optimizer, run_backward])
def test_it_waits_until_the_program_trains_and_leaves_no_trace(train, nan):
    add_param_group = vars(torch.optim.Optimizer)["add_param_group"]
    gpuguard.install(nan=nan)
    table = T([1.0, 2.0])
    assert table[T([1])].item() == 2
    assert (is_hooked(), states()) == (False, ("waiting", "waiting"))
    train()
    assert (is_hooked(), states()) == (True, ("active", "watched"))
    assert vars(torch.optim.Optimizer)["add_param_group"] is add_param_group
    with pytest.raises(OutOfRangeError, match="index got index 7"):
        table[T([0, 7])]
    gpuguard.uninstall()
    assert not is_hooked()


def test_an_optimizer_that_is_built_before_cuda_starts_counts():
    gpuguard.install()
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    assert not is_hooked() and not torch.cuda.is_initialized()
    with pytest.raises(OutOfRangeError):
        T([1.0])[T([7])]


@pytest.mark.parametrize("given_setting", [{"watch": "gather,sampling"}, {"watch": ()}, {"checks": "losses"}], ids=str)
def test_giving_watch_or_checks_opts_out(given_setting):
    gpuguard.install(**given_setting)
    build_optimizer()
    assert (is_hooked(), states()) == (False, ("off", "off"))


def test_every_index_operator_raises_and_no_legal_call_does():
    legal = [code for code in LEGAL if not re.search(r"F\.|torch\.\w+\(T", code)]
    expected = [evaluate(code, "cuda") for code in legal]
    gpuguard.install()
    build_optimizer()
    for case in OTHER_GROUPS:
        if not re.search(r"gather.*out=", case.code):
            with pytest.raises(OutOfRangeError, match="still usable") as caught:
                evaluate(case.code, "cuda")
            assert (caught.value.op, caught.value.position) == (case.op, case.position)
    assert all(torch.equal(evaluate(code, "cuda"), stock) for code, stock in zip(legal, expected, strict=True))


def test_cpu_tensors_and_inference_mode_never_reach_it(monkeypatch):
    gpuguard.install()
    build_optimizer()
    monkeypatch.setattr(rules.Rule, "ranges", None)
    with pytest.raises(IndexError) as caught:
        torch.zeros(2)[torch.tensor([7])]
    assert not isinstance(caught.value, OutOfRangeError)
    with torch.inference_mode():
        assert T([1.0, 2.0])[T([1])].item() == 2


def test_values_and_derivatives_are_stock_torchs():
    def function(x):
        written = x.clone()
        written[rows] = x[rows.flip(0)] ** 2
        return (written[:, rows] * x.index_select(1, rows)).sum()

    def derivatives():
        x = torch.arange(9.0, device="cuda").view(3, 3).requires_grad_()
        (first,) = torch.autograd.grad(function(x), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x)
        transformed = torch.func.grad(function)(x.detach()), torch.vmap(function)(x.detach()[None])
        return [tensor.tolist() for tensor in (first, second, *transformed)]

    rows = T([2, 0])
    expected = derivatives()
    gpuguard.install()
    build_optimizer()
    assert derivatives() == expected


def test_starting_to_watch_causes_no_recompilation():
    graphs = []
    gpuguard.install()
    pick = torch.compile(lambda x, index: x[index] * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    assert pick(T([1.0, 2.0]), T([1])).item() == 4
    build_optimizer()
    assert pick(T([1.0, 2.0]), T([1])).item() == 4
    assert len(graphs) == 1


def test_the_first_optimizer_may_be_built_in_compiled_code():
    @torch.compile(backend="eager")
    def build(parameter):
        return torch.optim.SGD([parameter]), parameter * 2

    gpuguard.install()
    optimizer, doubled = build(T([1.0]).requires_grad_())
    assert (len(optimizer.param_groups), doubled.item(), is_hooked()) == (1, 2, True)


@pytest.mark.simulator
def test_in_steady_state_a_call_is_one_launch_that_reads_no_rule(monkeypatch):
    from simulator import controls

    def pick(columns):
        return table[:, rows, columns]

    gpuguard.install()
    build_optimizer()
    table, rows, columns = torch.zeros(1, 2, 3, device="cuda"), T([0, 1]), T([2, 2])
    for _ in range(policy.SYNC_CALLS_PER_SITE + 1):
        pick(columns)
    with monkeypatch.context() as patch, controls.count() as counted:
        patch.setattr(rules.Rule, "ranges", None)
        pick(columns)
    assert (counted.waits, counted.driver_launches) == (0, 1)
    assert "index got index 3, but the dimension has size 3" in late_note(lambda: pick(columns + 1))


def test_whatever_varies_between_a_lines_subscripts_the_verdict_is_the_cpus():
    index = st.lists(st.sampled_from([-3, -2, 0, 1, 1, 2]), min_size=2, max_size=2).map(torch.tensor)
    part = st.one_of(index, st.just(slice(None)), st.just(torch.tensor([True, True])))

    def outcome(table, parts):
        try:
            return table[parts].tolist()
        except (IndexError, OutOfRangeError):
            return None

    @settings(max_examples=80)
    @given(st.sampled_from([(2, 3), (3, 2), (2, 2)]), st.tuples(part, part))
    def check(shape, parts):
        table = torch.arange(shape[0] * shape[1]).view(shape)
        on_gpu = tuple(each.cuda() if isinstance(each, torch.Tensor) else each for each in parts)
        assert outcome(table.cuda(), on_gpu) == outcome(table, parts)

    gpuguard.install(checks="indexing")
    check()


def test_on_several_ranks_an_index_on_the_cpu_raises_and_one_beside_it_is_recorded():
    os.environ["WORLD_SIZE"] = "2"
    gpuguard.install()
    build_optimizer()
    logits = torch.zeros(2, 3, device="cuda")
    with pytest.raises(OutOfRangeError, match="index got index 2"):
        logits[torch.arange(3), T([0, 1, 1])]
    assert "index got index 7" in late_note(lambda: logits[torch.arange(2), T([0, 7])])


@pytest.mark.parametrize("mode", ["strict", "record"])
def test_a_pinned_index_that_a_copy_is_still_filling_is_no_false_alarm(mode):
    gpuguard.install(mode=mode)
    build_optimizer()
    table, index = T([1.0, 2.0]), torch.tensor([99]).pin_memory()
    index.copy_(T([1]), non_blocking=True)
    assert table[index].item() == 2


def test_where_no_sample_matches_the_index_the_error_has_the_lead():
    gpuguard.install()
    build_optimizer()
    centres = torch.rand(400, generator=torch.Generator().manual_seed(0))
    centres[345] = 7.5
    with pytest.raises(OutOfRangeError) as caught:
        for batch in DataLoader(centres, 8):
            torch.zeros(13, device="cuda", requires_grad=True)[(batch.cuda() * 13).long()].sum().backward()
    assert caught.value.sample is None
    assert re.search(r"(?s)\n  lead .*7\.5.*dataset\[345\]", str(caught.value))
