"""Each failure that the catalogue knows, and the advice that it gives."""

import ctypes
import errno
import importlib.util
import mmap
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import needs, needs_version
from sample_logs import (
    ASSERT,
    CUBLAS,
    NCCL,
    OOM,
    PACKAGES,
    THC_719,
    THREAD,
    WARNING,
    uncaught,
)

import gpuguard
from gpuguard import explain
from gpuguard._caches.repair import CachesGuard
from gpuguard._diagnose.notes.advise import STEPS, explain_failure
from gpuguard._explain.catalogue import ENTRIES
from gpuguard._explain.error_evidence import Evidence
from gpuguard._explain.failure import Failure

NO_IMAGE = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
DENIED = "PermissionError: [Errno 13] Permission denied"
GCC = "subprocess.CalledProcessError: Command '['gcc', '/tmp/a/cuda_utils.c']' returned non-zero exit status 1."
COMPILED_FOR_THE_CPU = "index out of bounds in compiled code"
UNWRITTEN = "checkpoint not written"
SAME_GPU = (
    "Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration."
)
CUBINS = uncaught(f"{DENIED}: '{PACKAGES}/flashinfer_cubin/cubins/flashinfer'", f"{PACKAGES}/flashinfer/jit/a.py")

MESSAGES = [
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
    ("cuda runtime error (30) : unknown error at /build/aten/src/THC/THCGeneral.cpp:51", "CUDA cannot start", False),
    ("THCudaCheck FAIL file=aten/src/THC/THCGeneral.cpp line=47 error=999 : unknown error", "CUDA cannot start", False),
    ("cuda runtime error (30) : unknown error at THC/generic/THCTensorCopy.c:20", "unknown fault", True),
    ("cuda runtime error (11) : invalid argument at THCGeneral.cpp:383", "refused call", False),
    ("cuda runtime error (2) : out of memory at THCGeneral.cpp:51", "GPU memory exhausted", False),
    ("[enforce fail at inline_container.cc:778] . PytorchStreamWriter failed writing file data/0", UNWRITTEN, False),
    ("what():  [enforce fail at inline_container.cc:603] . unexpected pos 704 vs 598", UNWRITTEN, False),
    ("SafetensorError: Error while serializing: I/O error: No space left on device (os error 28)", UNWRITTEN, False),
    ("cublas runtime error : library not initialized at THCGeneral.cpp:383", "cuBLAS failure", False),
    ("RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "cuDNN failure", False),
    ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear", "unsupported by cuDNN", False),
    (NCCL, "NCCL timeout", False),
    ("DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1275, unhandled system error", "NCCL failure", False),
    (r"OSError: [WinError 123] 'C:\\me/.cupy/jitify_cache/jitify_<unknown>_2.json'", "jitify cache name", False),
    ("PermissionError: [Errno 13] Permission denied: '/.triton'", "unwritable cache", False),
    ("OSError: [Errno 122] Disk quota exceeded: '/home/a/.cache/torch_extensions'", "unwritable cache", False),
    ("ImportError: /tmp/x/launcher.so: failed to map segment from shared object", "noexec cache", False),
    ("KeyError: 'getpwuid(): uid not found: 1000650000'", "uid without an account", False),
    ("OSError: /tmp/torchinductor_a/x.so: invalid ELF header", "damaged cache entry", False),
    ("train.py: error: unrecognized arguments: CUDA_LAUNCH_BLOCKING=1", "blocking as an argument", False),
    (WARNING, "kernel cache unavailable", False),
    ("Attempting to run cuBLAS, but there was no current CUDA context!", "context warning", False),
    ("RuntimeError: Triton Error [CUDA]: context is destroyed", "context destroyed", False),
    ("failed call to cuInit: CUDA_ERROR_UNKNOWN: unknown error", "CUDA cannot start", False),
    ("Unexpected error from cudaGetDeviceCount(). Error 2: out of memory", "CUDA cannot start", False),
    ("RuntimeError: CUDA driver error: unknown error", "driver call failed", False),
    (f"Process group watchdog thread terminated with exception: {ASSERT[14:]}", "device-side assert", True),
    ("ImportError: libcudnn.so.9: cannot open shared object file: No such file", "library not found", False),
    ("Could not load library cudnn_ops64_9.dll. Error code 126", "library not found", False),
    (r'OSError: [WinError 126] Error loading "C:\env\torch\lib\fbgemm.dll"', "library not found", False),
    ("ImportError: libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent", "MKL too new", False),
    ("ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1", "library mismatch", False),
    ("libc.so.6: version `GLIBC_2.32' not found (required by /a/flash.so)", "system library too old", False),
    ("ImportError: libtorch_cuda.so: failed to map segment from shared object", "library cannot be mapped", False),
    ("OSError: CUDA_HOME environment variable is not set.", "CUDA toolkit missing", False),
    ("RuntimeError: Failed to find C compiler. Please specify via CC", "compiler missing", False),
    ("RuntimeError: Ninja is required to load C++ extensions", "ninja missing", False),
    ("detected CUDA version (11.8) mismatches the version that was used to compile", "CUDA toolkit mismatch", False),
    ("RuntimeError: Library libcublas.so.12 is not found or cannot be loaded", "library not found", False),
    ("RuntimeError: nvrtc: error: failed to open libnvrtc-builtins.so.12.1.", "library not found", False),
    (GCC, "Triton cannot compile", False),
    ("RuntimeError: cannot cache function 'f': no locator available for file '/a/b.py'", "unwritable cache", False),
    (r'Catastrophic error: cannot open source file "C:\Users\Ünal\Temp\a.cubin.cu"', "non-ASCII temp folder", False),
    ("RuntimeError: kernel, a.cpp:23, index out of bounds: 0 <= tmp21 < 3L", COMPILED_FOR_THE_CPU, False),
    ("RuntimeError: index out of bounds: 0 <= tmp5 < ks0", COMPILED_FOR_THE_CPU, False),
    ("cuDNN error: CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED", "mixed cuDNN installs", False),
    ("cudnnFinalize failed cudnn_status: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH", "mixed cuDNN installs", False),
    ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE", "mixed cuDNN installs", False),
    ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH", "cuDNN lacks this GPU", False),
    ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER", "driver too old for cuDNN", False),
    ("cuDNN error: CUDNN_STATUS_BAD_PARAM_STREAM_MISMATCH", "wrong stream for cuDNN", False),
    ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED_CUDART", "cuDNN failure", False),
]  # fmt: skip
#: These come from a compiler, a library or the system.
PRINTED = [
    ('/tmp/a/b.cubin.cu(2): catastrophic error: cannot open source file "cuda_runtime.h"', "CUDA headers missing"),
    (r'C:\Temp\b.cubin.cu(2): catastrophic error: cannot open source file "cuda_fp16.h"', "CUDA headers missing"),
    ('program(18): catastrophic error: could not open source file "cuda_fp16.h"', "CUDA headers missing"),
    ("nvcc fatal   : Unsupported gpu architecture 'compute_120'", "compiler lacks this GPU"),
    ("a.h:5:10: fatal error: cusparse.h: No such file or directory", "CUDA headers missing"),
    ("/tmp/a/cuda_utils.c:5:10: fatal error: Python.h: No such file or directory", "Python headers missing"),
    ("C:/Temp/a/cuda_utils.c:14: error: include file 'Python.h' not found", "Python headers missing"),
    ("/usr/bin/ld: cannot find -lcuda: No such file or directory", "library not found"),
    ("n1:7:9 [0] NCCL WARN Call to posix_fallocate failed : No space left on device", "shared memory too small"),
    ("NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9637892 bytes", "shared memory too small"),
    ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", "shared memory too small"),
    ("RuntimeError: unable to write to file </torch_1_2_0>: No space left on device (28)", "shared memory too small"),
    ("srun: error: cuda-node-03: task 0: Out Of Memory", "host memory exhausted"),
    ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "host memory exhausted"),
    ("ERROR: Unexpected segmentation fault encountered in worker.", "worker crashed"),
    ("srun: error: triton: tasks 0-3: Out Of Memory", "host memory exhausted"),
    ("slurmstepd-cuda01: error: Detected 1 oom_kill event in StepId=7.batch.", "host memory exhausted"),
    ("ncclInvalidUsage: Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000", "ranks share a GPU"),
    (f"n1:7:9 [0] init.cc:9 NCCL WARN {SAME_GPU}", "ranks share a GPU"),
    ("n1:7:9 [0] NCCL WARN Bootstrap : no socket interface found", "no network for NCCL"),
    ("n1:7:9 [0] NCCL WARN Failed to CUDA calloc 10485760 bytes", "GPU memory exhausted"),
]  # fmt: skip


