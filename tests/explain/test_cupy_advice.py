"""Advice for programs that use CuPy, and the wheel that fits a machine."""

import re

import pytest
from helpers import INSTALL, flat, needs, python
from sample_logs import OOM, PACKAGES, uncaught

from gpuguard import explain
from gpuguard._diagnose.notes.advise import explain_failure
from gpuguard._explain import cupy_wheels
from gpuguard._explain.catalogue import ENTRIES
from gpuguard._explain.error_evidence import Evidence
from gpuguard._explain.failure import Failure
from gpuguard._session import session

ABOUT_TORCH = re.compile(
    r"torch|watch=|checks=|compiled=|batch|checkpointing|mixed precision|dataloader|autograd|tensor|label"
    r"|expandable",
    re.IGNORECASE,
)
#: Only torch and Triton word their errors in the ways that these entries look for.
TORCHS_OWN = re.compile(
    r"torch|triton|index out of bounds:|worker|kernel cach|cuda driver error|per_process|compile\b|compiler"
    r"|killed by signal|no gpus found|ninja|ijit|detected cuda version|watchdog caught"
    r"|current cuda context|processgroup"
)


def test_no_entry_speaks_of_torch_or_of_training_to_a_process_without_torch(monkeypatch):
    monkeypatch.setattr(Evidence, "is_without_torch", True)
    for entry in ENTRIES:
        if not all(TORCHS_OWN.search(phrase + entry.must_match) for phrase in entry.phrases.split("|")):
            for on_windows in (False, True):
                monkeypatch.setattr(Evidence, "on_windows", on_windows)
                explanation = explain_failure(Failure(entry, Evidence("")), session)
                assert not ABOUT_TORCH.findall(str(explanation)) or "checkpoint" in entry.name, explanation
                assert explanation.advice


@needs("cupy")
def test_real_errors_of_cupys_in_a_process_without_torch():
    program = """
        import cupy, sys
        errors = [cupy.cuda.runtime.CUDARuntimeError(code) for code in (2, 3, 9, 35, 209, 700, 710, 716, 719, 900)]
        for error in (*errors, cupy.cuda.memory.OutOfMemoryError(2**30, 0, 0)):
            print(gpuguard.explain(error))
        assert "torch" not in sys.modules
    """
    text = python(INSTALL, program).stdout
    assert text.count("gpuguard: ") == 11
    assert not ABOUT_TORCH.findall(text)


def test_a_log_of_a_cupy_program():
    error = "cupy_backends.cuda.api.runtime.CUDARuntimeError: cudaErrorAssert: device-side assert triggered"
    kernel = "kern.cu:3: scale: block: [0,0,0], thread: [0,0,0] Assertion `i < n` failed."
    assert not ABOUT_TORCH.findall(str(explain(f"{kernel}\n{uncaught(error, f'{PACKAGES}/cupy/cuda/stream.py')}")))


@pytest.mark.parametrize(
    ("error", "name"),
    [
        ("CuPy failed to load nvrtc64_112_0.dll: FileNotFoundError: Could not find module", "library not found"),
        ('Failure finding "nvrtc*.dll": No such file: nvrtc*.dll', "library not found"),
        ("Failed to auto-detect CUDA root directory. Please specify `CUDA_PATH`", "CUDA headers missing"),
        ("Failed to find CUDA headers. Please install CUDA toolkit headers", "CUDA headers missing"),
    ],
)
def test_cupy_finds_no_cuda_on_windows(error, name):
    explanation = explain(uncaught(f"RuntimeError: {error}", r"C:\env\Lib\site-packages\cupy\cuda\compiler.py"))
    assert (explanation.name, "CuPy's wheel" in explanation.advice) == (name, True)


@pytest.mark.parametrize("file", ["/opt/conda/envs/cupy/lib/python3.12/site-packages/torch/a.py", "/my-cupy/model.py"])
def test_torchs_error_in_a_folder_that_is_named_cupy(file):
    assert "CuPy" not in str(explain(uncaught(OOM, file)))


@pytest.mark.parametrize(
    ("wheels", "driver", "toolkits", "install"),
    [
        (["cupy-cuda12x"], 13, [12, 13], None),
        (["cupy-cuda12x"], None, [], None),
        (["cupy"], 12, [], None),  # conda's and a build from source do not say what they need
        ([], 12, [12], None),
        (["cupy-cuda11x"], 13, [12], "cupy-cuda12x"),
        (["cupy-cuda117"], None, [12], "cupy-cuda12x"),
        (["cupy-cuda13x"], 12, [12, 13], "cupy-cuda12x"),
        (["cupy-cuda13x"], 12, [13], '"cupy-cuda12x[ctk]"'),
        (["cupy-cuda11x"], 13, [], '"cupy-cuda13x[ctk]"'),
        (["cupy-cuda11x", "cupy-cuda12x"], 13, [12, 13], "cupy-cuda12x"),
        (["cupy", "cupy-cuda13x"], 12, [12], "cupy-cuda12x"),
    ],
)
def test_the_wheel_to_install(wheels, driver, toolkits, install):
    problem = cupy_wheels.problem(wheels, driver, toolkits)
    if install is None:
        assert problem is None
    else:
        assert problem.endswith(f"Run `pip uninstall {' '.join(wheels)}`, and then `pip install {install}`.")


def test_a_toolkit_is_found_by_its_variable(tmp_path, monkeypatch):
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64" / "libnvrtc.so.27.1").touch()
    (tmp_path / "nvrtc64_280_0.dll").touch()
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    assert cupy_wheels.toolkit_versions()[-2:] == [27, 28]


@needs("cupy")
def test_cupy_cannot_load_the_library_of_another_cuda(tmp_path):
    (tmp_path / "libnvrtc.so.12").touch()
    program = "from cupy_backends.cuda._softlink import SoftLink; SoftLink('libnvrtc.so.9.2', 'nvrtc', mandatory=True)"
    log = python(INSTALL, "import cupy", program, status=1, env={"CUDA_HOME": tmp_path}).stderr
    assert re.search(r"cupy-cuda1\dx", log.partition("gpuguard: library not found")[2])
    assert "CuPy's wheel" in flat(explain(log))
