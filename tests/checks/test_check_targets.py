"""check_targets on torch, NumPy and CuPy arrays. It needs no install()."""

import os

import numpy as np
import pytest
import torch
from helpers import needs, python
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gpuguard import OutOfRangeError, check_targets
from gpuguard._wiring.guards import kernel_guard

VIEWS = [lambda a: a, lambda a: a.T, lambda a: a[::-1], lambda a: a[1::2]]


def as_cupy(array):
    """A real CuPy array over torch's memory, since CuPy's own allocator cannot run on the simulator."""
    if "SIMULATOR_LIBRARY" in os.environ:  # nor its streams, which version 2 leaves out
        os.environ["CUPY_CUDA_ARRAY_INTERFACE_EXPORT_VERSION"] = "2"
    import cupy

    owner = torch.from_numpy(np.frombuffer(array.tobytes() + b"\0", np.uint8).copy()).cuda()
    memory = cupy.cuda.UnownedMemory(owner.data_ptr(), owner.numel(), owner, 0)
    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0))


def agrees_with_plain_python(convert, dtypes, views):
    outcomes = set()

    @given(st.sampled_from(dtypes), st.sampled_from(views), st.sampled_from([-100, 255, None]), st.data())
    def check(dtype, view, ignored, data):
        info = np.iinfo(dtype)
        edges = [v for v in (0, 1, 4, 5, -1, -100, 156, 255, 2**64 - 100, info.max) if info.min <= v <= info.max]
        shape = arrays.array_shapes(min_side=0, max_side=3)
        array = data.draw(arrays.arrays(dtype, shape, elements=st.sampled_from(edges)))
        bad = [(at, int(v)) for at, v in np.ndenumerate(view(array)) if int(v) not in (*range(5), ignored)]
        outcomes.add(bool(bad))
        try:
            check_targets(view(convert(array)), 5, ignore_index=ignored)
        except OutOfRangeError as error:
            assert (error.position, error.value, error.count) == (*bad[0], len(bad))
            assert (error.op, error.filename) == ("check_targets", __file__)
        else:
            assert not bad

    check()
    assert outcomes == {False, True}


def test_numpy():
    agrees_with_plain_python(np.asarray, ["i1", "u1", "i2", "u2", ">i4", "u4", "i8", "u8", "Q"], VIEWS)


def test_masked_entries_do_not_count():
    check_targets(np.ma.array([9], mask=[1]), 3)
    with pytest.raises(OutOfRangeError, match="target 7"):
        check_targets(np.ma.array([1, 99, 7], mask=[0, 1, 0]), 3)


def test_torch(device):
    agrees_with_plain_python(lambda a: torch.from_numpy(a).to(device), ["i1", "u1", "i4", "i8"], VIEWS[::3])


@needs("cupy")
@pytest.mark.gpu
def test_cupy():
    agrees_with_plain_python(as_cupy, ["i1", "u1", "u2", "i4", "i8", "u8"], VIEWS)


@needs("cupy")
@pytest.mark.simulator
def test_a_cupy_array_takes_one_launch_and_one_wait_and_is_named_by_its_device():
    from simulator import controls

    good, bad = as_cupy(np.arange(5)), as_cupy(np.arange(6))
    check_targets(good, 5)
    with controls.count() as counted:
        check_targets(good, 5)
    assert (counted.driver_launches, counted.waits, counted.copies) == (1, 1, 0)
    with pytest.raises(OutOfRangeError, match=r"targets int64 \[6\], cuda:0"):
        check_targets(bad, 5)


@pytest.mark.gpu
def test_an_array_is_checked_on_its_own_stream():
    from gpuguard._session import session

    class Foreign:
        tensor, stream = torch.arange(3, device="cuda"), torch.cuda.Stream()
        __cuda_array_interface__ = {**tensor.__cuda_array_interface__, "stream": stream.cuda_stream, "version": 3}  # noqa: RUF012

    torch.cuda.synchronize()
    launcher, streams = session.shared(kernel_guard).load(0), []
    launch = launcher.check
    launcher.check = lambda stream, regions: streams.append(stream) or launch(stream, regions)
    check_targets(Foreign(), 3)
    assert streams == [Foreign.stream.cuda_stream]


def test_a_good_numpy_array_does_not_import_torch():
    python("import gpuguard, numpy, sys; gpuguard.check_targets(numpy.arange(3), 3); assert 'torch' not in sys.modules")


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        (([0, 1], 2), TypeError, "not list"),
        ((np.zeros(2), 2), TypeError, "float64"),
        ((torch.zeros(2), 2), TypeError, "float32"),
        ((torch.zeros(2, dtype=torch.int64, device="meta"), 2), TypeError, "has values"),
        ((np.arange(2), 0), ValueError, "at least 1"),
        ((np.arange(2), 2.0), TypeError, "num_classes must be an integer"),
        ((np.arange(2), 2**70), ValueError, "64 bits"),
    ],
)
def test_a_wrong_argument_gets_a_clear_error(arguments, kind, words):
    with pytest.raises(kind, match=words):
        check_targets(*arguments)


def test_a_bad_numpy_array_is_called_by_its_name_and_imports_no_torch():
    program = """
        import gpuguard, numpy, pathlib, sys
        try:
            gpuguard.check_targets(numpy.array([[0, 7]]), 3, name=pathlib.PurePosixPath("masks/{0}.png"))
        except gpuguard.OutOfRangeError as error:
            print(error, "torch" in sys.modules)
    """
    text = python(program).stdout
    assert "1 of 2 values is bad: masks/{0}.png[0, 1]" in text
    assert text.endswith(" False\n")