def test_each_message_is_known():
    for text, name, fatal in [*MESSAGES, *((text, name, False) for text, name in PRINTED)]:
        for explanation in explain(text), explain(RuntimeError(text)):
            assert explanation and (explanation.name, explanation.fatal) == (name, fatal), text
            assert ("Restart the process" in explanation.advice) == fatal


@pytest.mark.parametrize(
    ("text", "words"),
    [(ASSERT, "line cannot be trusted"), (CUBLAS, "line cannot be trusted"), (OOM, "line can be trusted")],
)
def test_the_cause_says_whether_the_tracebacks_line_is_right(text, words):
    assert words in explain(text).cause


def test_a_message_with_no_traceback_gets_no_word_on_one():
    for text in (WARNING, *(text for text, _ in PRINTED)):
        assert "traceback" not in explain(text).cause, text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ValueError: loss is 719",
        f"{DENIED}: '/data/train.csv'",
        uncaught(f"{DENIED}: '/data/a.csv'", f"{PACKAGES}/gpuguard/_api.py", "/home/a/data.py"),
        uncaught(f"{DENIED}: '/data/a.csv'", f"{PACKAGES}/torch/_inductor/utils.py", "/home/a/data.py"),
        "MemoryError: out of memory",
        "SyntaxError: unexpected positional argument",
        "OSError: [Errno 28] No space left on device: 'log.txt'",
        "thread 'main' panicked: index out of bounds: the len is 3 but the index is 5",
        "cuda-node-03 sqlite3.OperationalError: out of memory",
        "/home/a/cuda/build/tool: misaligned address",
        "triton-07 mount: device is busy or unavailable",
        "a.out: main.c:3: main: Assertion `x > 0' failed.",
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
        "ImportError: libcurl.so.4: cannot open shared object file: No such file or directory",
        "FileNotFoundError: [Errno 2] No such file or directory: '/data/cuda.hdf5'",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 131072",
        "tensorflow.python.framework.errors_impl.OutOfRangeError: End of sequence",
    ],
)
def test_other_text_is_not_explained(text):
    assert explain(text) is None


