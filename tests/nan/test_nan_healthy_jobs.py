"""The guard takes only real losses and real scales for what they are, and a healthy job ends as it would without it."""

import contextlib
import inspect
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import INSTALL, needs_version, python
from nan_checks import error_of, findings, needs_lines
from nan_faults import mlp
from torch.autograd import Variable

import gpuguard
from gpuguard._nan import graph_nodes, idle_gpu

#: Recursing through some 1,500 nodes overflows this, where a main thread's stack takes 50,000.
SMALL_STACK = 256 << 10


def on_a_small_stack(job):
    results = []
    threading.stack_size(SMALL_STACK * (1 if sys.version_info < (3, 13) else 8))  # Python itself then goes deeper.
    thread = threading.Thread(target=lambda: results.append(job()))
    thread.start()
    thread.join()
    (result,) = results
    return result


def unrolled(weight, steps):
    state = weight * 1
    for _ in range(steps):
        state = (state * weight).tanh()
    return state


@pytest.mark.parametrize(("nan", "is_bad"), [("warn", True), ("raise", True), ("raise", False)])
def test_a_deep_graph_is_freed_without_a_crash(nan, is_bad):
    def job():
        gpuguard.install(nan=nan)
        weight = torch.nn.Parameter(torch.ones(4))
        for _ in range(2):  # The second forward pass runs under the hook that looks for the line.
            with contextlib.suppress(gpuguard.NonFiniteError):
                (unrolled(weight, 3_000) - 2 * is_bad).log().sum().backward()
        return {finding.op for finding in gpuguard.findings()}

    assert on_a_small_stack(job) == ({"log"} if is_bad else set())


@needs_lines
def test_so_is_a_sum_of_losses_that_was_never_detached():
    def job():
        gpuguard.install(nan="raise")
        weight = torch.nn.Parameter(torch.ones(()))
        total = 0
        for _ in range(6_000):
            total = total + weight * 2
        return total.item()

    assert on_a_small_stack(job) == 12_000


def test_the_search_stops_at_its_number_of_nodes(monkeypatch):
    monkeypatch.setattr(graph_nodes, "MOST_NODES", 50)
    gpuguard.install(nan="raise")
    weight = torch.nn.Parameter(torch.ones(4))
    near = error_of((unrolled(weight, 100) - 2).log().sum().backward)
    state = (weight - 2).log()
    for _ in range(100):
        state = state.tanh()
    far = error_of(state.sum().backward)
    assert (near.op, far.op, far.lineno) == ("log", None, None)
    assert "tanh or earlier" in str(far) and "reached its limit" in far.hint


def test_the_gradient_check_lets_saved_tensors_die_when_they_would():
    def is_alive_at_the_end():
        x = torch.ones(4, requires_grad=True)
        data = torch.rand(4) + 1
        storage = weakref.ref(data.untyped_storage())
        loss = (x.exp() * data).sqrt().sum()
        del data
        alive = []
        x.register_hook(lambda _: alive.append(storage() is not None))
        loss.backward()
        return alive

    stock = is_alive_at_the_end()
    gpuguard.install(nan="raise")
    assert is_alive_at_the_end() == stock == [False]


@pytest.mark.slow
@pytest.mark.gpu
@needs_version("torch", "2.8")
def test_cuda_graph_trees_replay_although_only_some_steps_are_traced():
    gpuguard.install(nan="raise")
    model = mlp().cuda()
    compiled = torch.compile(model, backend="cudagraphs")
    for step in range(1, 7):
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        logits = compiled(torch.randn(4, 6).cuda())
        loss = logits.square().sum()
        (loss.sqrt() if step == 5 else loss).backward()
    assert not gpuguard.findings()


@pytest.mark.parametrize("by_keyword", [True, False])
@pytest.mark.parametrize("is_last_stage", [True, False])
def test_an_output_that_megatron_has_freed_is_no_loss(is_last_stage, by_keyword):
    gpuguard.install(nan="raise")
    layer = torch.nn.Linear(4, 4)
    output = layer(torch.ones(2, 4))
    output = output.sum().reshape(1) if is_last_stage else output * 2
    gradients = (torch.ones_like(output),)
    output.data = torch.full((1,), torch.nan)  # Megatron puts torch.empty there.
    options = {"keep_graph": False, "create_graph": False, "allow_unreachable": True, "accumulate_grad": True}
    if by_keyword:
        Variable._execution_engine.run_backward(tensors=(output,), grad_tensors=gradients, inputs=(), **options)
    else:
        Variable._execution_engine.run_backward((output,), gradients, inputs=(), **options)
    assert layer.weight.grad.isfinite().all()


@pytest.mark.parametrize("mode", ["strict", "record"])
@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_small_factor_is_no_loss_scale(has_scaler, mode, device):
    gpuguard.install(mode=mode)
    model = mlp().to(device)
    scaler = torch.amp.GradScaler(device, enabled=has_scaler)
    scaler.scale(torch.ones((), device=device))
    for step in range(33):
        tokens = torch.tensor(1e5 + step, device=device)
        (model(torch.ones(2, 6, device=device)).square().sum() * (1 / tokens)).backward()
        tokens.item()
    assert not gpuguard.findings()


