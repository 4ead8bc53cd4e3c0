"""The shipped PTX against the reference, and what happens when it cannot be used."""

import importlib.util
import math
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import SABOTAGE, caught_warnings, require, run, sabotaged
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._checks import checker, reference
from gpuguard._checks.call import RangeCheck
from gpuguard._findings import kinds
from gpuguard._findings.out_of_range import CallInfo
from gpuguard._kernel import launcher
from gpuguard._session import session
from gpuguard._wiring.guards import kernel_guard

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@st.composite
def bounds(draw, dtypes=INTEGERS + FLOATS):
    dtype = draw(st.sampled_from(dtypes))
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
    return RangeCheck(kinds.INDEX, tensor, low, high, ignored)


def bad_positions(bound):
    """In plain Python, so that the reference is tested too."""
    values = bound.array.cpu().reshape(-1).tolist()
    bad = [not bound.low <= value <= bound.high and value != bound.ignored for value in values]
    return [tuple(position) for position in torch.tensor(bad).reshape(bound.array.shape).nonzero().tolist()]


def result_of(*drawn, copies=()):
    packed = checker.operands_of(drawn, 0, copy_dtypes=[copy.dtype for copy in copies])
    if copies and packed:
        packed = [(address, copy.data_ptr(), facts) for (address, _, facts), copy in zip(packed, copies, strict=True)]
    return session.shared(kernel_guard).load(0).check(0, packed) if packed else None


@pytest.mark.gpu
def test_the_kernel_and_the_reference_agree_with_plain_python():
    verdicts = set()

    @settings(max_examples=250)
    @given(st.lists(bounds(), min_size=1, max_size=3))
    def check(drawn):
        positions = [bad_positions(bound) for bound in drawn]
        verdicts.add(verdict := bool(result_of(*drawn)))
        assert verdict == any(positions)
        for bound, bad in zip(drawn, positions, strict=True):
            finding = reference.examine(reference.on_host(bound), CallInfo("an operator"))
            assert reference.is_clean(bound) == (not bad)
            assert (finding and (finding.position, finding.stats.bad_count)) == ((bad[0], len(bad)) if bad else None)

    check()
    assert verdicts == {False, True}


@pytest.mark.gpu
def test_a_recorded_finding_is_a_real_bad_value_at_its_position():
    loaded = session.shared(kernel_guard).load(0)

    @settings(max_examples=150)
    @given(bounds().filter(lambda bound: bound.array.numel()))
    def check(bound):
        launch = loaded.record(0, checker.operands_of([bound], 0), site=5)
        torch.cuda.synchronize()
        latest, results = loaded.ring.peek()
        results = [result for result in results if result.launch == launch]
        bad = bad_positions(bound)
        assert (latest, bool(results)) == (launch, bool(bad))
        for result in results:
            assert result.position in bad
            assert (result.site, result.shape, result.low, result.high) == (5, bound.array.shape, bound.low, bound.high)
            assert str(result.value) == str(bound.array[result.position].item())

    check()


@pytest.mark.gpu
def test_the_copy_is_dense_and_has_a_replacement_for_each_bad_value():
    @settings(max_examples=120)
    @given(bounds(INTEGERS), st.booleans())
    def check(bound, widen):
        narrow = bound.array.dtype != torch.int64 and not widen
        copy = torch.full(bound.array.shape, 77, dtype=torch.int32 if narrow else torch.int64, device="cuda")
        report, expected, bad = result_of(bound, copies=[copy]), bound.array.cpu().long().clone(), bad_positions(bound)
        for position in bad:
            expected[position] = bound.ignored or 0
        assert copy.tolist() == expected.tolist() == reference.sanitized(bound).tolist()
        assert report.position in bad if bad else report is None

    check()


@pytest.mark.gpu
def test_offsets_are_checked_and_sanitized_as_a_whole():
    verdicts = set()

    @settings(max_examples=60)
    @given(st.sampled_from([1, 2, 5, 40, 1100]), st.sampled_from(INTEGERS[:3]), st.integers(1, 2), st.data())
    def check(size, dtype, stride, data):
        values = [place // 2 for place in range(size)]
        for place in data.draw(st.lists(st.integers(0, size - 1), max_size=2)):
            values[place] = data.draw(st.sampled_from([-1, 0, 1, size, size + 1]))
        is_good = values == sorted(values) and values[0] == 0 and values[-1] <= size
        offsets = torch.tensor(values, dtype=dtype).repeat_interleave(stride).cuda()[::stride]
        bound, copy = RangeCheck(kinds.OFFSET, offsets, 0, size), torch.empty(size, dtype=torch.int64, device="cuda")
        verdicts.add(is_good)
        assert (result_of(bound) is None) == (result_of(bound, copies=[copy]) is None) == is_good
        assert reference.is_clean(bound) == is_good
        assert copy.tolist() == (values if is_good else [0] + [size] * (size - 1))

    check()
    assert verdicts == {False, True}


@pytest.mark.gpu
def test_a_row_of_zeros_is_found_whatever_the_layout():
    @settings(max_examples=60)
    @given(st.integers(1, 4), st.sampled_from([1, 3, 129, 1100]), st.sampled_from(FLOATS), st.booleans(), st.data())
    def check(rows, length, dtype, transposed, data):
        weights, empty = torch.full((rows, length), -0.0, dtype=dtype), []
        for row in range(rows):
            if data.draw(st.integers(0, 3)):
                weights[row, data.draw(st.sampled_from([0, length // 2, -1]))] = torch.finfo(dtype).tiny
            else:
                empty.append((row,))
        weights = weights.t().contiguous().cuda().t() if transposed else weights.cuda()
        report = result_of(RangeCheck(kinds.ROW_SUM, weights, 0, 0))
        assert report.position in empty if empty else report is None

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
    session.shared(kernel_guard).load(0)
    gpuguard.install()
    describe = checker._describe
    checker._describe = lambda *facts: describe(*facts[:5], 0, *facts[6:])  # the highest valid value
    assert_torch_takes_over("torch finds none")


@pytest.mark.gpu
def test_a_missing_private_name_leaves_the_check_to_torch():
    from gpuguard._torch.private import state

    state._RAW_STREAM = "_renamed"  # the simulator itself needs the real one
    gpuguard.install()
    assert_torch_takes_over("_renamed")


@pytest.mark.gpu
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGALRM")
@pytest.mark.parametrize("interrupted", ["pipe", "read"])
def test_a_handlers_timeout_is_not_taken_for_a_closed_context(interrupted, monkeypatch):
    def expire(*_):
        raise TimeoutError

    ring = launcher.Launcher(0).ring
    signal.signal(signal.SIGALRM, expire)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(os, interrupted, lambda *_: signal.raise_signal(signal.SIGALRM))
        ring.peek()
