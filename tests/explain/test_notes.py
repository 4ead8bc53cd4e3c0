"""Explanations reach the user as one note on their own exception, and launch_blocking."""

import os
import sys
import threading

import pytest
import torch
from helpers import INSTALL, caught_warnings, flat, needs, notes, python, run, script

import gpuguard

RAISE = "raise RuntimeError('CUDA error: an illegal memory access was encountered')"
MARK = "gpuguard: illegal memory access"


def note_of(action, **settings):
    with pytest.raises(RuntimeError) as caught, gpuguard.guard(**settings):
        action()
    return flat(" ".join(notes(caught.value)))


def bad_index():
    torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")].item()


@pytest.mark.parametrize("place", [RAISE, f"import threading\ndef f(): {RAISE}\nthreading.Thread(target=f).start()"])
def test_an_uncaught_error_gains_a_note_and_nothing_else(tmp_path, place):
    stock, guarded = (run(sys.executable, script(tmp_path, line, place), status=None) for line in ("pass", INSTALL))
    assert guarded.returncode == stock.returncode
    assert guarded.stderr.removeprefix(stock.stderr).startswith(MARK)
    assert guarded.stderr.count(MARK) == 1


OWN_HOOK = "import sys; sys.excepthook = lambda kind, error, traceback: print('their hook', file=sys.stderr)"


def test_a_hook_from_before_still_runs():
    assert "their hook" in python(OWN_HOOK, INSTALL, RAISE, status=1).stderr


def test_a_hook_from_later_does_not_hide_the_note():
    assert python(INSTALL, OWN_HOOK, RAISE, status=1).stderr.startswith(f"their hook\n{MARK}")


def test_uninstall_keeps_a_hook_that_came_later():
    name = sys.excepthook.__name__
    gpuguard.install()
    assert sys.excepthook.__name__ == name
    sys.excepthook = threading.excepthook = print
    gpuguard.uninstall()
    assert sys.excepthook is threading.excepthook is print


def test_nested_scopes_add_one_note_and_explain_false_adds_none():
    assert note_of(gpuguard.guard()(lambda: exec(RAISE))).count(MARK) == 1
    assert note_of(lambda: exec(RAISE), explain=False) == ""


def test_explaining_never_raises():
    class Hostile(RuntimeError):
        __notes__ = 5

        def __str__(self):
            raise ValueError

    with pytest.raises(Hostile), gpuguard.guard():
        raise Hostile


@needs("ipykernel")
def test_in_a_real_jupyter_kernel(tmp_path):
    from jupyter_client.manager import KernelManager

    os.environ |= {"IPYTHONDIR": str(tmp_path), "JUPYTER_RUNTIME_DIR": str(tmp_path)}
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    client = manager.client()
    try:
        client.wait_for_ready(120)
        replies = [client.execute_interactive(cell, timeout=120)["content"] for cell in (RAISE, INSTALL, RAISE)]
    finally:
        manager.shutdown_kernel(now=True)
    assert [reply.get("ename") for reply in replies] == ["RuntimeError", None, "RuntimeError"]
    assert ["".join(reply["traceback"]).count(MARK) for reply in replies[::2]] == [0, 1]


@pytest.mark.gpu
def test_an_assert_that_got_through_names_the_checks_that_were_off():
    note = note_of(bad_index, checks=["losses", "embeddings"])
    assert "These checks were off: sampling, indexing" in note
    assert 'checks="all"' in note
    assert "cannot be trusted" in note


@pytest.mark.simulator
@pytest.mark.parametrize("watchdog", ["on", "off"])
def test_error_719_in_an_lstm(watchdog):
    from simulator import controls

    os.environ.update({"SIMULATOR_WATCHDOG": "1"} if watchdog == "on" else {})

    def train():
        lstm, sequence = torch.nn.LSTM(8, 10, 5).cuda(), torch.randn(1024, 1, 8, device="cuda")
        loss = torch.nn.functional.mse_loss(lstm(sequence)[0], torch.zeros(1024, 1, 10, device="cuda"))
        controls.inject_fault(719)
        loss.item()

    note = note_of(train)
    facts = ["719", "only noticed it", "Restart", f"watchdog is {watchdog}", "No cure is certain", "update the NVIDIA"]
    places = [note.index(fact) for fact in [*facts, "cudnn.enabled", "CUDA_LAUNCH_BLOCKING", "TdrDelay"]]
    assert places == sorted(places)


@pytest.mark.gpu
def test_launch_blocking_moves_the_error_to_its_own_line():
    gpuguard.install(checks=(), launch_blocking=True)
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")]


@pytest.mark.gpu
def test_launch_blocking_warns_when_it_is_too_late():
    torch.zeros(1, device="cuda")
    with caught_warnings() as texts:
        gpuguard.install(launch_blocking=True)
    assert ["too late" in text for text in texts] == [True]
    assert "CUDA_LAUNCH_BLOCKING" not in os.environ
    assert gpuguard.status().guards["launch_blocking"].state == "failed"


def test_launch_blocking_is_undone():
    with gpuguard.guard(launch_blocking=True):
        assert os.environ["CUDA_LAUNCH_BLOCKING"] == "1"
    assert "CUDA_LAUNCH_BLOCKING" not in os.environ


@pytest.mark.parametrize(
    ("line", "arguments", "words"),
    [("CUDA_LAUNCH_BLOCKING = 1", [], "a Python variable"), ("pass", ["CUDA_LAUNCH_BLOCKING=1"], "an argument")],
)
def test_both_ways_to_misplace_the_variable_are_recognised(tmp_path, line, arguments, words):
    stderr = run(sys.executable, script(tmp_path, INSTALL, line, RAISE), *arguments, status=1).stderr
    assert f"CUDA_LAUNCH_BLOCKING is {words}" in flat(stderr)
