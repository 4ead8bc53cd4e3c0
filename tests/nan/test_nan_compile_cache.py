"""The line of a NaN in compiled code, when torch's compile cache holds the graph with another file's lines."""

import json
import shutil
import sys

import pytest
from helpers import needs_version, run, script

pytestmark = [
    pytest.mark.slow,
    needs_version("torch", "2.8"),
    pytest.mark.skipif(not (shutil.which("g++") or shutil.which("cl")), reason="needs a C++ compiler"),
]

MODEL = """
    def loss_of(x, weight):
        hidden = (x * weight).log()
        hidden = hidden @ hidden.T
        return hidden.sin().sum()
"""
JOB = """
    import json, torch, gpuguard
    from torch._dynamo.utils import counters

    def location(function):
        compiled = torch.compile(function)
        weight = torch.ones(3, 3, requires_grad=True)
        compiled(torch.ones(3, 3), weight).backward()  # The cache stores a graph once its backward is compiled.
        try:
            compiled(-torch.ones(3, 3), weight).backward()
        except gpuguard.NonFiniteError as error:
            return error.filename, error.lineno
        raise AssertionError("the NaN got through")

    gpuguard.install(nan="raise")
    locations = [location(function) for function in FUNCTIONS]
    print(json.dumps([locations, counters["aot_autograd"]["autograd_cache_hit"]]))
"""


def test_the_line_is_this_programs_and_not_the_cached_one(tmp_path):
    def locations_and_cache_hits(name, *parts):
        path = script(tmp_path, *parts, JOB, name=name)
        result = run(sys.executable, path, env={"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"})
        locations, hits = json.loads(result.stdout)
        return [tuple(location) for location in locations], hits

    once = "FUNCTIONS = [loss_of]"
    assert locations_and_cache_hits("train.py", MODEL, once) == ([(str(tmp_path / "train.py"), 2)], 0)

    # A copy with a line added. The original is still there, and still has the statement on line 2.
    copy = str(tmp_path / "train_v2.py")
    assert locations_and_cache_hits("train_v2.py", "import os", MODEL, once) == ([(copy, 3)], 1)

    # Once two functions with the same statement are compiled, the cached text could mean either.
    twice = ["import os", MODEL, "first = loss_of", MODEL, "FUNCTIONS = [first, loss_of]"]
    (first, second), hits = locations_and_cache_hits("train_v2.py", *twice)
    assert (first, hits) == ((copy, 3), 2)
    assert second == (copy, 7)  # So the finding falls back to where the compiled function begins.
