"""Calls that take another path through torch or CUDA: deterministic algorithms, vmap, and a context of one's own."""

import pytest
import torch
import torch.nn.functional as F
from helpers import notes

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._wiring.guards import shared_state

pytestmark = pytest.mark.gpu


def T(values, **options):
    return torch.tensor(values, device="cuda", **options)


# Each call, and whether deterministic mode lets it wrap a negative index for floats and for integers.
WRITES = {
    "scatter_": (lambda x, i, s: x.scatter_(0, i, s), True, True),
    "scatter, out=": (lambda x, i, s: torch.scatter(x, 0, i, s, out=x.clone()), True, True),
    "scatter_, a scalar": (lambda x, i, s: x.scatter_(0, i, 2), False, False),
    "scatter_add": (lambda x, i, s: x.scatter_add(0, i, s), True, False),
    "sum": (lambda x, i, s: x.scatter_reduce_(0, i, s, "sum"), True, False),
    "mean": (lambda x, i, s: x.scatter_reduce(0, i, s, "mean"), True, False),
    "amax": (lambda x, i, s: x.scatter_reduce(0, i, s, "amax"), False, False),
    "without self": (lambda x, i, s: x.scatter_reduce(0, i, s, "sum", include_self=False), False, False),
    "index_add_": (lambda x, i, s: x.index_add_(0, i, s), True, True),
    "index_copy": (lambda x, i, s: x.index_copy(0, i, s), True, True),
    "gather": (lambda x, i, s: x.gather(0, i), False, False),
}


def test_deterministic_mode_allows_a_negative_index_exactly_where_cuda_wraps_it():
    def outcome(write, dtype, index):
        try:
            return write(T([0, 0, 0, 0], dtype=dtype), T([0, index]), T([2, 4], dtype=dtype)).tolist()
        except OutOfRangeError:
            return None

    gpuguard.install(checks="all")
    for name, (write, *wraps_by_dtype) in WRITES.items():
        for dtype, wraps in zip((torch.float32, torch.int64), wraps_by_dtype, strict=True):
            expected = outcome(write, dtype, 3)
            for deterministic in (True, False, True):  # The same line must follow the switch.
                torch.use_deterministic_algorithms(deterministic)
                assert outcome(write, dtype, -1) == (expected if deterministic and wraps else None), name
                assert outcome(write, dtype, -5) is outcome(write, dtype, 4) is None


def test_record_mode_reports_nothing_for_an_index_that_wraps(capfd):
    with gpuguard.guard(mode="record"):
        for index, deterministic in ((3, False), (-1, True)):
            torch.use_deterministic_algorithms(deterministic)
            assert T([0.0] * 4).scatter_add_(0, T([index]), T([2.0])).tolist() == [0, 0, 0, 2]
    assert gpuguard._session.session.shared(shared_state).async_findings.notes_for_error(False) == []
    assert capfd.readouterr().err == ""


@pytest.mark.simulator
def test_torchs_own_host_code_wraps_there():
    from simulator import aten

    torch.use_deterministic_algorithms(True)
    assert aten.call_real("aten::scatter_add_", T([0.0] * 3), 0, T([-1]), T([2.0])).tolist() == [0, 0, 2]


def one_loss(logits, label):
    return F.cross_entropy(logits[None], label[None])


TRANSFORMS = {
    "vmap": lambda labels: torch.vmap(one_loss)(torch.ones(4, 5, device="cuda"), labels),
    "per-sample gradients": lambda labels: torch.vmap(torch.func.grad(one_loss))(torch.ones(4, 5).cuda(), labels),
    "shared labels": lambda labels: torch.vmap(F.cross_entropy, (0, None))(torch.ones(2, 4, 5).cuda(), labels),
    "nested": lambda labels: torch.vmap(torch.vmap(one_loss), 1)(torch.ones(2, 2, 5).cuda(), labels.view(2, 2)),
    "spatial": lambda labels: torch.vmap(one_loss)(torch.ones(2, 5, 1, 2).cuda(), labels.view(2, 1, 2)),
}


@pytest.mark.parametrize("settings", [{}, {"mode": "deferred"}, {"checks": "losses"}, {"kernel": "torch"}], ids=str)
def test_a_bad_label_under_vmap_raises_and_the_context_survives(settings, monkeypatch):
    from gpuguard._checks import policy

    monkeypatch.setattr(policy, "SYNC_CALLS_PER_SITE", 1)  # gather is watched, and would be strict at first.
    good, bad = T([0, 1, -100, 2]), T([0, 1, 38, 2])
    expected = {name: transform(good) for name, transform in TRANSFORMS.items()}
    gpuguard.install(**settings)
    for name, transform in TRANSFORMS.items():
        for _ in range(3):
            torch.testing.assert_close(transform(good), expected[name], rtol=0, atol=0, equal_nan=True)
        with pytest.raises(OutOfRangeError, match="cross_entropy got target 38, but the input has 5 classes"):
            transform(bad)
    torch.cuda.synchronize()


def test_record_mode_names_a_bad_label_under_vmap():
    with pytest.raises(RuntimeError, match="device-side assert") as caught, gpuguard.guard(mode="record"):
        TRANSFORMS["per-sample gradients"](T([0, 1, 38, 2])).tolist()
    assert "cross_entropy got target 38" in notes(caught.value)[0]


@pytest.mark.simulator
@pytest.mark.parametrize("kernel_is_loaded", [True, False])
@pytest.mark.parametrize("mode", ["strict", "deferred", "record"])
def test_under_a_context_that_is_not_the_primary_one_plain_torch_checks(mode, kernel_is_loaded):
    from simulator import controls

    def step(label):
        F.cross_entropy(logits, T([0, label])).backward()

    logits = torch.zeros(2, 3, device="cuda", requires_grad=True)
    gpuguard.install(mode=mode)
    if kernel_is_loaded:
        step(1)
    with controls.own_context(), controls.count() as inside:
        step(1)
        with pytest.raises(OutOfRangeError, match="got target 7"):
            step(7)
        with pytest.raises(OutOfRangeError, match="got target 7"):
            gpuguard.check_targets(T([7]), 3)
    with controls.count() as afterwards:
        step(1)
    assert inside.driver_launches == 0 < afterwards.driver_launches
    assert gpuguard.status().guards["kernel"].state == "active"
