"""The catalogue, explain() on texts, and `gpuguard explain` on logs as people have them."""

import subprocess
import sys
import time

import pytest
from helpers import cli, flat, needs
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuguard import explain
from gpuguard._explain import reading, scan, words
from gpuguard._explain.catalogue import ENTRIES

ASSERT = "RuntimeError: CUDA error: device-side assert triggered"
THREAD = (
    "../aten/src/ATen/native/cuda/Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: block: [0,0,0], "
    "thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed."
)
THC_719 = (
    r"THCudaCheck FAIL file=..\aten\src\THC\THCCachingHostAllocator.cpp line=278 error=719 : unspecified launch failure"
)
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
NCCL = "[rank0]:[E ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"
WARNING = "UserWarning: Specified kernel cache directory could not be created! This disables kernel caching."

SPELLINGS = [
    (ASSERT, "device-side assert", True),
    (THREAD, "device-side assert", True),
    ("cuda runtime error (59) : device-side assert triggered at THCTensorCopy.c:20", "device-side assert", True),
    ("CUDARuntimeError: cudaErrorAssert: device-side assert triggered", "device-side assert", True),
    ("RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered", "illegal memory access", True),
    ("CUDADriverError: CUDA_ERROR_ILLEGAL_ADDRESS", "illegal memory access", True),
    (THC_719, "launch failure", True),
    ("cuda runtime error (4) : unspecified launch failure", "launch failure", True),
    ("cuda runtime error (6) : the launch timed out and was terminated", "launch timeout", True),
    ("torch.AcceleratorError: CUDA error: misaligned address", "misaligned access", True),
    ("CUDA error: an illegal instruction was encountered", "illegal instruction", True),
    ("CUDA error: uncorrectable ECC error encountered", "memory hardware error", True),
    ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB.", "GPU memory exhausted", False),
    ("Out of memory allocating 1,073,741,824 bytes (allocated so far: 0 bytes).", "GPU memory exhausted", False),
    ("CUDA error: no kernel image is available for execution on the device", "no kernel for this GPU", False),
    ("CUDA error: the provided PTX was compiled with an unsupported toolchain.", "PTX too new", False),
    ("The NVIDIA driver on your system is too old (found version 11040).", "driver too old or missing", False),
    ("RuntimeError: No CUDA GPUs are available", "no GPU", False),
    ("Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized", "fabric manager", False),
    ("Error 803: system has unsupported display driver / cuda driver combination", "driver mismatch", False),
    ("Error 804: forward compatibility was attempted on non supported HW", "compatibility driver", False),
    ("CUDA error: invalid device ordinal", "no such device", False),
    ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "GPU busy", False),
    ("Cannot re-initialize CUDA in forked subprocess.", "CUDA after fork", False),
    ("Triton Error [CUDA]: invalid device context", "no context on this thread", False),
    ("CUDA error: operation not permitted when stream is capturing", "wait during graph capture", False),
    ("RuntimeError: CUDA error: unknown error", "unknown fault", True),
    ("CUDA error: invalid configuration argument", "launch too large", False),
    ("CUDA error: invalid resource handle", "refused call", False),
    (CUBLAS, "cuBLAS failure", False),
    ("cublas runtime error : library not initialized at THCGeneral.cpp:383", "cuBLAS failure", False),
    ("RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "cuDNN failure", False),
    ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear", "unsupported by cuDNN", False),
    (NCCL, "NCCL timeout", True),
    ("DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1275, unhandled system error", "NCCL failure", True),
    (r"OSError: [WinError 123] 'C:\\me/.cupy/jitify_cache/jitify_<unknown>_2.json'", "jitify cache name", False),
    ("PermissionError: [Errno 13] Permission denied: '/.triton'", "unwritable cache", False),
    ("OSError: [Errno 122] Disk quota exceeded: '/home/a/.cache/torch_extensions'", "unwritable cache", False),
    ("ImportError: /tmp/x/launcher.so: failed to map segment from shared object", "noexec cache", False),
    ("KeyError: 'getpwuid(): uid not found: 1000650000'", "uid without an account", False),
    ("OSError: /tmp/torchinductor_a/x.so: invalid ELF header", "damaged cache entry", False),
    ("train.py: error: unrecognized arguments: CUDA_LAUNCH_BLOCKING=1", "blocking as an argument", False),
    (WARNING, "kernel cache unavailable", False),
    ("Attempting to run cuBLAS, but there was no current CUDA context!", "context warning", False),
]  # fmt: skip


@pytest.mark.parametrize(("text", "name", "fatal"), SPELLINGS, ids=lambda value: str(value)[:40])
def test_each_spelling_is_known(text, name, fatal):
    found = explain(text)
    assert (found.name, found.fatal) == (name, fatal)
    assert ("Restart the process" in found.advice) == fatal
    assert "trusted" in found.cause or "not affected" in found.cause
    assert explain(RuntimeError(text)).name == name


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ValueError: loss is 719",
        "PermissionError: [Errno 13] Permission denied: '/data/train.csv'",
        "MemoryError: out of memory",
        "a.out: main.c:3: main: Assertion `x > 0' failed.",
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
    ],
)
def test_other_text_is_not_explained(text):
    assert explain(text) is None


