"""The benchmarks run. Their times are not tested."""

import sys

import pytest
from helpers import ROOT, needs, run

pytestmark = [pytest.mark.gpu, pytest.mark.slow, needs("transformers")]


def benchmark(name, *arguments, path=None):
    outside_the_simulator = {"SIMULATOR_LIBRARY": None, "PYTHONPATH": path}
    return run(sys.executable, ROOT / "benchmarks" / name, "--rounds=1", *arguments, env=outside_the_simulator)


def test_single_checks():
    text = benchmark("run.py").stdout
    for row in ("default", "deferred", "strict", "tiny BERT step", "`import torch`"):
        assert f"\n| {row} | " in text


def test_the_nan_guard():
    text = benchmark("nan.py", "--layers=2", "--gpu").stdout
    for row in ('`nan="warn"`', "`detect_anomaly`", "`DebugUnderflowOverflow`"):
        assert f"\n| {row} | " in text
    assert "A backward of one node on cuda" in text
    assert "| mm in model.layers.0.mlp.up_proj |" in text


def test_whole_models_and_a_missing_package(tmp_path):
    (tmp_path / "torch_geometric.py").write_text("raise ModuleNotFoundError(name='torch_geometric')")
    done = benchmark("models.py", "--small", "--models", "gpt2", "graph_attention", "recommender_bags", path=tmp_path)
    header, _, *rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("|")]
    assert {"stock again", "default", '`nan="off"`', "record", "deferred", "hand-written"} < set(header)
    assert [(row[0], len(row)) for row in rows] == [("| gpt2", len(header)), ("| recommender_bags", len(header))]
    assert "graph_attention is skipped: it needs torch_geometric" in done.stderr
