"""A repeated call takes a shortcut, which must never change what is found."""

import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import notes
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._checks import launch_cache, rules
from gpuguard._session import session
from gpuguard._wiring.guards import kernel_guard, shared_state

pytestmark = pytest.mark.gpu

VIEWS = [lambda t: t[:4], lambda t: t[::2], lambda t: t[:1].expand(4), lambda t: t[4:]]
CALLS = [
    lambda t, size, option: F.cross_entropy(t.new_zeros(4, size).float(), t.long(), ignore_index=option),
    lambda t, size, option: F.embedding(t, t.new_zeros(size, 2).float()),
    lambda t, size, option: F.embedding_bag(t, t.new_zeros(size, 2).float(), t.new_tensor([0, option])),
    lambda t, size, option: t.new_zeros(2, 3).gather(size - 2, t.long()[:2, None]),
]


@pytest.mark.parametrize("mode", ["strict", "deferred"])
def test_whatever_varies_between_a_lines_calls_the_result_is_right(mode):
    gpuguard.install(mode=mode, checks="losses,embeddings" + ",gather" * (mode == "strict"))
    leaf = torch.zeros((), device="cuda", requires_grad=True)

    @settings(max_examples=120)
    @given(
        st.sampled_from(CALLS if mode == "strict" else CALLS[:3]),
        st.lists(st.sampled_from([0, 1, 1, 1, 2, 3]), min_size=8, max_size=8),
        st.sampled_from(VIEWS),
        st.sampled_from([torch.int64, torch.int32]),
        st.sampled_from([2, 3]),
        st.sampled_from([2, 3]),
    )
    def check(call, values, view, dtype, size, option):
        tensor = view(torch.tensor(values, dtype=dtype, device="cuda"))
        ignored = option if call is CALLS[0] else None
        bad = [value for value in tensor.tolist()[: 2 if call is CALLS[3] else 4] if value >= size and value != ignored]
        try:
            call(tensor, size, option)
            leaf.backward()
        except OutOfRangeError as error:
            assert [error.value] == bad[:1]
        else:
            assert not bad

    check()


def look_up(ids, table):
    return F.embedding(ids, table)


@pytest.mark.parametrize("mode", ["strict", "record", "deferred"])
def test_a_repeated_call_reads_no_rule_and_is_still_counted_and_checked(mode, monkeypatch):
    table, ids = torch.eye(2, device="cuda", requires_grad=True), torch.tensor([0, 1], device="cuda")
    with pytest.raises(RuntimeError) as caught, gpuguard.guard(mode=mode):
        look_up(ids, table)
        with monkeypatch.context() as patch:
            patch.setattr(rules.Rule, "ranges", None)
            for _ in range(3):
                look_up(ids.clone(), table)
        assert [
            site.calls for site in session.shared(shared_state).sites.by_key.values() if site.call.op == "embedding"
        ] == [4]
        look_up(ids + 1, table).sum().item()
    assert "embedding got id 2" in "".join([str(caught.value), *notes(caught.value)])


def test_a_recorded_volume_keeps_its_own_shape():
    def loss(*shape, last=0):
        target = torch.zeros(1, *shape, dtype=torch.int64)
        target.view(-1)[-1] = last
        F.cross_entropy(torch.zeros(1, 2, *shape, device="cuda"), target.cuda()).item()

    with pytest.raises(RuntimeError) as caught, gpuguard.guard(mode="record"):
        loss(1, 2, 3)
        loss(1, 3, 2, last=7)
    assert "target[0, 0, 2, 1]" in notes(caught.value)[0]


@pytest.mark.simulator
@pytest.mark.parametrize("mode", ["strict", "record", "deferred"])
def test_a_repeated_call_may_come_from_another_context(mode):
    def work():
        results.append(look_up(ids, table).tolist())

    table, ids, results = torch.eye(2, device="cuda"), torch.tensor([1], device="cuda"), []
    gpuguard.install(mode=mode)
    work()
    (thread := threading.Thread(target=work)).start()
    thread.join()
    with torch.cuda.device(1):
        work()
    assert results == [[[0, 1]]] * 3
    assert gpuguard.status().guards["kernel"].state == "active"


def test_the_states_of_dropped_launches_are_used_again(monkeypatch):
    monkeypatch.setattr(launch_cache, "_MAX_LAUNCHES", 4)
    table, ids = torch.eye(2, device="cuda"), torch.zeros(100, dtype=torch.int64, device="cuda")
    for length in range(1, 100):
        if length % 10 == 1:
            gpuguard.install()
        look_up(ids[:length], table)
    gpuguard.uninstall()
    assert len(session.shared(kernel_guard).launchers[0].free_states) == 64
