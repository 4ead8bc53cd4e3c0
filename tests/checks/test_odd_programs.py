"""Programs in unusual circumstances: the correct ones run, and the bad values in the others are found."""

import threading

import pytest
import torch
import torch.nn.functional as F
from cases import evaluate
from helpers import CAN_SANITIZE, INSTALL, caught_warnings, notes, python

import gpuguard
from gpuguard import OutOfRangeError


def T(values):
    return torch.tensor(values, device="cuda")


def no_guard_failed():
    return "failed" not in {guard.state for guard in gpuguard.status().guards.values()}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["strict", "record", "deferred"])
def test_rows_of_ids_in_a_bag_under_a_default_device(mode):
    torch.set_default_device("cuda")
    bag, ids, graph = torch.nn.EmbeddingBag(4, 2), torch.tensor([[0, 1], [2, 3]]), torch.cuda.CUDAGraph()
    expected = bag(ids)
    with pytest.raises(RuntimeError) as caught, gpuguard.guard(mode=mode):
        assert torch.equal(bag(ids), expected)
        with torch.cuda.graph(graph):
            bag(ids)
        bag(torch.tensor([[0, 1], [9, 3]])).sum().backward()
        torch.cuda.synchronize()
    text = "".join([str(caught.value), *notes(caught.value)])
    assert "embedding_bag got id 9" in text
    assert "input[1, 0]" in text


def test_install_while_another_thread_imports_torch():
    python(
        """
        import sys, threading, time
        importer = threading.Thread(target=__import__, args=["torch"])
        importer.start()
        while "torch._utils" not in sys.modules:
            time.sleep(0.001)
        """,
        INSTALL,
        """
        importer.join()
        assert "nn" in vars(sys.modules["torch"])
        assert gpuguard.status().guards["checks"].state == "active"
        """,
        env={"PYTHONWARNINGS": "error::UserWarning"},
    )


@pytest.mark.gpu
def test_record_mode_when_no_thread_can_start():
    logits = torch.zeros(1, 2, device="cuda")
    threading.stack_size(2**47)
    with pytest.raises(RuntimeError, match="start new thread"):
        threading.Thread().start()
    with pytest.raises(RuntimeError, match="device-side assert") as caught, gpuguard.guard(mode="record"):
        assert F.cross_entropy(logits, T([1])).item() > 0
        F.cross_entropy(logits, T([7])).item()
    assert "got target 7" in notes(caught.value)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"kernel": "torch"}, {}, {"mode": "deferred"}], ids=str)
def test_while_another_thread_captures_a_graph(settings):
    table, ids, x = torch.eye(2, device="cuda"), T([1]), T([1.0])
    graph, side, results = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []

    def look_up():
        with torch.cuda.stream(side), torch.no_grad():
            results.append(F.embedding(ids, table))

    gpuguard.install(**settings)
    look_up()  # so that the allocator has memory at hand for this stream
    with torch.cuda.graph(graph):
        y = x + 1
        (thread := threading.Thread(target=look_up)).start()
        thread.join()
    graph.replay()
    torch.cuda.synchronize()
    assert (y.item(), results[1].tolist(), no_guard_failed()) == (2, [[0, 1]], True)


