"""Findings that arrive late: record mode, and CUDA graphs in either mode."""

import signal
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from cases import BAD, CTC, evaluate
from helpers import caught_warnings, notes, run, script

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._explain.markers import SUMMARY

pytestmark = pytest.mark.gpu

BAD_STEP = """
    import os, threading, time, gpuguard, torch, torch.nn.functional as F
    gpuguard.install(mode="record")
    def step():
        loss = F.cross_entropy(torch.zeros(1, 19, 2, device="cuda"), torch.tensor([[3, 255]], device="cuda"))
        print(loss.item())
"""


def batch(last=0):
    return torch.zeros(4, 10, device="cuda"), torch.tensor([1, 1, 1, last], device="cuda")


def late_note(action, **settings):
    with pytest.raises(RuntimeError, match="device-side assert") as caught, gpuguard.guard(**settings):
        action()
        torch.cuda.synchronize()
    assert not isinstance(caught.value, OutOfRangeError)
    (note,) = notes(caught.value)
    return note


@pytest.mark.parametrize("case", [case for case in BAD if case.asserts], ids=lambda case: case.code)
def test_the_finding_is_a_note_on_torchs_error(case):
    note = late_note(lambda: evaluate(case.code, "cuda"), mode="record")
    assert note.startswith(f"gpuguard: {case.op} got ")
    assert "Restart needed" in note
    assert "still usable" not in note


@pytest.mark.parametrize("ending", ["step()", "threading.Thread(target=step).start()"])
def test_an_uncaught_error_has_the_value_position_line_and_hint(tmp_path, ending):
    stderr = run(sys.executable, script(tmp_path, BAD_STEP, ending), status=None).stderr
    note = stderr.rpartition("CUDA error: device-side assert")[2]
    for fact in ("cross_entropy got target 255", "target[0, 1]", "train.py:4 in step", "ignore_index=255", "late"):
        assert fact in note


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("time.sleep(1); os.abort()", -signal.SIGABRT)])
def test_a_swallowed_error_is_printed_once(tmp_path, ending, status):
    swallow = f"try: step()\nexcept RuntimeError: {ending}"
    stderr = run(sys.executable, script(tmp_path, BAD_STEP, swallow), status=status).stderr
    assert stderr.partition(SUMMARY)[0].count("cross_entropy got target 255") == 1


def test_explain_false_does_not_hide_the_finding():
    assert "target 77" in late_note(lambda: F.cross_entropy(*batch(77)), mode="record", explain=False)


@pytest.mark.simulator
def test_reading_the_finding_and_exiting_make_no_cuda_call(capfd):
    import atexit

    from simulator import controls

    gpuguard.install(mode="record")
    F.cross_entropy(*batch(77))
    controls.settle()
    with controls.count() as counted:
        time.sleep(0.5)
        assert "target 77" in capfd.readouterr().err
        atexit._run_exitfuncs()
    assert not any(vars(counted).values())


@pytest.mark.simulator
def test_the_first_finding_wins_across_streams_and_threads():
    batches, streams = [batch(70 + n) for n in range(4)], [torch.cuda.Stream() for _ in range(4)]

    def step(inputs, stream):
        with torch.cuda.stream(stream):
            F.cross_entropy(*inputs)

    def steps():
        for arguments in zip(batches, streams, strict=True):
            thread = threading.Thread(target=step, args=arguments)
            thread.start()
            thread.join()

    note = late_note(steps, mode="record")
    assert "target 70" in note
    assert note.count("got target") == 1


def test_each_line_is_its_own_call_site():
    def steps():
        F.cross_entropy(*batch())
        F.cross_entropy(*batch(77))

    assert f"test_record.py:{steps.__code__.co_firstlineno + 2} in steps" in late_note(steps, mode="record")


def test_an_operator_with_no_assert_of_its_own_still_waits():
    with gpuguard.guard(mode="record"), pytest.raises(OutOfRangeError, match="still usable"):
        evaluate(CTC.format("T([[1,2],[4,1]])", "[2,2]"), "cuda")


def test_a_call_that_torch_refuses_leaves_no_finding_behind():
    def steps():
        with pytest.raises((RuntimeError, ValueError), match="weight"):
            F.cross_entropy(*batch(55), weight=torch.ones(3, device="cuda"))
        F.cross_entropy(*batch(77))

    assert "target 77" in late_note(steps, mode="record")


@pytest.mark.simulator
def test_a_call_that_torch_refuses_does_not_wait_for_other_streams():
    inputs, weight, side = batch(), torch.ones(3, device="cuda"), torch.cuda.Stream()
    gpuguard.install(mode="record")
    F.cross_entropy(*inputs)
    copy = torch.zeros(3).pin_memory()
    with torch.cuda.stream(side):
        copy.copy_(weight, non_blocking=True)  # lands when something waits for this stream
    with pytest.raises((RuntimeError, ValueError), match="weight"):
        F.cross_entropy(*inputs, weight=weight)
    assert not copy.any()
    side.synchronize()
    assert copy.all()


def test_without_the_kernel_it_is_strict_and_says_so():
    gpuguard.install(mode="record", kernel="torch")
    with pytest.raises(OutOfRangeError):
        F.cross_entropy(*batch(77))
    assert "strict mode" in gpuguard.status().guards["checks"].reason


@pytest.mark.parametrize("mode", ["strict", "record"])
def test_a_graph_replays_and_reports_the_captured_line(mode):
    (logits, target), graph = batch(), torch.cuda.CUDAGraph()

    def forward():
        return F.cross_entropy(logits, target)

    def steps():
        expected = forward().item()
        with torch.cuda.graph(graph):
            loss = forward()
        for _ in range(3):
            F.cross_entropy(*batch(9))  # must not disturb what the graph has captured
            graph.replay()
            assert loss.item() == expected
        target[2] = 77
        graph.replay()

    note = late_note(steps, mode=mode)
    assert "target 77" in note
    assert "target[2]" in note
    assert f"test_record.py:{forward.__code__.co_firstlineno + 1} in forward" in note


@pytest.mark.parametrize("mode", ["strict", "record"])
def test_make_graphed_callables(mode):
    def gradient(ids):
        table.zero_grad()
        table(torch.tensor(ids, device="cuda")).square().sum().backward()
        return table.weight.grad.clone()

    table = torch.nn.Embedding(5, 2).cuda()
    expected = gradient([1, 4])

    def steps():
        torch.cuda.make_graphed_callables(table, (torch.tensor([0, 0], device="cuda"),))
        assert torch.equal(gradient([1, 4]), expected)
        table(torch.tensor([1, 5], device="cuda"))

    assert "embedding got id 5" in late_note(steps, mode=mode)


@pytest.mark.parametrize("mode", ["strict", "record"])
def test_a_first_check_during_capture_is_skipped_and_set_up_afterwards(mode):
    inputs, graph = batch(), torch.cuda.CUDAGraph()
    expected = F.cross_entropy(*inputs).item()
    gpuguard.install(mode=mode)
    with caught_warnings() as texts, torch.cuda.graph(graph):
        losses = [F.cross_entropy(*inputs) for _ in range(2)]
    graph.replay()
    assert [loss.item() for loss in losses] == [expected] * 2
    assert sum("skipped a check" in text for text in texts) == 1
    F.cross_entropy(*inputs)
    assert gpuguard.status().guards["kernel"].state == "active"