def test_no_explanation_reads_as_a_failure_itself():
    failures = [Failure(entry, Evidence(path)) for entry in ENTRIES for path in ("/home/a", r"C:\me")]
    made = [explain_failure(failure) for failure in failures]
    for explanation in [*made, *(explain(text) for text, *_ in MESSAGES + PRINTED)]:
        assert explain(str(explanation)) is None, explanation.name
        assert "{" not in str(explanation)


@needs("nvidia.cu13")
def test_an_error_is_fatal_if_and_only_if_nvidias_headers_call_it_sticky():
    folder = Path(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0])
    runtime = ctypes.CDLL(str(next(folder.glob("lib/libcudart.so*"))))
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    headers = "".join((folder / "include" / name).read_text() for name in ("cuda.h", "driver_types.h"))
    errors = re.findall(r"/\*\*((?:(?!\*/).)*)\*/\s*((?:CUDA_ERROR_|cudaError)\w+)\s*=\s*(\d+)", headers, re.DOTALL)
    codes = {int(code) for comment, _, code in errors if "relaunched" in comment} | {214, 220}
    assert {700, 710, 810, 911} < codes
    for _, name, code in errors:
        for text in name, f"CUDA driver error: {runtime.cudaGetErrorString(int(code)).decode()}":
            explanation = explain(RuntimeError(text))
            if int(code) not in (53, 999):  # One is a retired name for 719, and of the other the headers say nothing.
                assert bool(explanation and explanation.fatal) == (int(code) in codes), text


