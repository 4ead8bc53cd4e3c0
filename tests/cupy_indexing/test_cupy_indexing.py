"""The `cupy` group, with real CuPy arrays. CuPy is imported in each test's own process."""

# ruff: noqa: B023  (Each lambda here is called at once.)

import contextlib
import re
import sys
import threading
import traceback
import warnings

import numpy as np
import pytest
from helpers import ROOT, flat, needs, python, run

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._cuda import driver

pytestmark = [pytest.mark.gpu, needs("cupy")]

PROGRAMS = str(ROOT / "tests" / "support" / "programs")
ARRAYS = f"import sys; sys.path.insert(0, {PROGRAMS!r}); from cupy_arrays import *\n"


def start(**settings):
    """Install the group, and return CuPy and the function that makes its arrays."""
    sys.path.insert(0, PROGRAMS)
    from cupy_arrays import cupy, on_gpu

    gpuguard.install(**{"checks": ["cupy"], "caches": False, **settings})
    return cupy, on_gpu


def refusal(action):
    """Return gpuguard's error, or None if the call reached CuPy, whose kernels cannot run on the simulator."""
    from cupy.cuda.runtime import CUDARuntimeError

    try:
        with contextlib.suppress(CUDARuntimeError):
            action()
    except OutOfRangeError as error:
        return error
    return None


def test_a_label_past_the_end_raises_at_the_users_line_with_its_facts():
    _, on_gpu = start()
    probabilities, rows, labels = on_gpu(np.zeros((40, 4))), on_gpu(range(40)), on_gpu([1, 2, 3, 4] * 10)
    with pytest.raises(IndexError) as raised:
        line = sys._getframe().f_lineno + 1
        probabilities[rows, labels]
    error = raised.value
    assert (error.value, error.position, error.count, error.filename, error.lineno) == (4, (3,), 10, __file__, line)
    assert [frame.f_code.co_filename for frame, _ in traceback.walk_tb(raised.tb)] == [__file__]
    assert "axis 1" in str(error) and "-4..3" in str(error) and "class labels" in error.hint
    assert [(finding.kind, finding.value) for finding in gpuguard.findings()] == [("out_of_range", 4)]
    assert refusal(lambda: probabilities[rows, on_gpu([0, -4, 3, -1] * 10)]) is None


def test_row_numbers_are_not_taken_for_labels():
    _, on_gpu = start()
    data = on_gpu(np.zeros((20, 4)))
    for key in (on_gpu([3, 20, 0]), (on_gpu(range(21)), on_gpu([0]))):
        assert "outputs" not in str(refusal(lambda: data[key]).hint)


def test_every_entry_point_refuses_a_bad_index_and_passes_a_good_one():
    import cupy
    from cupy import put, take, take_along_axis  # These names are bound before the guard starts.

    _, on_gpu = start()
    x, table = on_gpu(np.zeros(5)), on_gpu(np.zeros((1, 5)))
    calls = {
        "x[index]": [lambda i: x[i], lambda i: table[None, ..., i], lambda i: type(x).__getitem__(x, i)],
        "x[index] = value": [lambda i: x.__setitem__(i, 0)],
        "take": [lambda i: x.take(i), lambda i: table.take(indices=i, axis=-1), lambda i: take(table, i, 1)],
        "put": [lambda i: x.put(i, 0), lambda i: put(x, i, 0), lambda i: cupy.put(x, i, 0, mode="raise")],
        "take_along_axis": [
            lambda i: take_along_axis(x, i, 0),
            lambda i: cupy.take_along_axis(a=table, indices=i[None], axis=1),
            lambda i: np.take_along_axis(table, i[None], 1),
        ],
        "ufunc.at": [lambda i: cupy.add.at(x, i, 1)],
    }
    calls["put"] += [lambda i: np.put(x, i, 0), lambda i: cupy.ndarray.put(x, i, 0)]
    if hasattr(cupy, "put_along_axis"):
        calls["put_along_axis"] = [lambda i: cupy.put_along_axis(table, i[None], 0, 1)]
    for op, actions in calls.items():
        for action in actions:
            error = refusal(lambda: action(on_gpu([0, 5])))
            assert (error.op, error.value, error.lineno) == (op, 5, action.__code__.co_firstlineno)
            assert refusal(lambda: action(on_gpu([-5, 4]))) is None


