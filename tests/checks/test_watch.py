"""The groups in `watch`: strict at a line's first calls, and recorded after that."""

import os
import re

import pytest
import torch
import torch.nn.functional as F
from cases import OTHER_GROUPS, evaluate
from helpers import ROOT, notes

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._checks.policy import SYNC_CALLS_PER_SITE
from gpuguard._torch import torch_frames

pytestmark = pytest.mark.gpu

BY_DEFAULT = r"\)\.(gather|scatter)|multinomial|bernoulli|poisson"


def T(values):
    return torch.tensor(values, device="cuda")


def pick(index):
    return torch.gather(pick.table, 0, index)


@pytest.fixture
def ready():
    def prepare(**settings):
        gpuguard.install(**settings)
        pick.table = T([1.0, 2.0])
        return T([0, 1]), T([0, 7])

    return prepare


def is_hooked(operator):
    return "BackendSelect:" in torch._C._dispatch_dump(f"aten::{operator}")


def late_note(action):
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        action()
        torch.cuda.synchronize()
    gpuguard._session.session.annotate(caught.value)
    return notes(caught.value)[0]


@pytest.mark.parametrize("watch", [{}, {"watch": "all"}], ids=["bare", "all"])
def test_a_mistake_in_the_first_calls_raises_and_the_context_survives(watch):
    gpuguard.install(**watch)
    cases = [case for case in OTHER_GROUPS if watch or re.search(BY_DEFAULT, case.code)]
    for case in cases:
        with pytest.raises(OutOfRangeError, match="still usable") as caught:
            evaluate(case.code, "cuda")
        assert (caught.value.op, caught.value.position) == (case.op, case.position)
    assert len(cases) > 12


def test_subscripts_and_index_operators_have_no_hook_that_cpu_tensors_reach(ready):
    ready()
    assert is_hooked("gather")
    assert not any(map(is_hooked, ["index.Tensor", "index_put_", "index_select", "index_add_", "gather.out"]))


def test_naming_the_checks_watches_nothing_unless_asked(ready):
    ready(checks="losses")
    assert not is_hooked("gather")
    ready(checks="losses", watch="gather")
    assert is_hooked("gather")


def test_indexing_still_includes_gather():
    with gpuguard.guard(checks="indexing"), pytest.raises(OutOfRangeError):
        torch.zeros(2).gather(0, torch.tensor([2]))


@pytest.mark.simulator
def test_in_steady_state_a_call_is_one_launch_and_no_wait(ready):
    from simulator import controls

    good, bad = ready()
    torch.gather(pick.table, 0, good)  # loads the kernel
    with controls.count() as first:
        for _ in range(SYNC_CALLS_PER_SITE):
            pick(good)
    with controls.count() as later:
        for _ in range(10):
            pick(good)
    assert (first.waits, later.waits, later.driver_launches) == (SYNC_CALLS_PER_SITE, 0, 10)
    with pytest.raises(OutOfRangeError):  # another line has its own count
        torch.gather(pick.table, 0, bad)
    note = late_note(lambda: pick(bad))
    assert "gather got index 7" in note
    assert f"test_watch.py:{pick.__code__.co_firstlineno + 1} in pick" in note


@pytest.mark.simulator
@pytest.mark.parametrize("reason", ["record", "deferred", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_it_adds_no_wait_where_the_program_has_chosen_none(ready, reason):
    from simulator import controls

    os.environ.update({reason: "2"} if reason.isupper() else {})
    good, bad = ready(**{} if reason.isupper() else {"mode": reason})
    pick(good)
    with controls.count() as counted:
        pick(good)
    assert counted.waits == 0
    assert "gather got index 7" in late_note(lambda: pick(bad))


@pytest.mark.simulator
def test_what_cannot_be_recorded_goes_unchecked_once_the_waits_are_used_up(ready):
    from simulator import controls

    good, _ = ready(kernel="torch")
    for _ in range(SYNC_CALLS_PER_SITE):
        pick(good)
    with controls.count() as counted:
        pick(good)
    assert (counted.waits, counted.aten_ops) == (0, 1)
    assert "then unchecked" in gpuguard.status().guards["watch"].reason


def test_cpu_tensors_keep_torchs_own_error(ready):
    ready()
    with pytest.raises(RuntimeError, match="out of bounds") as caught:
        torch.zeros(2).gather(0, torch.tensor([2]))
    assert not isinstance(caught.value, OutOfRangeError)


def test_nothing_is_hooked_before_cuda_starts_or_in_a_forked_child(ready):
    gpuguard.install()
    assert not is_hooked("gather")
    assert gpuguard.status().guards["watch"].state == "waiting"
    ready()
    assert gpuguard.status().guards["watch"].state == "active"
    if (child := os.fork()) == 0:
        os._exit(is_hooked("gather"))
    assert os.waitpid(child, 0)[1] == 0
    gpuguard.uninstall()
    assert not is_hooked("gather")


@pytest.mark.faults
def test_if_it_cannot_start_the_checks_still_do(monkeypatch):
    from gpuguard._checks import eager_guards

    gpuguard.install()
    monkeypatch.setattr(eager_guards, "operators_in", None)
    pick.table, bad = T([1.0, 2.0]), T([0, 7])
    assert gpuguard.status().guards["watch"].state == "failed"
    with pytest.raises(OutOfRangeError):
        torch.nn.functional.embedding(bad, pick.table[:, None])


@pytest.mark.parametrize(
    ("call", "op"),
    [
        ("F.one_hot(bad, 3)", "one_hot"),
        ("one_hot(\n    bad.clone(),\n    num_classes=3,\n).float()", "one_hot"),
        ("zeros.scatter_(-1, good[:, None], 1) + F.one_hot(bad, 3)", "one_hot"),
        ("F.one_hot(good, 3).scatter_(-1, bad[:, None], 1)", "scatter_"),
        ("(F.one_hot(good, 3)\n    .scatter_(-1, bad[:, None], 1))", "scatter_"),
        ("put(-1, bad[:, None] + F.one_hot(good, 3)[:, 2:], 1)", "scatter_"),
        ("[one_hot][0](bad, 3)", "scatter_"),
    ],
)
def test_one_hot_is_named_only_where_that_is_the_call(call, op):
    zeros = T([[0, 0, 0]] * 2)
    names = {"F": F, "one_hot": F.one_hot, "zeros": zeros, "put": zeros.scatter_, "good": T([0, 1]), "bad": T([0, 5])}
    gpuguard.install()
    with pytest.raises(OutOfRangeError) as caught:
        eval(call, names)
    assert (caught.value.op, caught.value.value) == (op, 5)


@pytest.mark.parametrize("row", [(), (1,), (8,), (8, 4)], ids=str)
def test_an_index_add_that_cuda_turns_into_a_scatter_keeps_its_name_and_position(row, monkeypatch):
    # The simulator calls CUDA's host code from Python. A card has no such frames between that code and the user's.
    simulator = str(ROOT / "tests" / "simulator")
    monkeypatch.setattr(torch_frames, "FX_GENERATED", (torch_frames.FX_GENERATED, simulator))
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14):
        pytest.skip("index_add may have a kernel of its own")
    table, source = torch.zeros(3, *row, device="cuda"), torch.ones(2, *row, device="cuda")
    gpuguard.install()
    for op in ("index_add", "index_add_"):
        with pytest.raises(OutOfRangeError) as caught:
            eval(f"table.{op}(0, index, source)", {"table": table, "index": T([0, 5]), "source": source})
        assert (caught.value.op, caught.value.position, caught.value.count) == (op, (1,), 1)