def installed_file(package, pattern):
    folders = importlib.util.find_spec(package).submodule_search_locations
    return next(path for folder in folders for path in Path(folder).glob(pattern))


@needs("nvidia.cudnn")
def test_each_specific_status_of_cudnn_is_known():
    header = installed_file("nvidia.cudnn", "include/cudnn_graph*.h").read_text()
    statuses = re.findall(r"(CUDNN_STATUS_(?:BAD_PARAM|NOT_SUPPORTED|SUBLIBRARY)_\w+) += \d+, /\*\*< ([^.]+)", header)
    if not statuses:
        pytest.skip("this cudnn_graph.h does not document its statuses")
    for status, _ in statuses:
        assert "cuDNN refuses the call" in explain(f"RuntimeError: cuDNN error: {status}").cause


@needs("nvidia.nccl")
def test_the_installed_nccls_words_for_two_ranks_on_one_gpu():
    with installed_file("nvidia.nccl", "lib/libnccl.so*").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = max(library.find(words) for words in (b"Multiple Ranks are", b"Duplicate GPU"))
    words = library[start : library.find(b"\0", start)].decode()
    error = f"DistBackendError: NCCL error in: a.cpp:9, invalid usage\nncclInvalidUsage: \nLast error:\n{words}"
    for explanation in explain(uncaught(error)), explain(RuntimeError(error)):
        assert "set_device(local_rank)" in explanation.advice


#: What torch's kernels assert, and a word of its meaning.
ASSERTED = {
    "t >= 0 && t < n_classes": "class label",
    "cur_target >= 0 && cur_target < n_classes": "class label",
    'target_k >= 0 && target_k < dim && "target index is out of bounds"': "class label",
    "input_val >= zero && input_val <= one": "binary_cross_entropy",
    "target_val >= zero && target_val <= one": "binary_cross_entropy",
    'index >= 0 && index < num_weights && "embedding_renorm_: index out of bounds"': "embedding id",
    '!has_invalid_index && "Invalid input index in EmbeddingBag: index out of range [0, numRows)"': "embedding id",
    "end >= begin": "offsets",
    "srcIndex < srcSelectDimSize": "embedding id, or an index",
    'ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"': "embedding id, or an index",
    "probability tensor contains either `inf`, `nan` or element < 0": "probability",
    "invalid multinomial distribution (sum of probabilities <= 0)": "probability",
    "0 <= p4 && p4 <= 1": "probability",
    "0 <= p1 && p1 <= 1": "probability",
    "!(val < zero)": "probability",
    "sum > accZero": "probability",
    'lambda >= 0 && "invalid Poisson rate, expected rate to be non-negative"': "Poisson",
    'idx_dim >= 0 && idx_dim < index_size && "index out of bounds"': "gather or scatter",
    'ind >= 0 && ind < self_dim_size && "tma scatter add index out of bounds"': "gather or scatter",
    '-sizes[i] <= index && index < sizes[i] && "index out of bounds"': "Here an index is",
    'idx < numel && idx >= -numel && "cuda_take_put_kernel() index out of bounds"': "Here an index is",
    'idx >= -self_dim_size && idx < self_dim_size && "index out of bounds"': "Here an index is",
    'idx >= 0 && idx < self_dim_size && "index_copy_(): index out of bounds"': "Here an index is",
    'idx >= -size && idx < size && "index_select(): index out of bounds"': "Here an index is",
    "dstIndex < dstAddDimSize": "Here an index is",
    "totalElements <= srcSize": "masked_scatter",
    "maxind >= 0 && maxind < outputImageSize": "max_unpool",
    "repeat >= 0 && start >= 0 && end <= result_size": "repeat_interleave",
    "result_size == cumsum_ptr[size - 1]": "repeat_interleave",
    "index out of bounds: 0 <= tmp4 < 32000": "compiled graph",
}


def test_each_assertion_has_one_meaning_whatever_the_kernels_signature_says():
    kernel = "a.cu:9: lambda [](int)->auto::operator()(embedding, nll_loss): block: [0,0,0], thread: [1,0,0] "
    for expression, meaning in ASSERTED.items():
        for line in (f"{start}Assertion `{expression}` failed." for start in ("", kernel)):
            assert meaning in explain(f"{ASSERT}\n{line}").cause, line
    assert "Here" not in explain(f"{kernel}Assertion `boxes > 0` failed.").cause


