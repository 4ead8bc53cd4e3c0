"""The search runs none of the program's code, keeps nothing alive, and is bounded in time and memory."""

import contextlib
import gc
import traceback
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import BUG, caught_warnings, flat
from nan_checks import error_of, findings, needs_lines, needs_unpack_hooks
from nan_faults import FAULTS, assert_same_bits, mlp, train
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gpuguard
from gpuguard._diagnose.nan import forward_values
from gpuguard._torch.private import autograd


def bad_loss(model, x=None):
    x = torch.ones(2, 6) if x is None else x
    return (F.dropout(model(x), 0.1).abs() * 0).log().mean()


def with_and_without(program, capfd):
    """Return what the program returns without gpuguard and with it, and its finding."""
    torch.manual_seed(0)
    stock = program()
    gpuguard.install(checks=(), watch=())
    torch.manual_seed(0)
    ours = program()
    (finding,) = findings(capfd.readouterr().err)
    return stock, ours, finding


@pytest.mark.parametrize("observer", ["function mode", "dispatch mode", "subclass"])
def test_modes_and_subclasses_see_the_same_calls(observer, capfd):
    calls = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append(operator.name())
            return operator(*args, **(kwargs or {}))

    class Image(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    def program():
        model = mlp()
        x = torch.ones(2, 6).as_subclass(Image if observer == "subclass" else torch.Tensor)
        calls.clear()
        with {"function mode": Functions, "dispatch mode": Operators}.get(observer, contextlib.nullcontext)():
            for _ in range(2):
                bad_loss(model, x).backward()
        return calls.copy()

    stock, ours, finding = with_and_without(program, capfd)
    assert ours == stock != []
    assert "began in log" in finding


@pytest.mark.parametrize("as_on_an_older_torch", [False, True])
def test_no_unpack_hook_runs_an_extra_time(as_on_an_older_torch, monkeypatch, capfd):
    if as_on_an_older_torch:
        monkeypatch.setattr(autograd, "SHOWS_UNPACK_HOOKS", False)

    def program():
        store = {}

        def pack(tensor):
            key = object()
            store[key] = tensor.detach()
            return key

        model = mlp()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda key: store.pop(key)):
            loss = bad_loss(model)
        loss.backward()
        return len(store)

    stock, ours, finding = with_and_without(program, capfd)
    assert ours == stock == 0
    assert "or earlier" in finding
    assert "saved-tensor hook" in flat(finding)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_as_often_and_batch_norm_is_updated_as_often(reentrant, capfd):
    def program():
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 4))
        events = []
        model.register_forward_hook(lambda *_: events.append("forward"))
        loss = checkpoint(bad_loss, model, torch.randn(4, 6, requires_grad=True), use_reentrant=reentrant)
        loss.register_hook(lambda _: events.append("backward"))
        loss.backward(retain_graph=True)
        loss.backward()
        return events, [*model.state_dict().values(), model[0].weight.grad, torch.get_rng_state()]

    stock, ours, finding = with_and_without(program, capfd)
    assert ours[0] == stock[0]
    assert_same_bits(ours[1], stock[1])
    assert ("began in log" if reentrant or autograd.SHOWS_UNPACK_HOOKS else "or earlier") in finding


