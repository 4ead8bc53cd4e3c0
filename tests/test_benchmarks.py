"""The benchmarks run. Their times are not tested."""

import sys

import pytest
from helpers import ROOT, needs, run


@needs("transformers")
@pytest.mark.gpu
def test_one_command_prints_every_table():
    outside_the_simulator = {"SIMULATOR_LIBRARY": None, "PYTHONPATH": None}
    text = run(sys.executable, ROOT / "benchmarks" / "run.py", "--rounds=1", env=outside_the_simulator).stdout
    for row in ("strict", "record", "`CUDA_LAUNCH_BLOCKING=1`", "+ the rule", "tiny BERT step", "`import torch`"):
        assert f"\n| {row} | " in text
    assert "real GPU)" in text or "| strict | 3 / 1 | 2 / 1 |" in text
