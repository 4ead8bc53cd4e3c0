"""Each guarded operator refuses bad values with the right facts, and lets legal ones through."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import BAD, DEFAULT_GROUPS, LEGAL, OTHER_GROUPS, evaluate
from hypothesis import given
from hypothesis import strategies as st

import gpuguard
from gpuguard import OutOfRangeError

by_code = pytest.mark.parametrize("case", BAD, ids=lambda case: case.code)


def stock_error(code):
    try:
        evaluate(code, "cpu")
    except (IndexError, RuntimeError, ValueError) as error:
        return error
    return None


@by_code
def test_a_bad_value_is_refused_and_named(case, device):
    if case.op == "one_hot" and device == "cpu":  # it fails before any operator, and keeps torch's error
        with gpuguard.guard(), pytest.raises(RuntimeError, match="Class values must be"):
            evaluate(case.code, device)
        return
    gpuguard.install(**{} if case in DEFAULT_GROUPS else {"checks": "all"})
    with pytest.raises(OutOfRangeError) as caught:
        evaluate(case.code, device)
    error, text = caught.value, str(caught.value)
    assert (error.op, error.position) == (case.op, case.position)
    assert error.value == pytest.approx(case.value, nan_ok=True)
    assert case.hint is None or case.hint in error.hint
    assert len(text.splitlines()) < 20
    assert "CUDA error" not in text
    assert ("CUDA is still usable" in text) == (device == "cuda")
    assert torch.ones(2, device=device).sum().item() == 2


@by_code
def test_on_the_cpu_it_is_an_index_error_only_where_torchs_was(case):
    stock = stock_error(case.code)
    with gpuguard.guard():
        guarded = stock_error(case.code)
    assert isinstance(guarded, IndexError) == isinstance(stock, IndexError)


@pytest.mark.simulator
@pytest.mark.parametrize("case", [case for case in BAD if case.asserts], ids=lambda case: case.code)
def test_without_gpuguard_the_context_dies(case):
    with pytest.raises(RuntimeError, match="device-side assert"):
        evaluate(case.code, "cuda")
        torch.cuda.synchronize()


@pytest.mark.parametrize("code", LEGAL)
def test_legal_input_gives_the_same_result(code, device):
    torch.manual_seed(0)
    expected = evaluate(code, device)
    torch.manual_seed(0)
    with gpuguard.guard():
        torch.testing.assert_close(evaluate(code, device), expected, rtol=0, atol=0, equal_nan=True)


def test_groups_that_are_off_keep_torchs_error():
    gpuguard.install()
    assert not any(isinstance(stock_error(case.code), OutOfRangeError) for case in OTHER_GROUPS)


@pytest.mark.parametrize(
    "code",
    [
        "F.cross_entropy(Z(3,4), T([0,1]))",
        "F.cross_entropy(Z(2,4), T([0,9], dtype=torch.int32))",
        "F.embedding(T([0.5]), Z(4,2))",
        "Z(3).gather(5, T([0]))",
    ],
)
def test_other_mistakes_keep_torchs_error(code):
    stock = stock_error(code)
    with gpuguard.guard():
        guarded = stock_error(code)
    assert (type(guarded), str(guarded)) == (type(stock), str(stock))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy(device, chunked, reduction):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2) if chunked else None
    input, weight = torch.randn(4, 3, device=device), torch.randn(5, 3, device=device)

    def loss(*targets):
        target = torch.tensor(targets, device=device)
        return F.linear_cross_entropy(input, weight, target, reduction=reduction, options=options)

    expected = loss(0, 4, -100, 1)
    gpuguard.install()
    assert torch.equal(loss(0, 4, -100, 1), expected)
    with pytest.raises(OutOfRangeError) as caught:
        loss(0, 4, -100, 5)
    assert (caught.value.op, caught.value.value, caught.value.position) == ("linear_cross_entropy", 5, (3,))


def test_position_and_count_are_those_of_the_tensor_as_passed(device):
    gpuguard.install()

    @given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.sampled_from(["mean", "none"]), st.data())
    def check(shape, reduction, data):
        size = math.prod(shape)
        values = data.draw(st.lists(st.sampled_from([0, 2, -100, 3, -1, 2**40]), min_size=size, max_size=size))
        target = torch.tensor(values).reshape(shape[::-1]).permute(*reversed(range(len(shape))))
        bad = ((target < 0) & (target != -100) | (target > 2)).nonzero().tolist()
        logits = torch.zeros(shape[0], 3, *shape[1:], device=device)
        try:
            F.cross_entropy(logits, target.to(device), reduction=reduction)
        except OutOfRangeError as error:
            assert (error.position, error.count) == (tuple(bad[0]), len(bad))
            assert error.value == target[error.position]
        else:
            assert not bad

    check()
