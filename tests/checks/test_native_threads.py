"""An extension may hold the GIL while its own threads index, which hangs if they reach a hook."""

import signal
import sys

import pytest
from helpers import build_torch_extension, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    pytest.mark.skipif(sys.platform != "linux", reason="the build is written for Linux"),
]

EXTENSION = """
#include <ATen/core/Tensor.h>
#include <ATen/ops/index_ops.h>
#include <ATen/ops/index_select_ops.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>
#include <thread>
extern "C" void index_in_a_thread(bool cuda, bool infers) {
  std::thread([=] {
    auto ids = at::zeros({3}, at::device(cuda ? at::kCUDA : at::kCPU).dtype(at::kLong));
    c10::InferenceMode mode(infers);
    at::_ops::index_select::call(ids, 0, ids);
    at::_ops::index_Tensor::call(ids, c10::List<std::optional<at::Tensor>>({ids}));
  }).join();
}
"""

JOB = """
import ctypes, signal, torch, gpuguard

def index(what, *, cuda, infers=False, seconds=60):
    signal.alarm(seconds)
    ctypes.PyDLL(LIBRARY).index_in_a_thread(cuda, infers)  # PyDLL keeps the GIL.
    signal.alarm(0)
    print(what, flush=True)

gpuguard.install()
weight = torch.empty(1, device="cuda", requires_grad=True)
index("CPU", cuda=False)
index("CUDA", cuda=True)
torch.optim.SGD([weight])
index("CPU in training", cuda=False)
index("InferenceMode in training", cuda=True, infers=True)
gpuguard.install(watch="gather,sampling")
index("CUDA in training, opted out", cuda=True)
gpuguard.install()
index("CUDA in training", cuda=True, seconds=2)
"""


def test_only_cuda_tensors_in_a_program_that_trains_reach_a_hook(tmp_path):
    library = build_torch_extension(EXTENSION, tmp_path)
    # The simulator computes in Python, which would hang stock torch too. The last call shows that this test can fail.
    done = python(f"LIBRARY = {str(library)!r}", JOB, env={"SIMULATOR_NUMERICS": "0"}, status=-signal.SIGALRM)
    expected = ["CPU", "CUDA", "CPU in training", "InferenceMode in training", "CUDA in training, opted out"]
    assert done.stdout.splitlines() == expected
