"""tolerate=N: bad targets are ignored with a warning, N times."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from helpers import caught_warnings, flat, mends, python
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gpuguard
from gpuguard import OutOfRangeError

everywhere = pytest.mark.parametrize("mode", ["strict", "deferred"])


def step(device, targets, wrap=lambda loss, x: loss(x), **options):
    """The loss and its gradient."""
    target = torch.as_tensor(targets, device=device)
    shape = (target.shape[0], 3, *target.shape[1:])
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    loss = wrap(lambda x: F.cross_entropy(x, target, **options).sum(), x)
    loss.backward()
    assert torch.equal(target.cpu(), torch.as_tensor(targets))
    return loss.item(), x.grad.tolist()


@everywhere
@mends
def test_the_gradients_are_those_with_the_targets_ignored(device, mode):
    gpuguard.install(mode=mode, tolerate=1000)

    @settings(max_examples=25)
    @given(
        st.lists(st.sampled_from([0, 1, 2, 3, -1, -100, 255, 2**40]), min_size=3, max_size=3),
        st.sampled_from([(4,), (2, 2), (1, 2, 2)]),
        st.sampled_from([-100, 255, 0]),
        st.sampled_from(["mean", "none"]),
        st.sampled_from([0.0, 0.1]),
        st.sampled_from([None, [1.0, 2.0, 4.0]]),
    )
    def check(values, shape, ignored, reduction, smoothing, weight):
        targets = torch.tensor([1, *values]).view(shape)
        bad = ((targets < 0) | (targets > 2)) & (targets != ignored)
        options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        options["weight"] = weight and torch.tensor(weight, device=device)
        with caught_warnings() as texts:
            assert step(device, targets, **options) == step(device, targets.masked_fill(bad, ignored), **options)
        assert len(texts) == bad.any()

    check()


@everywhere
@mends
def test_each_warning_is_numbered_and_whole_and_then_it_raises(device, mode):
    gpuguard.install(mode=mode, tolerate=2)
    with caught_warnings() as texts:
        for targets in ([0, 7], [0, 1], [0, 7]):
            step(device, targets)
    for number, text in enumerate(texts, 1):
        assert text.startswith(f"gpuguard tolerated bad targets ({number} of 2): cross_entropy got target 7")
        assert "1 of 2 values is bad: target[1]" in text
        assert "test_tolerate.py" in text
    assert len(texts) == 2
    assert "tolerated 2 of 2" in gpuguard.status().guards["checks"].reason
    with pytest.raises(OutOfRangeError, match="limit of tolerate=2 is used up"):
        step(device, [0, 7])
    step(device, [0, 1])


@everywhere
@mends
def test_a_recomputation_is_mended_and_not_counted(device, mode):
    def checkpointed(reentrant, inner=lambda loss, x: loss(x)):
        return lambda loss, x: checkpoint(inner, loss, x, use_reentrant=reentrant)

    expected = step(device, [0, -100])
    gpuguard.install(mode=mode, tolerate=3)
    for wrap in (checkpointed(True), checkpointed(False), checkpointed(True, checkpointed(True))):
        with caught_warnings() as texts:
            assert step(device, [0, 7], wrap) == expected
        assert sum("tolerated bad targets" in text for text in texts) == 1


@everywhere
@mends
def test_a_recomputation_matches_its_first_run_under_a_mode_that_starts_in_backward(device, mode):
    def gradient(labels, dtype=torch.int64, forward=contextlib.nullcontext):
        x = torch.zeros(2, 3, device=device, requires_grad=True)
        with forward():
            loss = checkpoint(F.cross_entropy, x, torch.tensor(labels, dtype=dtype).to(device), use_reentrant=False)
        with FlopCounterMode(display=False):
            loss.backward()
        return x.grad.tolist()

    clean, ignored = gradient([0, 2]), gradient([0, -100])
    gpuguard.install(mode=mode, tolerate=1)
    with caught_warnings():
        assert gradient([0, 7]) == ignored
    assert gradient([0, 2], torch.uint8) == clean  # its deferred copy is wider
    assert gradient([0, 2], torch.uint8, lambda: FlopCounterMode(display=False)) == clean


@everywhere
@mends
def test_a_transform_that_has_saved_the_original_gets_no_copy(device, mode):
    x, bad = torch.zeros(2, 3, 1, 2, device=device), torch.tensor([[[1, 3]], [[1, 1]]], device=device)
    gpuguard.install(mode=mode, tolerate=5)
    for loss, why in (
        (lambda x: F.cross_entropy(x, bad, reduction="none").sum(), "torch.func"),
        (lambda x: F.nll_loss(x[:, :, 0, 0], bad[0, 0]), "torch.func"),
        (lambda x: F.embedding(bad, x.flatten(1)).sum(), "a real row"),
    ):
        for transform in (torch.func.grad, lambda f: torch.func.grad(lambda x: torch.func.grad(f)(x).sum())):
            with pytest.raises(OutOfRangeError) as caught:
                transform(loss)(x)
            assert why in flat(caught.value).partition("It was not tolerated, because")[2]
    with caught_warnings() as texts:
        step(device, [0, 7])
    assert "(1 of 5)" in texts[0]


@everywhere
def test_where_it_still_raises_it_says_why(device, mode):
    def ids():
        F.embedding(torch.tensor([5], device=device), x).sum().backward()

    def metric():
        with torch.no_grad():
            F.cross_entropy(x, torch.tensor([0, 7], device=device))

    class Custom(torch.autograd.Function):  # as compiled code runs, too
        @staticmethod
        def forward(ctx, x):
            return F.cross_entropy(x, torch.tensor([0, 7], device=device))

    x = torch.zeros(2, 3, device=device, requires_grad=True)
    gpuguard.install(mode=mode, tolerate=5)
    for action, why in (
        (ids, "would train a real row"),
        (metric, "a metric would change in silence"),
        (torch.inference_mode()(metric), "a metric would change in silence"),
        (lambda: Custom.apply(x), "custom autograd functions"),
        (lambda: step(device, [7, -100]), "no valid target is left"),
        (lambda: F.multi_margin_loss(x, torch.tensor([0, 7], device=device)), "only the class targets"),
    ):
        with pytest.raises(OutOfRangeError) as caught:
            action()
        assert why in flat(caught.value).partition("It was not tolerated, because")[2]
    assert "tolerated 0 of 5" in gpuguard.status().guards["checks"].reason


@everywhere
@mends
def test_uint8_targets(device, mode):
    expected = step(device, [1, -100])
    gpuguard.install(mode=mode, tolerate=1)
    with caught_warnings():
        assert step(device, torch.tensor([1, 200], dtype=torch.uint8)) == expected


@mends
def test_the_warning_is_printed_and_never_raised_even_when_warnings_are_errors():
    program = """
        import warnings; warnings.simplefilter("error", __import__("gpuguard").GuardWarning)
        import gpuguard.auto, torch
        for _ in range(2):
            torch.nn.functional.cross_entropy(torch.zeros(2, 3, requires_grad=True), torch.tensor([0, 7])).backward()
    """
    stderr = python(program, env={"GPUGUARD_TOLERATE": 2}).stderr
    assert "(1 of 2)" in stderr
    assert "(2 of 2)" in stderr


@mends
def test_a_scope_tolerates_nothing_unless_it_says_so(monkeypatch):
    monkeypatch.setenv("GPUGUARD_TOLERATE", "9")
    gpuguard.install()
    with gpuguard.guard(), pytest.raises(OutOfRangeError):
        step("cpu", [0, 7])
    with gpuguard.guard(tolerate=1), caught_warnings() as texts:
        step("cpu", [0, 7])
    assert len(texts) == 1


@pytest.mark.parametrize("value", [-1, 1.5, 2.0, True, "some", None])
def test_a_bad_value_is_refused(value):
    with pytest.raises(ValueError, match="a whole number, 0 or more"):
        gpuguard.install(tolerate=value)


def test_record_mode_refuses_it():
    with pytest.raises(ValueError, match="Use mode='deferred'"):
        gpuguard.install(mode="record", tolerate=1)
    assert gpuguard.status().guards["checks"].state == "off"
