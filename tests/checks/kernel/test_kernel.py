"""The shipped PTX against the reference, and what happens when it cannot be used."""

import importlib.util
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import SABOTAGE, caught_warnings, require, run, sabotaged
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._checks import roles
from gpuguard._cuda import launcher

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@st.composite
def operands(draw):
    dtype = draw(st.sampled_from(INTEGERS + FLOATS))
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        low, high, ignored = 0, draw(st.sampled_from([1, info.max, math.inf])), None
        edges = [-0.0, 1, 1 + info.eps, info.max, info.tiny * info.eps, -info.tiny * info.eps, math.inf, -math.inf]
        edges += [math.nan, -math.nan]
    else:
        info = torch.iinfo(dtype)
        high = draw(st.sampled_from([-1, 0, 9, 200, 2**40, 2**63 - 1]))
        low, ignored = draw(st.sampled_from([0, -high - 1])), draw(st.sampled_from([None, -100, 255, 0]))
        edges = [info.min, info.max, low - 1, low, high, high + 1, -100, 156, 255, 2**32]
        edges = [edge for edge in edges if info.min <= edge <= info.max]
    shape = draw(st.lists(st.integers(0, 4), max_size=4) | st.sampled_from([[129], [1030], [3, 700]]))
    values = torch.zeros(shape, dtype=dtype)
    for _ in range(draw(st.integers(0, 2)) if values.numel() else 0):
        place = draw(st.sampled_from([0, -1]) | st.integers(0, values.numel() - 1))
        values.view(-1)[place] = draw(st.sampled_from(edges))
    tensor = values.cuda().permute(draw(st.permutations(range(len(shape)))))
    if shape:
        tensor = tensor[draw(st.sampled_from([slice(None), slice(1, None), slice(None, None, 2)]))]
    if draw(st.booleans()):
        tensor = tensor.expand(draw(st.integers(0, 3)), *tensor.shape)
    return roles.INDEX, tensor, low, high, ignored


def bad_positions(operand):
    """In plain Python, so that the reference is tested too."""
    _, tensor, low, high, ignored = operand
    bad = [not low <= value <= high and value != ignored for value in tensor.cpu().reshape(-1).tolist()]
    return [tuple(position) for position in torch.tensor(bad).reshape(tensor.shape).nonzero().tolist()]


@pytest.mark.gpu
def test_the_kernel_and_the_reference_agree_with_plain_python():
    from gpuguard._torch import fused, reference

    verdicts = set()

    @settings(max_examples=250)
    @given(st.lists(operands(), min_size=1, max_size=3))
    def check(drawn):
        positions = [bad_positions(operand) for operand in drawn]
        verdicts.add(verdict := fused.screen(drawn, 0))
        assert verdict == ("suspect" if any(positions) else "pass")
        for operand, bad in zip(drawn, positions, strict=True):
            found = reference.examine(operand)
            assert reference.is_clean(operand) == (not bad)
            assert (found and (found[1], found[2].bad_count)) == ((bad[0], len(bad)) if bad else None)

    check()
    assert verdicts == {"pass", "suspect"}


@pytest.mark.gpu
def test_a_recorded_finding_is_a_real_bad_value_at_its_position():
    from gpuguard import _cuda
    from gpuguard._torch import fused

    loaded = _cuda.load(0, 0)
    mailbox = loaded.mailboxes[True]

    @settings(max_examples=150)
    @given(operands().filter(lambda operand: operand[1].numel()))
    def check(operand):
        mailbox.clear(0)
        loaded.launch(0, fused._regions([operand], 0), mailbox, 5)
        torch.cuda.synchronize()
        found, bad = mailbox.read(), bad_positions(operand)
        assert bool(found) == bool(bad)
        if found:
            assert found.position in bad
            assert (found.token, found.shape, found.low, found.high) == (5, operand[1].shape, *operand[2:4])
            assert str(found.value) == str(operand[1][found.position].item())

    check()


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_ptxas_accepts_it_without_spilling(architecture, tmp_path):
    folders = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", ())
    ptxas = next((path for folder in folders for path in Path(folder).glob("cuda_nvcc/bin/ptxas")), None)
    require(ptxas, "needs nvidia-cuda-nvcc-cu12")
    report = run(ptxas, "-v", f"-arch=sm_{architecture}", launcher.PTX, "-o", tmp_path / "check.cubin").stderr
    assert "0 bytes stack frame, 0 bytes spill stores" in report


def loss(last):
    return F.cross_entropy(torch.zeros(2, 3, device="cuda"), torch.tensor([0, last], device="cuda"))


def assert_torch_takes_over(reason):
    with caught_warnings() as texts:
        loss(2)
        with pytest.raises(OutOfRangeError, match="still usable"):
            loss(3)
        loss(2)
    status = gpuguard.status().guards["kernel"]
    assert (status.state, len(texts)) == ("failed", 1)
    assert reason in status.reason
    assert reason in texts[0]


@pytest.mark.simulator
@pytest.mark.parametrize("mode", ["strict", "record"])
@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuModuleGetFunction", "cuMemHostAlloc", "cuLaunchKernel"])
def test_when_the_driver_refuses_torch_takes_over(call, mode):
    from simulator import controls

    gpuguard.install(mode=mode)
    controls.fail_next(call, 221)
    assert_torch_takes_over(call)


@pytest.mark.gpu
@pytest.mark.parametrize("sabotage", SABOTAGE)
def test_when_the_known_answer_test_fails_torch_takes_over(sabotage, tmp_path):
    launcher.PTX = sabotaged(launcher.PTX, sabotage, tmp_path)
    gpuguard.install()
    assert_torch_takes_over("did not run" if sabotage == "never says ran" else "known-answer test")


@pytest.mark.gpu
def test_a_false_alarm_cannot_stop_a_good_job():
    from gpuguard._torch import fused

    gpuguard.install()
    loss(2)
    describe = fused._describe
    fused._describe = lambda dtype, shape, strides, low, high, *rest: describe(dtype, shape, strides, low, 0, *rest)
    assert_torch_takes_over("torch finds none")


@pytest.mark.gpu
def test_a_missing_private_name_leaves_the_check_to_torch():
    from gpuguard._torch import private

    private._NAMES["raw_stream"] = "_C:_renamed"  # the simulator itself needs the real one
    gpuguard.install()
    assert_torch_takes_over("_renamed")