def test_an_explicit_mode_is_left_alone():
    cupy, on_gpu = start()
    x, index = on_gpu(np.zeros(5)), on_gpu([7])
    for mode in ("wrap", "clip"):
        for put in (cupy.put, cupy.ndarray.put, np.put):
            assert refusal(lambda: put(x, index, 0, mode)) is None
            assert refusal(lambda: put(x, index, 0, mode=mode)) is None


def random_index(random, on_gpu):
    """Return an index for NumPy, and the same for CuPy."""
    choice = random.integers(12)
    if choice < 4:
        basic = [slice(None), slice(1, None, -1), None, Ellipsis][choice]
        return basic, basic
    if choice == 4:
        return 0, np.int16(0)
    if choice == 5:
        values = random.random(random.integers(2, 4, random.integers(3))) < 0.4
    else:
        shape = [(), (0,), (1,), (1,), (2,), (2,), (2, 1), (1,) * 9][random.integers(8)]
        dtype = np.dtype(random.choice(["i1", "i2", "i4", "i8", "u1", "u4"]))
        values = random.integers(0 if dtype.kind == "u" else -4, 4, shape).astype(dtype)
    form = random.integers(5)
    if form == 0 and values.ndim:
        return values.tolist(), values.tolist()
    if form == 1 and values.ndim:
        return values, on_gpu(np.repeat(values[::-1], 2, axis=0))[::-2]
    return values, values if form == 2 else on_gpu(values)