@pytest.mark.parametrize(
    ("expression", "call"),
    [
        ("dstIndex < dstAddDimSize", 'gpuguard.install(watch="all")'),
        ("index out of bounds: 0 <= tmp4 < 32000", 'gpuguard.install(watch="all", compiled=True)'),
    ],
)
def test_an_assertion_line_gives_one_call(expression, call):
    assert re.findall(r"gpuguard\.install\(.*?\)", str(explain(f"Assertion `{expression}` failed."))) == [call]


@pytest.mark.parametrize("message", ["input[0] != 0", "Loss is not finite", "target_idx must be below n_classes"])
def test_a_programs_own_assert_async_is_no_bad_label(message):
    line = f"a.cu:112: _assert_async_cuda_kernel: block: [0,0,0], thread: [0,0,0] Assertion `{message}` failed."
    explanation = explain(f"{line}\n{uncaught(ASSERT)}")
    assert explanation.fatal
    assert "A call of torch._assert_async" in explanation.cause
    assert not re.search("label|watch=", str(explanation))
    multinomial = line.replace(message, "probability tensor contains either `inf`, `nan` or element < 0")
    assert "a probability is NaN" in explain(multinomial).cause


def test_a_status_that_can_hide_an_assert_says_so():
    assert "hides an earlier device-side assert" in explain(CUBLAS).cause


def full(free, own, allocated, idle, wanted="2.00 GiB"):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {wanted}. GPU 0 has a total capacity of "
        f"40.00 GiB of which {free} is free. {own} memory in use. Of the allocated memory {allocated} is allocated "
        f"by PyTorch, and {idle} is reserved by PyTorch but unallocated."
    )


OWN = "Including non-PyTorch memory, this process has"
FRAGMENTED = full("1.00 GiB", f"{OWN} 39.00 GiB", "28.00 GiB", "10.00 GiB")
OLD_FORM = (
    "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 16.00 GiB total capacity; 1.00 GiB "
    "already allocated; 5.00 MiB free; 1.20 GiB reserved in total by PyTorch)"
)
LIMITED = full("4.00 GiB", f"{OWN} 400.00 MiB", "80.00 MiB", "0 bytes", "20.00 MiB").replace(
    "Of the allocated", "81.92 MiB allowed; Of the allocated"
)
ASYNC_BACKEND = """torch.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)
Currently allocated     : 20.99 GiB
Requested               : 1.19 GiB
Device limit            : 22.06 GiB
Free (according to CUDA): 8.12 MiB
PyTorch limit (set by user-supplied memory fraction)
                        : 17179869184.00 GiB"""