def test_nor_does_it_excuse_an_overflow_or_a_bad_gradient():
    gpuguard.install(nan="raise")
    x = torch.zeros(2, requires_grad=True)
    assert error_of((x.sqrt().sum() * torch.tensor(0.25)).backward).op == "sqrt"
    assert error_of(((x.exp() * 1e30).sum() * torch.tensor(1e30)).backward).op == "mul"


@pytest.mark.parametrize("as_list", [False, True])
def test_a_scaler_that_is_older_than_install_is_known_from_its_next_step(as_list):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=0)
    scaler = torch.amp.GradScaler("cpu", 2.0**100)

    def step(factor):
        loss = (weight * factor).sum()
        scaled = scaler.scale([loss])[0] if as_list else scaler.scale(loss)
        scaled.backward()
        scaler.step(optimizer)
        scaler.update()
        return scaled

    step(1)
    gpuguard.install(nan="raise")
    step(1)
    assert step(2.0**40).isinf()


@pytest.mark.simulator
@pytest.mark.parametrize("settings", [{}, {"nan": "raise"}, {"mode": "record"}], ids=["strict", "raise", "record"])
@pytest.mark.parametrize("may_wait_for_all_streams", [True, False])
def test_a_loss_that_a_side_stream_has_yet_to_write_is_no_finding(settings, may_wait_for_all_streams, monkeypatch):
    from simulator import controls

    if not may_wait_for_all_streams:
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setattr(idle_gpu, "can_poll_all_streams", lambda: False)
    gpuguard.install(**settings)
    weight = torch.nn.Parameter(torch.ones(2, device="cuda"))
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        loss = weight.exp().sum()
    controls.leave_unwritten(loss, side)
    assert loss.isnan().item()
    loss.backward()
    torch.cuda.synchronize()
    assert loss.isfinite().item()
    assert not gpuguard.findings()


@pytest.mark.simulator
def test_a_bad_loss_does_not_break_another_threads_capture(monkeypatch):
    def capture():
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            counter.add_(1)
            barrier.wait()
            barrier.wait()

    gpuguard.install()
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    losses = [torch.zeros(2, device="cuda", requires_grad=True).log().sum() for _ in range(2)]
    barrier = threading.Barrier(2, timeout=30)
    thread = threading.Thread(target=capture)
    thread.start()
    barrier.wait()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "synchronize", lambda *_: pytest.fail("on a GPU this invalidates the capture"))
        losses[0].backward()
    barrier.wait()
    thread.join()
    graph.replay()
    assert counter.item() == 1
    assert "a CUDA graph is being captured" in gpuguard.findings()[0].hint
    gpuguard.install(nan="raise")
    assert error_of(losses[1].backward).op == "log"


@pytest.mark.parametrize("nan", ["warn", "raise"])
@pytest.mark.parametrize(
    "combine", [lambda a, b: a, lambda a, b: a / 2, lambda a, b: a * 0.5, lambda a, b: a + b], ids=list("1/*+")
)
def test_a_loss_that_overflows_only_by_its_scale_is_no_finding(combine, nan):
    gpuguard.install(nan=nan)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126)
    weight = torch.nn.Parameter(torch.full((2,), 9.0))
    loss = combine(scaler.scale(weight.square().sum()), scaler.scale(weight.abs().sum()))
    assert loss.isinf()
    loss.backward()
    assert not gpuguard.findings()
    with contextlib.suppress(gpuguard.NonFiniteError):
        combine(scaler.scale((weight * 99).exp().sum()), scaler.scale(weight.abs().sum())).backward()
    assert "began in exp" in gpuguard.findings()[0].message


def test_ctrl_c_at_any_call_of_ours_arrives_and_leaves_autograd_on(capfd):
    def interrupt_at(count):
        def trace(frame, event, _):
            nonlocal count
            if frame.f_code.co_flags & inspect.CO_GENERATOR:  # Closing one is traced too, and no signal lands there.
                return
            count -= "gpuguard" in frame.f_globals.get("__name__", "") or "grad_mode" in frame.f_code.co_filename
            if count == 0:
                raise KeyboardInterrupt

        gpuguard.install(nan="raise", checks=())
        loss = F.softplus(model(torch.ones(2, 6))).sqrt().sum()
        sys.settrace(trace)
        try:
            loss.backward()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        assert count > 0, "the interrupt was lost"
        return False

    model = mlp()
    interrupt_at(10**9)  # It imports what the check needs.
    count = 1
    while interrupt_at(count):
        assert torch.is_grad_enabled()
        count += 1
    assert count > 20
    assert not findings(capfd.readouterr().err)


@pytest.mark.slow
def test_a_healthy_job_loads_no_diagnosis_and_nothing_that_reads_a_graph():
    job = """
        import sys, torch
        for _ in range(20):
            torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        print(*sorted(name for name in sys.modules if name.startswith(("gpuguard._nan.", "gpuguard._diagnose.nan"))))
    """
    loaded = [name.rpartition(".")[2] for name in python(INSTALL, job).stdout.split()]
    assert loaded == "finiteness idle_gpu losses nan_guard saved_hooks".split()
