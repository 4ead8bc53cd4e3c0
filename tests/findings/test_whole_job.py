"""Findings in real jobs: the example's report, and torchrun's root cause."""

import json
import os
import sys

import pytest
from helpers import ROOT, cli, free_port, needs, python, run, script

pytestmark = [needs("torch"), pytest.mark.skipif(os.name == "nt", reason="torchrun's store needs libuv")]

TWO_RANKS = """
    import os, sys, torch, torch.distributed as dist
    if sys.argv[1] == "on":
        import gpuguard; gpuguard.install()
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        torch.nn.functional.cross_entropy(torch.zeros(2, 3), torch.tensor([0, 38]))
    dist.all_reduce(torch.zeros(1))
"""
BAD_LABEL = "torch.nn.functional.cross_entropy(torch.zeros(2, 3), torch.tensor([0, 38]))"


def torchrun(*arguments, status=0):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else None}
    return run(sys.executable, *launcher, f"--master-port={free_port()}", *arguments, env=loopback, status=status)


@pytest.mark.slow
@needs("torchvision")
def test_the_example_lists_the_jobs_bad_files(tmp_path):
    done = torchrun(ROOT / "examples" / "job_report.py", tmp_path)
    files = [str(tmp_path / "clips" / name) for name in ("music/017.npy", "speech/042.npy", "speech/080.npy")]
    assert done.stdout.partition("The job's bad files:\n")[2].splitlines() == files
    assert len(list((tmp_path / "report").iterdir())) == done.stderr.count("gpuguard's summary of rank") == 2
    merged = cli("report", tmp_path / "report").stdout
    assert "3 bad samples in DatasetFolder (length 200):" in merged
    assert [merged.count(os.path.basename(file)) for file in files] == [1, 1, 1]


@pytest.mark.slow
def test_the_root_cause_is_the_finding_of_the_rank_at_fault(tmp_path):
    program = script(tmp_path, TWO_RANKS)
    stock, ours = (torchrun(program, state, status=1).stderr.partition("Root Cause")[2] for state in ("off", "on"))
    assert "error_file: <N/A>" in stock and "38" not in stock.partition("traceback")[2]
    assert "rank      : 1 " in ours and "cross_entropy got target 38" in ours


@pytest.mark.parametrize(
    ("ending", "root_cause"),
    [
        (BAD_LABEL, "got target 38"),
        ("raise RuntimeError('CUDA error: unspecified launch failure')", "gpuguard: "),
        (f"sys.excepthook = lambda *_: None; {BAD_LABEL}", "got target 38"),
        (f"try: {BAD_LABEL}\nexcept IndexError: raise KeyError from None", None),
        ("raise RuntimeError('[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:5')", None),
    ],
    ids=["raised", "explained", "another excepthook", "survived", "lost its peer"],
)
def test_only_an_uncaught_error_of_this_rank_claims_the_error_file(ending, root_cause, tmp_path):
    path = tmp_path / "error.json"
    python("import sys, torch, gpuguard.auto", ending, status=1, env={"TORCHELASTIC_ERROR_FILE": path})
    assert list(tmp_path.iterdir()) == ([path] if root_cause else [])
    if root_cause:
        assert root_cause in json.loads(path.read_text())["message"]["extraInfo"]["py_callstack"]


def test_an_error_file_that_is_there_stays(tmp_path):
    path = tmp_path / "error.json"
    path.write_text("{}")
    python("import torch, gpuguard.auto", BAD_LABEL, status=1, env={"TORCHELASTIC_ERROR_FILE": path})
    assert path.read_text() == "{}"


def test_the_error_file_holds_no_secret_of_a_url(tmp_path):
    path = tmp_path / "error.json"
    ending = "raise RuntimeError('CUDA error: unknown error at https://me:hunter2@example.com/a?sig=abc')"
    python("import torch, gpuguard.auto", ending, status=1, env={"TORCHELASTIC_ERROR_FILE": path})
    assert "example.com/a" in path.read_text() and not any(word in path.read_text() for word in ("hunter2", "sig="))