CUPY_LIMITED = "Out of memory allocating 512 bytes (allocated so far: 0 bytes, limit set to: 9 bytes)."
REJECTED = (
    "CUDA out of memory. Allocation was preemptively rejected because it would exceed per_process_memory_fraction"
)
CACHED = "/home/a b/.cache/torch_extensions/py312_cu128/op"
OLD_SYMBOL = "undefined symbol: _ZN3c105ErrorC2E"
WINDOWS_FILE = r"C:\Users\a\train.py"
ADVICE = {
    "a neighbour": (full("2.00 MiB", f"{OWN} 4.00 GiB", "3.00 GiB", "9.00 MiB"), "Another process holds 36.0", "batch"),
    "old words": (OLD_FORM, "other processes", "job needs more"),
    "its pid in a container": (full("1.00 GiB", "Process 7 has 39.00 GiB", "38.00 GiB", "9.00 MiB"), "batch", "holds"),
    "no fragments": (full("1.00 GiB", f"{OWN} 39.00 GiB", "38.00 GiB", "9.00 MiB"), "batch", "expandable"),
    "fragments": (uncaught(FRAGMENTED), "fragmented: 10.0 GiB is reserved", "Another"),
    "fragments on WSL": (uncaught(FRAGMENTED, "/mnt/c/a/train.py"), "batch", "expandable"),
    "fragments on Windows": (FRAGMENTED + f"\n{WINDOWS_FILE}", "is fragmented", "expandable"),
    "719 on WSL": (uncaught("RuntimeError: CUDA error: unspecified launch failure", "/mnt/c/a.py"), "TdrDelay", "Xid"),
    "a huge tensor": (full("9.00 GiB", f"{OWN} 1.00 GiB", "0 bytes", "0 bytes", "512.00 GiB"), "shapes", "Another"),
    "a fraction": (LIMITED, "memory fraction limits this process", "batch"),
    "a fraction that is not what stops it": (LIMITED.replace("4.00 GiB", "2.00 MiB"), "Another process", "fraction"),
    "a fraction, checked beforehand": (REJECTED, "or this process's share of it", "job needs more"),
    "cudaMallocAsync": (ASYNC_BACKEND, "or this process's share of it", "job needs more"),
    "a message that was cut off": (FRAGMENTED.partition("Of the")[0], "other processes", "job needs more"),
    "CuPy's limit": (CUPY_LIMITED, "CUPY_GPU", "batch"),
    "an absurd size": ("CUDA out of memory. Tried to allocate more than 1EB memory.", "shapes", "batch"),
    "CuPy and an old libstdc++": (
        f"ImportError: libstdc++.so.6: version `GLIBCXX_3.4.29' not found (required by {PACKAGES}/cupy/_core/core.so)",
        "update libstdc++",
        "wheel",
    ),
    "CuPy and no context": ("cupy.cuda.driver.CUDADriverError: invalid device context", "bind_context", "backward"),
    "an embedded Python": ("a.c(5): error C1083: Cannot open include file: 'Python.h'", "`libs` folders", "CUDA_HOME"),
    "FlashInfer's package": (CUBINS, "a copy in FLASHINFER_CUBIN_DIR", "doctor"),
    "compiled for the CPU": ("RuntimeError: index out of bounds: 0 <= tmp21 < 3L", "compiled=True", "launch_blocking"),
    "no sizes": (OOM, "nvidia-smi", "expandable"),
    "719 on Linux": (uncaught("RuntimeError: CUDA error: unspecified launch failure"), "Xid", "Windows"),
    "719 on Windows": (THC_719, "TdrDelay", "dmesg"),
    "cuDNN on Windows": (rf'File "{WINDOWS_FILE}"' + "\nRuntimeError: CUDNN_STATUS_INTERNAL_ERROR", " PATH", "LD_"),
    "WSL": ("RuntimeError: CUDA driver error: unknown error", "Turn expandable segments off", "Restart"),
    "torch, called by xformers": (
        uncaught(NO_IMAGE, f"{PACKAGES}/xformers/a.py", f"{PACKAGES}/torch/nn/functional.py"),
        "torch's build",
        "xformers",
    ),
    "a folder named after a package": (
        f"ImportError: /opt/vllm/lib/python3.12/site-packages/torch/lib/a.so: {OLD_SYMBOL}", "the package", "vllm"
    ),
    "another torch": (
        f"ImportError: {PACKAGES}/flash_attn_2_cuda.cpython-312.so: undefined symbol: _ZN3c105ErrorC2E",
        "a build of flash_attn_2_cuda for this torch",
        "LD_",
    ),
    "the driver's library": ("OSError: libcuda.so.1: cannot open shared object file", "NVIDIA driver", "Reinstall"),
    "a slow rank": (NCCL, "only slow", "launch_blocking"),
    "a dead rank": (f"{uncaught('KeyError: 7')}\n{NCCL}", "line 6 (KeyError: 7, uncaught)", "Restart"),
    "a cached extension": (f"ImportError: {CACHED}/op.so: {OLD_SYMBOL}", f"`{CACHED}`", "wheel"),
    "a cached extension on Windows": (
        uncaught("ImportError: DLL load failed while importing op", r"C:\env\torch\utils\cpp_extension.py"),
        "torch_extensions",
        "Visual",
    ),
    "an extension in the user's own folder": (
        uncaught(f"ImportError: /home/a/src/op.so: {OLD_SYMBOL}", f"{PACKAGES}/torch/utils/cpp_extension.py"),
        "its .so and .o files",
        "/home/a/src",
    ),
    "a project's own torch_extensions": (
        uncaught(f"ImportError: /home/a/torch_extensions/src/op.so: {OLD_SYMBOL}"), "Install a build", "Remove"
    ),
    "a package's own torch_extensions": (
        uncaught(f"ImportError: {PACKAGES}/foo/torch_extensions/op/op.so: {OLD_SYMBOL}"), "build of foo", "Remove"
    ),
    "a build_directory, which may hold sources": (
        uncaught(f"ImportError: /a/torch_extensions/op/op.so: {OLD_SYMBOL}", "/env/torch/utils/cpp_extension.py"),
        "its .so and .o files",
        "its entry",
    ),
    "a cached extension for another CUDA": (
        f"ImportError: {CACHED}/op_v1.so: undefined symbol: __cudaRegisterFatBinaryEnd", f"`{CACHED}`", "reinstall"
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", ADVICE)
def test_the_advice_fits_the_evidence(case):
    text, wanted, unwanted = ADVICE[case]
    explanation = explain(text)
    assert wanted in f"{explanation.cause} {explanation.advice}"
    assert unwanted not in f"{explanation.cause} {explanation.advice}"


def test_a_stale_extension_is_named_in_the_folder_that_the_variable_gives():
    error = ImportError(f"/scratch/built/op/op.so: {OLD_SYMBOL}")
    assert "Remove" not in explain(error).advice
    os.environ["TORCH_EXTENSIONS_DIR"] = "/scratch/built"
    assert "`/scratch/built/op`" in explain(error).advice


def test_an_assert_async_that_inductor_compiled_is_no_bad_label():
    start = f"/tmp/torchinductor_a/ab/c{'a2' * 25}b.py:31: unknown: block: [0,0,0], thread: [0,0,0] Assertion"
    explanation = explain(f"{start} `the loss over n_classes is not finite` failed.")
    assert "A call of torch._assert_async" in explanation.cause and "watch" not in explanation.advice
    assert "compiled=True" in explain(f"{start} `index out of bounds: 0 <= tmp4 < 10` failed.").advice


def test_a_process_that_has_called_install_is_never_told_to():
    errors = [RuntimeError(text) for text, *_ in MESSAGES + PRINTED]
    errors += [
        OSError(CUBINS),
        OSError("No usable temporary directory found"),
        OSError("[WinError 183] '.cupy/a' -> '.cupy/b'"),
    ]
    assert sum("gpuguard.install()" in explain(error).advice for error in errors) >= 10
    for settings in ({}, {"caches": (), "context": False}):
        gpuguard.install(**settings)
        for error in errors:
            assert "gpuguard.install()" not in explain(error).advice, error


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        (f"{DENIED}: '/.triton'", {"caches": "cupy"}, 'caches="all"'),
        ("invalid device context", {"context": False}, "context=True"),
    ],
)
def test_a_setting_is_advised_only_if_it_is_off(text, settings, words):
    gpuguard.install(**settings)
    assert words in explain(RuntimeError(text)).advice
    gpuguard.install()
    assert words not in explain(RuntimeError(text)).advice


