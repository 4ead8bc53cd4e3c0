"""An extension's own threads may call a checked operator while Python exits."""

import sys

import pytest
from helpers import INSTALL, build_torch_extension, needs_version, python

SERVICE = """
#include <ATen/core/TensorBody.h>
#include <ATen/ops/embedding_ops.h>
#include <ATen/ops/zeros.h>
#include <atomic>
#include <cstdio>
#include <thread>
struct Service {
  at::Tensor table = at::zeros({4, 2}), ids = at::zeros({3}, at::kLong), first = lookup();
  std::atomic<bool> stop{false};
  std::thread thread{[this] {
    while (!stop) {
      lookup();
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    std::puts("results saved");
  }};
  at::Tensor lookup() { return at::_ops::embedding::call(table, ids, -1, false, false); }
  ~Service() { stop = true; thread.join(); }
};
extern "C" void start() { static Service service; }
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the build is written for Linux")
@needs_version("torch", "2.4")
def test_a_native_thread_finishes_its_work(tmp_path):
    library = build_torch_extension(SERVICE, tmp_path)
    job = f"import ctypes, time, torch; ctypes.CDLL({str(library)!r}).start(); time.sleep(0.2)"
    as_before_torch_2_9 = "import torch; gpuguard._torch.hooks.CAN_HOLD_KERNELS = False"
    for set_up in ("", as_before_torch_2_9):
        done = python(INSTALL, set_up, job)
        assert (done.stdout, done.stderr) == ("results saved\n", "")


@needs_version("torch", "2.4")
def test_an_exit_handler_that_was_registered_first_is_still_checked():
    done = python(
        """
        import atexit
        atexit.register(lambda: torch.nn.functional.embedding(torch.tensor([5]), torch.zeros(2, 1)))
        import torch
        """,
        INSTALL,
    )
    assert "embedding got id 5" in done.stderr