def test_no_explanation_reads_as_a_failure_itself():
    for entry in ENTRIES:
        assert explain(str(words.explanation(scan.Match(entry, 1, ""), in_this_process=False))) is None, entry.name


def test_a_status_that_can_hide_an_assert_says_so():
    assert "hides an earlier device-side assert" in explain(CUBLAS).cause


def test_an_assertion_line_names_the_group_that_covers_it():
    found = explain(f"{ASSERT}\n{THREAD}")
    assert "class label" in found.cause
    assert '"losses"' in found.advice


def test_a_cause_is_followed_but_an_unrelated_context_is_not():
    wrapper, unrelated = ValueError("the step failed"), KeyError("x")
    wrapper.__cause__ = unrelated.__context__ = RuntimeError(ASSERT)
    wrapper.__cause__.__cause__ = wrapper
    assert explain(wrapper).fatal
    assert explain(unrelated) is None


def test_a_cuda_error_is_explained_by_the_one_it_interrupted():
    later = RuntimeError("CUDA error: unspecified launch failure")
    alone, earlier = explain(later), RuntimeError(ASSERT)
    later.__context__ = earlier
    assert explain(later) == explain(earlier) != alone


def test_an_error_with_no_context_is_scanned_once(monkeypatch):
    scans = []
    monkeypatch.setattr(reading, "first_failure", lambda parts: scans.append(parts) or scan.first_failure(parts))
    assert explain(RuntimeError(ASSERT)).fatal
    assert len(scans) == 1


def test_a_wrong_argument_gets_a_clear_error():
    with pytest.raises(TypeError, match="not int"):
        explain(719)


@needs("cupy")
def test_cupys_own_exceptions():
    import cupy

    assert explain(cupy.cuda.runtime.CUDARuntimeError(719)).name == "launch failure"
    assert explain(cupy.cuda.memory.OutOfMemoryError(2**30, 0, 0)).name == "GPU memory exhausted"


def test_the_answer_does_not_depend_on_noise_or_on_where_the_chunks_end():
    noise = st.text("abc \r\n\t\x1b[;0m%|\u2588", max_size=50)

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(SPELLINGS), noise, noise, st.integers(1, 200), st.sampled_from(["utf-8", "utf-16"]))
    def check(spelling, before, after, size, encoding):
        data = f"{before}\n{spelling[0]}\n{after}".encode(encoding)
        match = scan.first_failure(data[at : at + size] for at in range(0, len(data), size))
        assert match.entry.name == spelling[1]
        assert match.line.isprintable()

    check()


LOG = f"{WARNING}\nepoch 1\n{NCCL}\n{CUBLAS}\n{THC_719}\n{ASSERT}\n"
FORMS = {
    "plain": LOG.encode(),
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "utf-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": LOG.encode("utf-16-be"),
    "ranks": LOG.replace("\n", "\n[rank3]: ").encode(),
    "colour": LOG.replace("launch", "\x1b[1;31mlaunch\x1b[0m").encode(),
    "progress bar": LOG.replace("THCudaCheck", " 5%|#|\r 6%|#|\rTHCudaCheck").encode(),
    "undecodable": LOG.encode().replace(b"FAIL ", b"FAIL \xff\xc3 \x07\x1b]0;title\x07 \xc2\x9b "),
    "wrapped": LOG.replace("launch ", "launch\n    ").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_command_explains_the_first_real_failure(form, tmp_path):
    (log := tmp_path / "job.log").write_bytes(FORMS[form])
    text = cli("explain", log).stdout
    assert text.replace("[rank3]: ", "").startswith("line 5: THCudaCheck FAIL")
    assert "gpuguard: launch failure" in text
    assert text.replace("\n", "").isprintable()


def test_the_command_reads_standard_input():
    assert "a class label is out of range" in flat(cli("explain", input=f"{THREAD}\n{CUBLAS}").stdout)


def test_no_match_and_a_missing_file_get_one_line_and_their_own_status(tmp_path):
    outcomes = cli("explain", input="all is well", status=1), cli("explain", tmp_path / "gone", status=2)
    assert [(done.stdout, done.stderr.count("\n")) for done in outcomes] == [("", 1)] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "filler", [b"step 1 loss 0.5 cuda:0 ", b"\x1b[ out of Permission denied "], ids=["tame", "hard"]
)
def test_one_endless_line_takes_linear_time_and_little_memory(filler):
    def cost(megabytes):
        program = "import gpuguard._cli as cli; cli.main(['explain']); print(open('/proc/self/status').read())"
        started = time.monotonic()
        with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            for _ in range(megabytes):
                child.stdin.write(filler * (2**20 // len(filler)))
            text = child.communicate(ASSERT.encode())[0].decode()
        assert "gpuguard: device-side assert" in text
        return time.monotonic() - started, int(text.split("VmHWM:")[1].split()[0])

    (short, _), (long, kilobytes) = cost(16), cost(128)
    assert kilobytes < 100_000
    assert long < 8 * short * 3
