"""Chooses the GPU, real or simulated, and runs each test in a forked process.

gpuguard's state is process-wide and many tests kill the CUDA context, so no two tests share a process.
"""

import compileall
import contextlib
import faulthandler
import functools
import gc
import importlib
import importlib.util
import multiprocessing
import os
import pickle
import re
import signal
import sys
from unittest import mock

import pytest
import simulator
from helpers import BUG, ROOT
from simulator import build
from sites import Site

from gpuguard import _guard
from gpuguard._cli import machine
from gpuguard._kernel.launcher import PTX

TIMEOUT_SECONDS = 600
# Once, for all forks. Any optimizer or checkpoint imports Dynamo.
PRELOADED = ["gpuguard._checks.deferred.sanitizing_guard", "gpuguard._checks.eager_guards", "torch._dynamo"]
simulated = {}  # the variables that put a child process on the simulator
unavailable = {}  # why the tests with this marker cannot run


def pytest_addoption(parser):
    parser.addoption("--simulator", action="store_true", help="use the simulated GPU even if there is a real one")


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith("GPUGUARD_")]:
        del os.environ[name]
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # ninja, torchrun
    for folder in ("src", "tests/simulator"):  # once, for all forks and children, even if they may not write bytecode
        compileall.compile_dir(ROOT / folder, quiet=2)
    if importlib.util.find_spec("torch") is None:
        unavailable.update(gpu="torch is not installed", simulator="torch is not installed")
        return
    if not config.getoption("--simulator") and machine.driver_facts().get("gpus"):
        unavailable["simulator"] = "this run uses the real GPU; pass --simulator"
    else:
        try:
            simulator.start(library := build.library())
            simulated.update(simulator.variables(library))
            simulator._native.kernel_id(PTX.read_bytes(), b"gpuguard_check")  # translated once, for all forks
        except build.Unavailable as reason:
            unavailable.update(gpu=f"there is no GPU, and {reason}", simulator=str(reason))
    with mock.patch.dict(os.environ):  # Dynamo sets Inductor's cache variable
        for name in PRELOADED:
            importlib.import_module(name)
    if importlib.util.find_spec("hypothesis"):
        from hypothesis import HealthCheck, settings

        settings.register_profile("quick", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
        settings.load_profile("quick")


def pytest_ignore_collect(collection_path):
    """Files that use torch in the test's own process need both torch and fork."""
    if collection_path.name.startswith("test_") and not (importlib.util.find_spec("torch") and hasattr(os, "fork")):
        uses_torch = re.search(rb"^(import torch|from torch|from cases)", collection_path.read_bytes(), re.MULTILINE)
        return bool(uses_torch) or None
    return None


def pytest_report_header():
    return "GPU tests: " + ("on the simulator" if simulated else unavailable.get("gpu", "on a real GPU"))


def pytest_runtest_setup(item):
    for marker, reason in unavailable.items():
        if item.get_closest_marker(marker):
            (pytest.fail if os.environ.get("CI") and "gpu" in unavailable else pytest.skip)(reason)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def run_here(item, function, arguments):
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
    if item.get_closest_marker("gpu") or item.get_closest_marker("simulator"):
        os.environ.update(simulated)
    else:
        os.environ.update(SIMULATOR_DEVICES="0", CUDA_VISIBLE_DEVICES="")
    try:
        function(**arguments)
        # gpuguard survives its own bugs, and that must not hide them from its tests.
        if not item.get_closest_marker("faults"):
            assert not [warning for warning in _guard._warned if BUG in warning]
    except pytest.skip.Exception as skipped:
        return "skip", skipped.msg
    except BaseException:
        return "fail", str(item.repr_failure(pytest.ExceptionInfo.from_current()))
    finally:
        faulthandler.cancel_dump_traceback_later()
    return None, ""


def run_forked(item, function, /, **arguments):
    reader, writer = os.pipe()
    gc.freeze()  # or the child's first collection would copy every page
    if (child := os.fork()) == 0:
        try:
            outcome = run_here(item, function, arguments)
            sys.stdout.flush()
            sys.stderr.flush()
            with open(writer, "wb") as pipe:
                pickle.dump(outcome, pipe)
            # A DataLoader's worker that is still starting would never see this process end, and would hold stdout open.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for worker in multiprocessing.active_children():
                worker.kill()
        finally:
            os._exit(0)
    gc.unfreeze()
    os.close(writer)
    verdict, text = "fail", None
    with open(reader, "rb") as pipe, contextlib.suppress(EOFError):
        verdict, text = pickle.load(pipe)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if verdict == "skip":
        pytest.skip(text)
    if verdict == "fail":
        pytest.fail(text or f"the test's process died with exit status {status}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    function = pyfuncitem.obj
    if hasattr(os, "fork"):
        pyfuncitem.obj = functools.partial(run_forked, pyfuncitem, function)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = function
