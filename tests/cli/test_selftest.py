"""gpuguard selftest."""

import hashlib
import json

import pytest
from helpers import cli, python, sabotaged

from gpuguard._kernel.launcher import PTX


@pytest.mark.gpu
@pytest.mark.slow
def test_it_passes_and_prints_a_table_with_the_hash():
    text = cli("selftest").stdout
    assert hashlib.sha256(PTX.read_bytes()).hexdigest() in text
    passed = {line.split()[0] for line in text.splitlines() if " pass " in line}
    assert passed == {"kernel", "survival", "record", "deferred", "graph", "streams", "warm-up", "nan", "overhead"}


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
    assert {case["case"] for case in report["cases"] if case["passed"]} == {"warm-up"}


def test_with_no_gpu_it_says_so():
    assert "there is no GPU" in cli("selftest", status=2).stderr
