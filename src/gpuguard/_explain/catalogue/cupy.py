"""What to say instead where the program uses CuPy, since the other entries are written for training with torch."""

import re

from .. import cupy_wheels
from ..error_evidence import Evidence
from .entry import Entry, Rerun, Text

_SYNCHRONIZE = "Call cupy.cuda.Device().synchronize() before it, to see whether an earlier kernel has failed."
_OWN_KERNEL = "a RawKernel, an ElementwiseKernel or an extension"
_FIT_CUDNN = "Install the cuDNN that this CuPy supports, and take any other out of {library_path}."


def _right_wheel(evidence: Evidence) -> str:
    advice = evidence.process and cupy_wheels.advice_for_this_process()
    return advice or "CuPy's wheel must be the one for the machine's CUDA. `gpuguard doctor`, run there, names it."


def _find_the_library(evidence: Evidence) -> str:
    if re.search(r"libcuda\.so|-lcuda\b|nvcuda\.dll", evidence.text):
        return "That one comes with the NVIDIA driver. Check nvidia-smi, and that the container has --gpus all."
    return f"{_right_wheel(evidence)} If the library is installed, add its folder to {{library_path}}."


def _after_the_wheel(advice: str) -> Text:
    return lambda evidence: f"{_right_wheel(evidence)} {advice}"


#: The cause and the advice, by the entry's name. None keeps the entry's own.
_WORDING: dict[str, tuple[Text | None, Text | None]] = {
    "device-side assert": (
        f"An assert failed in a GPU kernel, probably in {_OWN_KERNEL}. CuPy's own indexing never asserts.",
        "The Assertion line on stderr names the kernel and its condition.",
    ),
    "illegal memory access": (
        f"A kernel read or wrote outside its memory. Usual causes are {_OWN_KERNEL}, and an array on another GPU.",
        "Check the kernel's bounds, and that its arguments have the dtypes and the layout that it expects. "
        "compute-sanitizer names the kernel.",
    ),
    "misaligned access": (None, "Pass a .copy() of the view, and check that the dtypes are those of the kernel."),
    "GPU memory exhausted": (
        "The GPU has no room for another of CuPy's arrays.",
        "Look in nvidia-smi for other processes. Check the shapes at that line for a broadcast that you did not "
        "intend. Delete the arrays that you no longer need, use a smaller dtype, or work in chunks.",
    ),
    "host memory exhausted": (None, "Ask for more, as with Slurm's --mem, or hold less data in memory."),
    "shared memory too small": (
        "/dev/shm is too small or full. NCCL passes data through it, and a container gets only 64 MB by default.",
        "See `df -h /dev/shm`. Start Docker with --shm-size=8g or --ipc=host.",
    ),
    **{
        f"{library} failure": (
            f"{library} could not start or run. That often hides an earlier fault in a kernel.",
            f"{_SYNCHRONIZE} If none has, the GPU's memory may be full.",
        )
        for library in ("cuBLAS", "cuDNN", "cuFFT")
    },
    "unsupported by cuBLAS": (
        "cuBLAS refuses these sizes or this dtype on this GPU, or it is not the cuBLAS that CuPy was built for.",
        None,
    ),
    **dict.fromkeys(("mixed cuDNN installs", "cuDNN lacks this GPU", "cuDNN does not fit CUDA"), (None, _FIT_CUDNN)),
    "unsupported by cuDNN": (None, "Check the arrays' shapes, dtypes and layout at that line."),
    "ranks share a GPU": (None, "Call cupy.cuda.Device(local_rank).use() first. Start no more ranks than GPUs."),
    "library not found": ("A library that CuPy needs could not be loaded. The line names it.", _find_the_library),
    "library mismatch": ("CUDA libraries of different versions were loaded together.", _find_the_library),
    "Python headers missing": ("A compiler needs Python's headers, and they are not installed.", None),
    "CUDA headers missing": (None, _after_the_wheel("Point CUDA_PATH at a toolkit of that version, with its headers.")),
    "CUDA toolkit missing": (
        "This kernel is compiled with nvcc, which CuPy does not bring.",
        "Install the CUDA toolkit in the version of CuPy's wheel, and point CUDA_PATH at it.",
    ),
    **dict.fromkeys(
        ("no kernel for this GPU", "compiler lacks this GPU"),
        (
            "CuPy's wheel, or the CUDA with which it compiles kernels, does not support this GPU's architecture.",
            "Install a CUDA toolkit that supports this GPU, and the CuPy wheel for it. `gpuguard doctor` names that.",
        ),
    ),
    "driver too old or missing": (None, _after_the_wheel("Check nvidia-smi. A container needs --gpus all.")),
    "damaged cache entry": (None, "`gpuguard doctor` names truncated files, and the command that removes each."),
    "CUDA after fork": (None, "Use the 'spawn' start method, or keep CuPy out of the parent until it has forked."),
    "launch too large": (None, "Check the launch's grid and block. Neither may be 0, or beyond the device's limits."),
    "no context on this thread": (
        "A thread called the driver before any CUDA context was current on it.",
        "In that thread, call gpuguard.bind_context(device) first.",
    ),
    "wait during graph capture": (None, "Move .get(), printing and data-dependent shapes out of the captured region."),
    "broken graph capture": (None, "Look for an earlier error, and for .get() or printing in the captured region."),
}

ENTRIES = (
    Entry(
        "GPU memory exhausted",
        "out of memory allocating",
        "CuPy's memory pool has a limit, and could not make the allocation within it.",
        "Raise or remove the limit. It comes from CUPY_GPU_MEMORY_LIMIT, or from the pool's set_limit().",
        must_match="limit set to: ",
    ),
)


def fitted_to_cupy(entry: Entry, evidence: Evidence) -> Entry:
    """Return the entry in CuPy's words if those apply. Beside torch, an asynchronous error may be either library's."""
    is_cupys = evidence.is_without_torch or (evidence.was_raised_by_cupy and not entry.asynchronous)
    if not is_cupys or entry in ENTRIES or not entry.phrases:
        return entry
    cause, advice = _WORDING.get(entry.name, (None, None))
    # No check of gpuguard's finds the value behind a fault in CuPy, so a second run can only find the line.
    rerun = (lambda evidence: Rerun()) if entry.rerun else None
    return entry._replace(cause=cause or entry.cause, advice=advice or entry.advice, rerun=rerun)