def numpys_verdict(action):
    """Return "valid", "out of range", or None if the call is wrong in another way."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Before 2.3, NumPy only warns if the result is empty.
            action()
    except (IndexError, ValueError, DeprecationWarning) as error:
        return "out of range" if re.search(r"index -?\d+ is out of bounds|Out of bound index", str(error)) else None
    return "valid"


def test_the_rule_is_numpys():
    cupy, on_gpu = start()
    random = np.random.default_rng(0)
    verdicts = []
    for _ in range(1500):
        array = np.zeros(random.integers(2, 5, random.integers(1, 5)))
        key, cupys_key = zip(*(random_index(random, on_gpu) for _ in range(random.integers(1, 4))), strict=True)
        axis = [None, *range(-array.ndim, array.ndim)][random.integers(2 * array.ndim + 1)]
        actions = [lambda module, x, key: x[key], lambda module, x, key: x.__setitem__(key, 1)]
        if isinstance(key[0], list | np.ndarray) and np.asarray(key[0]).dtype.kind in "iu":
            actions += [
                lambda module, x, key: module.take(x, key[0], axis),
                lambda module, x, key: module.put(x, key[0], 1),
            ]
        if isinstance(cupys_key[0], cupy.ndarray) and cupys_key[0].dtype.kind in "iu" and axis is not None:
            actions.append(lambda module, x, key: module.take_along_axis(x, key[0], axis))
        for action in actions:
            verdict = numpys_verdict(lambda: action(np, array, key))
            if verdict:
                error = refusal(lambda: action(cupy, on_gpu(array), cupys_key))
                assert bool(error) == (verdict == "out of range"), (array.shape, key, axis, actions.index(action))
                verdicts.append(verdict)
    assert min(verdicts.count("valid"), verdicts.count("out of range")) > 400


def test_other_kinds_of_index():
    import torch

    _, on_gpu = start()
    x = on_gpu(np.zeros(5))
    indices = [range(6), ((0, 5),), torch.tensor([5]), torch.tensor([5], device="cuda"), on_gpu([5], "u8"), on_gpu(5)]
    assert [refusal(lambda: x[index]).value for index in indices] == [5] * 6
    assert refusal(lambda: x.take(5)).value == 5
    assert refusal(lambda: x[on_gpu([2**64 - 1], "u8")]).value == 2**64 - 1
    assert refusal(lambda: on_gpu(np.zeros(0))[[0]]).value == 0
    many = on_gpu(np.zeros((1,) * 10))
    assert "axis 9" in str(refusal(lambda: many[(on_gpu([0]),) * 9 + (on_gpu([1]),)]))


def test_a_call_that_is_wrong_in_another_way_keeps_cupys_own_error():
    cupy, on_gpu = start()
    x, bad = on_gpu(np.zeros(5)), on_gpu([9])
    for action in (lambda: x[bad, bad], lambda: x[..., ..., bad], lambda: x[on_gpu([9.0])], lambda: x[9]):
        with pytest.raises(IndexError) as raised:
            action()
        assert not isinstance(raised.value, OutOfRangeError)
    with pytest.raises(TypeError, match="take"):
        x.take(on_gpu([0]), unknown=1)
    with pytest.raises(TypeError, match="mode"):
        x.take(bad, mode="wrap")
    for action in (cupy.ndarray.take, lambda: cupy.ndarray.take(np.zeros(3), [9])):
        with pytest.raises(TypeError):
            action()
    assert gpuguard.status().guards["cupy_indexing"].state == "active"


@pytest.mark.simulator
def test_all_of_a_calls_indices_take_one_launch_and_slices_and_masks_take_none():
    from simulator import controls

    _, on_gpu = start()
    x, index, mask = on_gpu(np.zeros((3, 3, 3))), on_gpu([0, 2]), on_gpu([True, False, True])
    refusal(lambda: x[index])
    for key, launches in [((index,), 1), ((index, index, index), 1), ((slice(1), 0), 0), (mask, 0), ([0, 1], 0)]:
        with controls.count() as counted:
            assert refusal(lambda: x[key]) is None
        assert (counted.driver_launches, counted.waits, counted.copies) == (launches, launches, 0)


def on_stream(cupy, stream):
    """Make a torch stream CuPy's current one. CuPy's own way needs its runtime."""
    cupy.cuda.get_current_stream = lambda device: cupy.cuda.ExternalStream(stream.cuda_stream, device)
    warnings.filterwarnings("ignore", "ExternalStream is deprecated")


@pytest.mark.simulator
def test_it_runs_on_the_arrays_own_device_and_stream():
    import torch
    from simulator import controls

    cupy, on_gpu = start()
    x = on_gpu(np.zeros(3), device=1)
    assert "cuda:1" in str(refusal(lambda: x[on_gpu([3], device=1)]))
    assert controls.contexts() == [1]

    on_stream(cupy, stream := torch.cuda.Stream(1))
    library, streams = driver.library(), []
    (launcher,) = gpuguard._session.session.guards["kernel"].launchers.values()
    launcher._launch_kernel = lambda *args: streams.append(args[8].value) or library.cuLaunchKernel(*args)
    thread = threading.Thread(target=refusal, args=[lambda: x[on_gpu([2], device=1)]])  # It has no context.
    thread.start()
    thread.join()
    assert streams == [stream.cuda_stream]


@pytest.mark.simulator
@pytest.mark.parametrize("when", ["first use", "later", "without the kernel"])
def test_nothing_syncs_during_a_graph_capture(when):
    import torch
    from simulator import controls

    cupy, on_gpu = start(kernel="torch" if when == "without the kernel" else "fused")
    x, bad = on_gpu(np.zeros((3, 3))), on_gpu([3])
    if when != "first use":
        assert refusal(lambda: x[bad])
    on_stream(cupy, stream := torch.cuda.Stream())
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream), controls.count() as counted:
        torch.zeros(1, device="cuda")
        assert refusal(lambda: x[bad]) is None
        assert refusal(lambda: x[bad, [4]]).value == 4
    assert (counted.waits, counted.copies) == (0, 0)


@pytest.mark.simulator
def test_it_still_checks_if_the_kernel_cannot_load():
    from simulator import controls

    _, on_gpu = start()
    x = on_gpu(np.zeros(3))
    controls.fail_next("cuModuleLoadData", 221)
    with pytest.warns(gpuguard.GuardWarning, match="kernel guard failed"):
        assert refusal(lambda: x[on_gpu([3])]).value == 3
    assert refusal(lambda: x[on_gpu([2])]) is None


@pytest.mark.simulator
def test_a_context_that_was_already_lost_is_left_for_cupy_to_report():
    from simulator import controls

    _, on_gpu = start()
    x, index = on_gpu(np.zeros(3)), on_gpu([2])
    refusal(lambda: x[index])
    controls.inject_fault()
    assert refusal(lambda: x[index]) is None
    assert not [guard for guard in gpuguard.status().guards.values() if guard.state == "failed"]


def test_cupys_own_code_may_wrap():
    _, on_gpu = start()
    variables = {"x": on_gpu(np.zeros(3)), "bad": on_gpu([3])}
    for module, is_checked in [("cupy._padding.pad", False), ("cupyx.scipy.ndimage", False), ("cupyumemo", True)]:
        for code in ("x[bad]", "x.take(bad)", "__import__('cupy').take(x, bad)"):
            assert bool(refusal(lambda: eval(code, variables | {"__name__": module}))) == is_checked


def test_only_the_group_patches_cupy_and_it_leaves_no_trace():
    import cupy

    def state():
        return dict(vars(cupy.ndarray)), cupy.take_along_axis, cupy.put, list(map(type, cupy.put.__defaults__))

    before = state()
    _, on_gpu = start(checks="losses")
    x, bad = on_gpu(np.zeros(3)), on_gpu([3])
    assert (state(), gpuguard.status().groups["cupy"]) == (before, "off")
    with gpuguard.guard():
        assert refusal(lambda: x[bad])
        assert gpuguard.status().groups["cupy"] == "checked"
        assert gpuguard.status().guards["cupy_indexing"].state == "active"
        kept = x.take
    assert state() == before
    assert refusal(lambda: x[bad]) is refusal(lambda: kept(bad)) is None


@pytest.mark.parametrize("wrapts_extension", [None, "true"], ids=["wrapt in C", "wrapt in Python"])
def test_it_waits_for_cupy_and_imports_no_torch(wrapts_extension):
    program = f"""
