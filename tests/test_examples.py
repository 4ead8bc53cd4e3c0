"""The examples run, and say what they promise."""

import os
import re
import socket
import sys

import pytest
import torch
from helpers import ROOT, flat, free_port, needs, run, sanitizes

EXAMPLES = ROOT / "examples"


def test_quickstart(device):
    text = run(sys.executable, EXAMPLES / "quickstart.py").stdout
    assert text.startswith(f"Training on {device}.")
    assert "step 20: cross_entropy got target 44" in text
    assert "  sample   dataset[1310]\n" in text and "holds sample 1310." in text
    assert int(re.search(r"accuracy (\d+)%", text)[1]) > 80


def test_segmentation(device):
    void, binary, resized = map(flat, run(sys.executable, EXAMPLES / "segmentation.py").stdout.split("# ")[1:])
    assert "pass ignore_index=255" in void
    assert "Map 255 to 1" in binary
    assert "interpolation" in resized


def test_nan_loss(device):
    done = run(sys.executable, EXAMPLES / "nan_loss.py")
    assert done.stderr.count("gpuguard: the loss is NaN at step 18. It began in log, which got 0.") == 1
    assert "dataset[137], clips/0137.wav" in done.stderr
    printing, skipping = done.stdout.split("# ")[1:]
    assert "The last loss is nan." in printing
    assert "Skipped the batch with clips/0137.wav, whose log was not finite." in skipping
    assert float(re.search(r"The last loss is (.*)\.", skipping)[1]) < 0.7


@pytest.mark.slow
@needs("transformers", "accelerate")
def test_hugging_face(device):
    done = run(
        sys.executable,
        EXAMPLES / "hugging_face.py",
        env={"HF_HUB_OFFLINE": 1, "SIMULATOR_DEVICES": int(device == "cuda")},
    )
    word, length = map(flat, done.stdout.split("# ")[1:])
    assert re.search(f"got id 7.*{device}.*module transformer.wte .*resize_token_embeddings", word)
    assert re.search(f"got id 8.*{device}.*module transformer.wpe .*truncate it to 8", length)


def torchrun(*arguments, env=None, status=0):
    port = free_port()
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else None, **(env or {})}
    return run(
        sys.executable, *launcher, EXAMPLES / "distributed.py", *arguments, env=loopback, status=status, timeout=300
    )


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="torchrun's store needs libuv")
@pytest.mark.parametrize("wrapper", [[], ["--fsdp"]], ids=["ddp", "fsdp2"])
class TestSeveralRanks:
    @pytest.fixture(autouse=True)
    def supported(self, wrapper):
        if wrapper and torch.__version__ < "2.6":
            pytest.skip("needs torch 2.6")

    @sanitizes
    def test_a_tolerated_label_on_one_rank_gives_every_rank_stock_torchs_weights_with_it_ignored(self, wrapper):
        stock = torchrun(*wrapper, "--bad-rank=1", "--label=-100", env={"GPUGUARD_DISABLE": 1}).stdout
        ours = torchrun(*wrapper, "--bad-rank=1", "--tolerate=1", env={"GPUGUARD_CHECKS": "all"})
        assert sorted(ours.stdout.splitlines()) == sorted(stock.splitlines())
        first, second = re.findall("sum to (.*)", ours.stdout)
        assert (first, stock.count("loss")) == (second, 10)
        assert ours.stderr.count("gpuguard: tolerated bad targets (1 of 1)") == 1

    def test_one_bad_rank_is_named_and_ends_the_job(self, wrapper):
        stderr = torchrun(*wrapper, "--bad-rank=1", status=1).stderr
        assert "cross_entropy got target 10" in stderr
        assert f"1 of 2, on {socket.gethostname()}. Do not skip the batch on this rank alone" in stderr