@pytest.mark.parametrize(
    ("text", "variable", "before", "after", "words", "rest"),
    [
        ("NCCL error in: a.cpp", "NCCL_DEBUG", "VERSION", "info", "NCCL_DEBUG", "read the first warning"),
        ("failed to extend /dev/shm/nccl-a", "NCCL_SHM_DISABLE", "0", "1", "NCCL_SHM_DISABLE", "--shm-size"),
        ("is killed by signal: Aborted", "PYTHONFAULTHANDLER", "", "1", "PYTHONFAULTHANDLER", "num_workers=0"),
        (CUBINS, "FLASHINFER_CUBIN_DIR", "", "/scratch", "name a copy", "Before 0.6.16"),
        (FRAGMENTED, "PYTORCH_CUDA_ALLOC_CONF", "", "expandable_segments:True", "expandable", "a smaller batch"),
        (FRAGMENTED, "PYTORCH_ALLOC_CONF", "", "expandable_segments: True", "expandable", "a smaller batch"),
        ("CUDNN_STATUS_VERSION_MISMATCH", "LD_LIBRARY_PATH", "/cuda", "", "LD_LIBRARY_PATH", "reinstall it"),
    ],
)
def test_a_variable_is_advised_only_if_that_would_change_it(text, variable, before, after, words, rest, monkeypatch):
    monkeypatch.setattr(Evidence, "on_windows", False)
    monkeypatch.setattr(Evidence, "on_wsl", False)
    monkeypatch.setenv(variable, before)
    assert words in explain(RuntimeError(text)).advice
    monkeypatch.setenv(variable, after)
    advice = explain(RuntimeError(text)).advice
    assert words not in advice and rest in advice
    assert words in explain(f"RuntimeError: {text}").advice  # A log may come from another process.