def fill_gpu_memory():
    """Leave 16 KiB free, for as long as the result is kept."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1024) / total)
    ballast = []
    with pytest.raises(torch.cuda.OutOfMemoryError):
        while True:
            ballast.append(torch.empty(2**14, dtype=torch.uint8, device="cuda"))
    return ballast[:-1]


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"kernel": "torch"}, {"mode": "deferred"}], ids=str)
def test_with_gpu_memory_at_its_cap(settings):
    logits, target = torch.zeros(2, device="cuda").expand(20_000, 2), T([1]).repeat(20_000)
    logits, expected = logits.contiguous(), F.nll_loss(logits[:1], target[:1]).item()
    _ballast = fill_gpu_memory()
    gpuguard.install(**settings)
    assert F.nll_loss(logits, target).item() == expected
    assert no_guard_failed()


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["fused", "torch"])
def test_a_strided_target_is_checked_with_gpu_memory_at_its_cap(kernel):
    logits, columns = torch.zeros(20_000, 2, device="cuda"), T([[9, 1]]).repeat(20_000, 1)
    columns[417, 1] = 7
    _ballast = fill_gpu_memory()
    gpuguard.install(kernel=kernel)
    with pytest.raises(OutOfRangeError) as caught:
        F.nll_loss(logits, columns[:, 1])
    assert (caught.value.value, caught.value.position, caught.value.count) == (7, (417,), 1)
    assert no_guard_failed()


def test_another_librarys_kernel_costs_only_that_operator():
    def theirs(keys, *args):
        seen.append(True)
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        return torch.ops.aten.embedding.default.redispatch(keys & below, *args)

    seen, library = [], torch._C._dispatch_library("IMPL", "aten", "")
    library.impl("embedding", torch._C.DispatchKey.BackendSelect, theirs, True)
    with caught_warnings() as texts:
        gpuguard.install()
    F.embedding(torch.tensor([0]), torch.eye(2))
    assert seen
    assert ["aten::embedding," in text for text in texts] == [True]
    assert "another library intercepts aten::embedding" in gpuguard.status().guards["checks"].reason
    with pytest.raises(OutOfRangeError):
        F.cross_entropy(torch.zeros(1, 2), torch.tensor([2]))


def test_a_finalizer_may_use_torch_late_in_shutdown():
    done = python(f"""
        import gpuguard, os, sys, torch
        gpuguard.install(checks="all", tolerate={int(CAN_SANITIZE)})
        class Last:
            def __del__(self, x=torch.eye(2), index=torch.tensor([1]), loss=torch._C._nn.nll_loss, write=os.write):
                write(1, b"%d" % loss(x[index], index).item())
        sys.last = os.last = Last()
    """)
    assert (done.stdout, done.stderr) == ("-1", "")


def loss_then_gather(x, target, index, weight: torch.Tensor | None):
    return F.cross_entropy(x, target, weight, label_smoothing=0.1) + x.gather(1, index).sum()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["eager", "fx", *["script"] * hasattr(torch.jit, "trace")])
def test_a_bad_gather_just_after_a_loss(form):
    convert = {"eager": lambda f: f, "fx": torch.fx.symbolic_trace}.get(form) or torch.jit.script
    with caught_warnings():
        function = convert(loss_then_gather)
    gpuguard.install()
    for weight in (None, T([1.0, 2.0])):
        with pytest.raises(RuntimeError, match="gather got index 7"):
            function(torch.zeros(1, 2, device="cuda"), T([0]), T([[7]]), weight)


PASSED_BY_CUDA = [
    "F.embedding_bag(T([0,1,2]), Z(4,2), T([1,2]))",
    "F.embedding_bag(T([0,1,2]), Z(4,2), T([0,2,9]), include_last_offset=True)",
]


@pytest.mark.gpu
@pytest.mark.parametrize("code", PASSED_BY_CUDA)
def test_a_recorded_value_that_cuda_lets_through_asks_for_no_restart_and_hides_no_later_one(code, capfd):
    with pytest.raises(RuntimeError, match="device-side assert") as caught, gpuguard.guard(mode="record"):
        for _ in range(20):
            evaluate(code, "cuda").sum().item()
        assert gpuguard.explain(RuntimeError("CUDA error: out of memory")).fatal is False
        F.cross_entropy(torch.zeros(1, 2, device="cuda"), T([7])).item()
    (note,) = notes(caught.value)
    assert "got target 7" in note
    assert "offset" not in note
    stderr = capfd.readouterr().err
    assert stderr.count("embedding_bag got") == 1
    assert "Restart" not in stderr


@pytest.mark.simulator
@pytest.mark.parametrize("mode", ["record", "deferred"])
def test_a_program_may_close_its_context(mode):
    done = python(f"""
        import gpuguard, time, torch
        from simulator import controls
        gpuguard.install(mode={mode!r})
        table, ids = torch.eye(2, device="cuda"), torch.tensor([1], device="cuda")
        torch.nn.functional.embedding(ids, table).gather(0, ids[:, None] * 0).sum().item()
        controls.close_context()
        time.sleep(0.2)
        print("done")
    """)
    assert (done.stdout, done.stderr) == ("done\n", "")