def test_a_models_own_methods_are_not_called(capfd):
    class Secretive(nn.Sequential):
        def named_modules(self, *args, **kwargs):
            raise AssertionError

        named_parameters = named_children = __repr__ = __eq__ = named_modules
        __hash__ = object.__hash__

    gpuguard.install()
    model = Secretive(nn.Linear(6, 4))
    bad_loss(model).backward()
    assert "after Secretive[0] (Linear)" in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("nan", ["warn", "raise"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_nothing_outlives_the_step_even_without_the_garbage_collector(nan, reentrant):
    def step():
        model = mlp()
        x = torch.ones(2, 6, requires_grad=True)
        loss = bad_loss(model, x) if reentrant is None else checkpoint(bad_loss, model, x, use_reentrant=reentrant)
        with contextlib.suppress(gpuguard.NonFiniteError):
            loss.backward()
        return [weakref.ref(thing) for thing in (model, model[0].weight, x, loss)]

    step()  # The first checkpoint imports modules, whose frames hold ours until a collection.
    gpuguard.install(nan=nan)
    gc.disable()
    assert [reference() for reference in step()] == [None] * 4


def test_backward_frees_activations_as_early_as_it_would(capfd):
    def program():
        x = torch.ones(2, 6, requires_grad=True)
        first = checkpoint(lambda x: (x * 0).log(), x, use_reentrant=False)
        late = first.exp() + first
        late_storage = weakref.ref(late.untyped_storage())
        loss = late.square().sum()
        del late
        alive = []
        x.register_hook(lambda _: alive.append(late_storage() is not None))
        loss.backward()
        return alive

    stock, ours, _ = with_and_without(program, capfd)
    assert ours == stock == [False]


@needs_lines
@pytest.mark.parametrize("nan", ["warn", "raise"])
def test_the_programs_own_node_hook_ends_with_its_block(nan):
    seen = []
    model = mlp()
    with torch.autograd.graph.node_creation_hook(seen.append):
        gpuguard.install(nan=nan)
        with contextlib.suppress(gpuguard.NonFiniteError):
            bad_loss(model).backward()
    seen.clear()
    model(torch.ones(6))
    assert not seen
    with torch.autograd.graph.node_creation_hook(seen.append):
        gpuguard.uninstall()
        model(torch.ones(6))
    assert seen
    seen.clear()
    model(torch.ones(6))
    assert not seen


def test_torchs_warnings_and_errors_in_backward_point_where_they_did():
    def program():
        x = torch.ones(1, requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch._C._nn._test_warn_in_autograd(x).sum().backward()
        loss = x.exp().sum()
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time") as error:
            loss.backward()
        files = [entry.filename for entry in traceback.extract_tb(error.tb)]
        return [(warning.filename, warning.lineno) for warning in caught], files

    stock = program()
    gpuguard.install()
    assert stock[0]
    assert program() == stock


@pytest.mark.parametrize("nan", ["warn", "raise"])
def test_transforms_and_tensors_without_values_pass_through(nan, capfd):
    from torch._subclasses import FakeTensorMode

    gpuguard.install(nan=nan)
    x = torch.zeros(3)
    assert torch.func.grad(lambda x: x.log().sum())(x).isinf().all()
    assert torch.func.vmap(torch.func.grad(torch.log))(x).isinf().all()
    assert torch.func.vjp(lambda x: x.log().sum(), x)[1](torch.tensor(1.0))[0].isinf().all()
    torch.zeros(3, device="meta", requires_grad=True).log().sum().backward()
    with FakeTensorMode():
        torch.zeros(3, requires_grad=True).log().sum().backward()
    leaf = torch.tensor(torch.nan, requires_grad=True)
    leaf.backward()
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_tensors_in_the_graph_do_not_stop_the_search():
    gpuguard.install(nan="raise")
    x = torch.ones(4, 4, requires_grad=True)
    sparse = torch.sparse.mm(torch.eye(4).to_sparse(), x)
    spectrum = torch.fft.fft(sparse).abs()
    nested = torch.nested.as_nested_tensor([x[0], x[1, :2]]).relu().to_padded_tensor(1.0)
    ids = F.embedding(torch.tensor([0]), x, sparse=True)
    assert error_of((spectrum.log().sum() + nested.sum() + ids.sum() + x[:0].sum()).backward).op == "log"


def test_a_search_that_runs_out_of_time_says_how_far_it_got(monkeypatch):
    monkeypatch.setattr(forward_values, "TIME_LIMIT_SECONDS", 0)
    gpuguard.install(nan="raise")
    error = error_of(bad_loss(mlp()).backward)
    assert "It began in mean or earlier." in str(error) and "reached its limit" in error.hint
    assert error.op is None


@pytest.mark.gpu
def test_the_search_stays_within_its_memory(monkeypatch):
    def peak_and_error():
        x = torch.ones(1 << 18, device="cuda", requires_grad=True)
        y = x * 1e30
        for _ in range(12):
            y = y * 10
        loss = y.sum()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        error = error_of(loss.backward)
        return (torch.cuda.max_memory_allocated() - before) / x.nbytes, error

    gpuguard.install(nan="raise")
    peak, error = peak_and_error()
    assert 1 < peak < 4.5  # It does not hold all thirteen products.
    assert "It began in mul" in str(error)
    monkeypatch.setattr(forward_values, "MEMORY_LIMIT_BYTES", 1 << 16)
    peak, error = peak_and_error()
    assert peak < 0.1
    assert "It began in mul or sum" in str(error)


@pytest.mark.simulator
def test_the_search_works_under_an_allocator_without_statistics():
    allocator = torch.cuda.memory.CUDAPluggableAllocator("libc.so.6", "malloc", "free")
    torch.cuda.memory.change_current_allocator(allocator)
    gpuguard.install(nan="raise")
    weight = nn.Parameter(torch.ones(4).cuda())
    with pytest.raises(RuntimeError, match="does not yet support"):
        torch.cuda.memory_reserved()
    assert error_of((weight - 2).log().mul(2).sum().backward).op == "log"


@pytest.mark.faults
@pytest.mark.parametrize("method", ["bad_constants", pytest.param("add_recomputed", marks=needs_unpack_hooks)])
def test_a_bug_in_the_search_neither_ends_the_job_nor_hides_the_loss(method, monkeypatch, capfd):
    stock = train(FAULTS["in_checkpoint"])
    monkeypatch.setattr(forward_values.ForwardValues, method, lambda *args, **kwargs: 1 / 0)
    gpuguard.install()
    with caught_warnings() as texts:
        assert_same_bits(train(FAULTS["in_checkpoint"]), stock)
    assert sum(BUG in text for text in texts) == 1
    assert "the loss is NaN at step 3" in capfd.readouterr().err
    assert gpuguard.status().guards["nan"].state == "failed"