import gpuguard, sys
gpuguard.install(checks="all")
assert "cupy" not in sys.modules and gpuguard.status().guards["cupy_indexing"].state == "waiting"
{ARRAYS}
try:
    cupy.take(on_gpu(np.zeros((2, 3))), on_gpu([255]), axis=1)
except gpuguard.OutOfRangeError as error:
    print(error.value, error.filename, "torch" in sys.modules, error.hint)
"""
    text = python(program, env={"WRAPT_DISABLE_EXTENSIONS": wrapts_extension}).stdout
    assert text.startswith("255 <string> False ")
    assert not re.search("ignore_index|skip_bad|torch", text)


def test_the_example():
    example = str(ROOT / "examples" / "cupy_softmax.py")
    text = python(ARRAYS, f"compute_with_numpy(); import runpy; runpy.run_path({example!r})").stdout
    assert text.startswith("x[index] got index 3, but the dimension has size 3")
    assert re.search(r"cupy_softmax.py:\d+ in train.*(ubtract 1|1 subtracted).*Training again", flat(text))
    assert int(re.search(r"accuracy (\d+)%", text)[1]) > 90


def test_the_benchmark_runs():
    assert "| `x[1:]` |" in run(sys.executable, ROOT / "benchmarks" / "cupy_slices.py", "--rounds=1").stdout
