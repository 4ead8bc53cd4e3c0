"""gpuguard selftest."""

import hashlib
import importlib.util
import json
import os
import re

import pytest
from helpers import cli, python, sabotaged

from gpuguard._kernel.launcher import PTX


@pytest.mark.gpu
@pytest.mark.slow
def test_it_passes_and_prints_a_table_with_the_hash():
    text = cli("selftest").stdout
    assert hashlib.sha256(PTX.read_bytes()).hexdigest() in text
    passed = {line.split()[0] for line in text.splitlines() if " pass " in line}
    cases = "kernel survival sample gather sampling indexing record deferred graph streams warm-up nan notes caches"
    assert passed == {*cases.split(), "overhead", *(["cupy"] if importlib.util.find_spec("cupy") else [])}
    for call in ("cross_entropy", "backward", "x[index]"):
        assert re.search(rf"{re.escape(call)}: stock \d+ us, strict \d+ us", text)
    assert ("This GPU is simulated" in text) == ("SIMULATOR_LIBRARY" in os.environ)


@pytest.mark.simulator
@pytest.mark.slow
def test_it_fails_when_the_kernel_is_sabotaged(tmp_path):
    done = python(
        "import pathlib, sys; from gpuguard._kernel import launcher; from gpuguard import _cli",
        f"launcher.PTX = pathlib.Path({str(sabotaged(PTX, 'never says bad', tmp_path))!r})",
        "sys.exit(_cli.main(['selftest', '--json']))",
        status=1,
    )
    report = json.loads(done.stdout)
    assert not report["passed"]
    assert {case["case"] for case in report["cases"] if case["passed"]} == {"warm-up", "nan", "notes", "caches"}


@pytest.mark.simulator
@pytest.mark.slow
def test_a_case_fails_if_the_default_that_it_tests_is_off():
    program = """
        import functools, gpuguard
        from gpuguard._cli import selftest
        off = {"sample": "samples", "gather": "watch", "indexing": "watch", "warm-up": "context", "notes": "explain"}
        for name, setting in off.items():
            selftest.install = functools.partial(gpuguard.install, **{setting: False})
            print(selftest._run_case(name, 0)["passed"])
    """
    assert python(program).stdout.split() == ["False"] * 5


def test_with_no_gpu_it_says_so():
    assert "there is no GPU" in cli("selftest", status=2).stderr