@needs("torch")
def test_the_workarounds_for_719_leave_out_those_that_are_in_force(monkeypatch):
    import torch

    monkeypatch.setattr(Evidence, "on_wsl", True)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    error = RuntimeError(THC_719)
    assert "LSTMs. Set torch.backends.cudnn.enabled = False. Set CUDA_LAUNCH_BLOCKING=1" in explain(error).advice
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert "LSTMs. Raise TdrDelay" in explain(error).advice


def test_each_step_is_advised_in_its_words_and_is_never_all_of_the_advice(monkeypatch):
    def remedies():
        failures = [Failure(entry, Evidence(FRAGMENTED)) for entry in ENTRIES]
        failures += [Failure(entry, Evidence(THC_719)) for entry in ENTRIES if entry.name == "launch failure"]
        # With these fields, nothing is added to the entry's own advice.
        plain = [replace(each, entry=each.entry._replace(phrases="", fatal=False)) for each in failures]
        return [explain_failure(failure).advice for failure in plain]

    monkeypatch.setattr(sys, "platform", "linux")
    whole = remedies()
    for words in STEPS:
        assert any(words in advice for advice in whole), words
        monkeypatch.setitem(STEPS, words, lambda evidence: True)
    assert list(map(bool, remedies())) == list(map(bool, whole))


@needs_version("triton", "3.5")
@pytest.mark.skipif(sys.platform != "linux", reason="needs to mount")
def test_a_real_build_without_pythons_headers(site, capfd):
    import subprocess
    import sysconfig

    from triton.runtime.build import _build

    site.mount("-t", "tmpfs", "tmpfs", sysconfig.get_path("include"))
    (source := site.work / "cuda_utils.c").write_text("#include <Python.h>\n")
    with pytest.raises(subprocess.CalledProcessError) as failed:
        _build("cuda_utils", str(source), str(site.work), [], [], [], [])
    assert "Python's headers" in explain(failed.value).cause
    assert (
        explain(capfd.readouterr().err + uncaught(f"CalledProcessError: {failed.value}")).name
        == "Python headers missing"
    )


def test_a_permission_error_on_any_known_cache():
    for fragment in (fragment for cache in CachesGuard().caches for fragment in cache.fragments):
        assert explain(PermissionError(errno.EACCES, "Permission denied", f"/home/a/{fragment}")), fragment
    for path in ".cache/flashinfer .cache/vllm .cache/warp .cache/numba .tilelang .nv".split():
        assert explain(f"{DENIED}: '/home/a/{path}'").name == "unwritable cache"
    frames = f"{PACKAGES}/flashinfer/jit/core.py", "<frozen os>", "/usr/lib/python3.12/pathlib.py"
    assert explain(uncaught(f"{DENIED}: '/.cache'", *frames)).name == "unwritable cache"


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


def test_a_wrong_argument_gets_a_clear_error():
    with pytest.raises(TypeError, match="not int"):
        explain(719)


@needs("cupy")
def test_cupys_own_exceptions():
    import cupy

    assert explain(cupy.cuda.runtime.CUDARuntimeError(719)).name == "launch failure"
    assert explain(cupy.cuda.memory.OutOfMemoryError(2**30, 0, 0)).name == "GPU memory exhausted"
