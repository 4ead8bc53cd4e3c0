"""The failures that gpuguard can explain. They are known by their text: CUDA has renumbered its errors.

No cause or advice may quote a spelling, or a log that holds gpuguard's note would match it again.
"""

from enum import IntEnum
from typing import NamedTuple


class Rank(IntEnum):
    """In a log, the first entry of the highest rank is the failure."""

    WARNING = 1
    SYMPTOM = 2  # may only follow from another failure
    REAL = 3


class Entry(NamedTuple):
    name: str
    #: In lower case, separated by |. A space stands for any white space, since terminals wrap lines.
    spellings: str
    cause: str
    advice: str  # may ask for {checks} and {watchdog}
    fatal: bool = False
    #: Whether the error may surface at a later line than the one that caused it.
    late: bool = False
    rank: Rank = Rank.REAL
    #: For spellings that other programs use too: the line must hold one of these.
    near: str = ""


def _fault(name: str, spellings: str, cause: str, advice: str, near: str = "") -> Entry:
    return Entry(name, spellings, cause, advice, fatal=True, late=True, near=near)


def _mask(name: str, spellings: str, cause: str, advice: str) -> Entry:
    cause += " It often hides an earlier device-side assert, such as a bad index or label."
    advice = f"Look for an earlier Assertion line, or call torch.cuda.synchronize() to see the real error. {advice}"
    return Entry(name, spellings, cause, advice, late=True, rank=Rank.SYMPTOM)


_CUDA = "cuda|cupy|triton|nccl|cublas|cudnn|hip error"
#: These may also stand in the traceback above the line.
CACHE = (
    ".triton|torchinductor|torch_extensions|.cupy|kernel_cache|jitify_cache|gpuguard/|triton/runtime/"
    "|cpp_extension.py|_inductor/|cupy/cuda/"
)
_SANITIZE = "compute-sanitizer names the kernel."
_HARDWARE = "Look for Xid lines in dmesg, try another GPU, and tell the administrator."
_REDIRECT = "Call gpuguard.install() before the other imports, and it moves the cache. `gpuguard doctor` says where."

ASSERT = _fault(
    "device-side assert",
    "device-side assert triggered|cudaerrorassert|cuda_error_assert",
    "A GPU kernel was given a value that it cannot accept: usually a label, index or probability out of range.",
    "{checks}",
)
#: Each GPU thread prints one such line, often long before the error is raised.
ASSERTION_LINE = ASSERT._replace(spellings="] assertion `|): assertion `", near="thread: [|thread [")
#: What those lines say, the group of checks that covers it, and its meaning. The first that fits counts.
ASSERTIONS = (
    ("n_classes|cur_target|target_k|nll_loss", "losses", "a class label is out of range"),
    ("input_val|target_val|input >= 0", "losses", "binary_cross_entropy got a value outside 0 to 1"),
    (
        "srcselectdimsize|embedding|vectorized gather",
        "embeddings",
        "an embedding id, or an index, is too large",
    ),
    ("probability|multinomial|p4.x|p1 <= 1|lambda", "sampling", "a probability is NaN, infinite or negative"),
    ("out of bounds|idx_dim|dstadddimsize|dstcopydimsize", "indexing", "an index is out of range"),
)

#: gpuguard's own reports, which need no note.
REPORTS = (
    Entry(
        "bad value",
        "gpuguard.outofrangeerror:",
        "gpuguard found a value out of range before it could do harm.",
        "Its report, at this place, gives the value, its position and your line.",
    ),
    _fault(
        "device-side assert",
        "this is reported late: the operation ran, and",
        "An operator was given a value out of range, and gpuguard recorded it.",
        "Its report, just above this place, gives the value, its position and your line.",
    ),
)

ENTRIES = (
    *REPORTS,
    ASSERT,
    ASSERTION_LINE,
    # Faults inside a kernel
    _fault(
        "illegal memory access",
        "an illegal memory access was encountered|cudaerrorillegaladdress|cuda_error_illegal_address",
        "A kernel read or wrote outside its memory. Usual causes are a custom or Triton kernel, a tensor on "
        "another GPU than the current one, and a tensor too large for 32-bit indices.",
        f"Check the devices, and try a smaller batch. {_SANITIZE}",
    ),
    _fault(
        "launch failure",
        "unspecified launch failure|cudaerrorlaunchfailure|cuda_error_launch_failed",
        "Error 719: a kernel crashed while it ran, and the driver does not know why. It may be a bad pointer, "
        "the driver or the hardware. The file named in the message only noticed it.",
        "{watchdog} No cure is certain. These have helped others, best evidence first: (1) update the NVIDIA "
        "driver, since Windows drivers from about 441 to 460 crashed in LSTMs; (2) set "
        "torch.backends.cudnn.enabled = False; (3) CUDA_LAUNCH_BLOCKING=1, which hid it at a large slowdown; "
        "(4) on Windows, a longer TdrDelay, with mixed results. Display resets in the Windows event log, or "
        "Xid lines in dmesg, point to the driver or the hardware.",
    ),
    _fault(
        "launch timeout",
        "the launch timed out and was terminated|cudaerrorlaunchtimeout|cuda_error_launch_timeout",
        "A kernel ran for so long that the display watchdog killed it.",
        "{watchdog} Do less work in each call, or use a GPU that drives no display.",
    ),
    _fault(
        "misaligned access",
        "misaligned address|cudaerrormisalignedaddress|cuda_error_misaligned_address",
        "A kernel loaded several values at once from an address that does not allow it, often in a sliced view.",
        f"Pass a .clone() of the view. {_SANITIZE}",
        _CUDA,
    ),
    _fault(
        "illegal instruction",
        "an illegal instruction was encountered|cudaerrorillegalinstruction|cuda_error_illegal_instruction",
        "A kernel used an instruction that this GPU lacks, or the hardware is failing.",
        f"Rebuild your extensions for this GPU. If it comes at random: {_HARDWARE}",
    ),
    _fault(
        "kernel fault",
        "hardware stack error|operation not supported on global/shared address space|invalid program counter"
        "|tensor memory not completely freed",
        "A kernel overflowed its stack, or misused a pointer or its memory. That is a bug in the kernel.",
        f"Update the library that supplies it. {_SANITIZE}",
        _CUDA,
    ),
    _fault(
        "memory hardware error",
        "uncorrectable ecc error encountered|cudaerroreccuncorrectable|cuda_error_ecc_uncorrectable",
        "The GPU's memory returned corrupt data (ECC). This is the hardware, not your code.",
        f"Run `nvidia-smi -q -d ECC`. {_HARDWARE}",
    ),
    _fault(
        "NVLink error",
        "uncorrectable nvlink error|invalid access of peer gpu memory over nvlink",
        "A transfer between GPUs failed: a bad access to another GPU's memory, or the hardware.",
        _HARDWARE,
    ),
    _fault(
        "stopped from outside",
        "the client process has been terminated|mps client has been terminated|cudaerrormpsclientterminated"
        "|an async error has occured in external entity|cudaerrorexternaldevice",
        "The MPS server ended this process's GPU work, or a device outside CUDA failed.",
        "Read the MPS server's log, or that device's.",
        _CUDA,
    ),
    # Memory
    Entry(
        "GPU memory exhausted",
        "out of memory|cudaerrormemoryallocation|cuda_error_out_of_memory",
        "The GPU has no room for another allocation.",
        "Use a smaller batch, mixed precision or checkpointing, and look in nvidia-smi for other processes. If "
        "much is reserved but unallocated, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        near=f"{_CUDA}|allocated so far",
    ),
    # Set-up
    Entry(
        "no kernel for this GPU",
        "no kernel image is available|cudaerrornokernelimagefordevice|cuda_error_no_binary_for_gpu",
        "This build of torch, or of an extension, has no code for this GPU's architecture.",
        "Compare torch.cuda.get_arch_list() with get_device_capability(), and install a build that covers it.",
    ),
    Entry(
        "PTX too new",
        "ptx was compiled with an unsupported toolchain|cudaerrorunsupportedptxversion"
        "|cuda_error_unsupported_ptx_version",
        "A kernel was built by a CUDA toolkit that is newer than the driver.",
        "Update the driver, or build with the CUDA version that nvidia-smi shows.",
    ),
    Entry(
        "driver too old or missing",
        "driver version is insufficient|cudaerrorinsufficientdriver|nvidia driver on your system is too old",
        "The NVIDIA driver is older than this CUDA build needs, or there is none at all.",
        "Run nvidia-smi. Update the driver, or install a build for an older CUDA. A container needs --gpus all.",
    ),
    Entry(
        "no GPU",
        "found no nvidia driver on your system|no cuda gpus are available|no cuda-capable device is detected"
        "|cudaerrornodevice|cuda_error_no_device",
        "This process sees no NVIDIA driver, or no GPU.",
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the job or container asked for a GPU.",
    ),
    Entry(
        "CPU build of torch",
        "torch not compiled with cuda enabled",
        "The installed torch has no CUDA support.",
        "Install a CUDA build of torch.",
    ),
    Entry(
        "fabric manager",
        "system not yet initialized|cudaerrorsystemnotready|cuda_error_system_not_ready",
        "This machine's GPUs are joined by NVSwitch, and its fabric manager is not running.",
        "Ask the administrator to start nvidia-fabricmanager, in the driver's version.",
        near=_CUDA,
    ),
    Entry(
        "driver mismatch",
        "unsupported display driver / cuda driver combination|cudaerrorsystemdrivermismatch"
        "|cuda_error_system_driver_mismatch|driver/library version mismatch",
        "libcuda and the kernel's NVIDIA module have different versions, as happens after an update.",
        "Reboot, and take any cuda/compat folder out of LD_LIBRARY_PATH.",
    ),
    Entry(
        "compatibility driver",
        "forward compatibility was attempted on non supported hw|cudaerrorcompatnotsupportedondevice",
        "A forward-compatibility libcuda was loaded, and this GPU does not support that.",
        "Update the host's driver and reboot, or remove the cuda-compat package.",
    ),
    Entry(
        "no such device",
        "invalid device ordinal",
        "The program asked for a GPU number beyond those that it can see.",
        "Visible GPUs are numbered from 0, whatever CUDA_VISIBLE_DEVICES lists. Start no more ranks than GPUs.",
    ),
    Entry(
        "GPU busy",
        "busy or unavailable|cudaerrordevicesunavailable",
        "The GPU is in exclusive mode and another process holds it, or it needs a reset.",
        "Look in nvidia-smi for that process and for the compute mode, or choose another GPU.",
        near=_CUDA,
    ),
    Entry(
        "CUDA after fork",
        "cannot re-initialize cuda in forked subprocess|: initialization error|cudaerrorinitializationerror",
        "CUDA could not start, usually because this process was forked from one that had started it.",
        "Use the 'spawn' start method, or keep CUDA tensors out of datasets and other forked workers.",
        near=_CUDA,
    ),
    Entry(
        "CUDA cannot start",
        "cuda unknown error|cuda driver initialization failed",
        "The driver would not start. That follows a suspend, a driver update or a GPU fault.",
        "Set CUDA_VISIBLE_DEVICES before the program starts. Then reload nvidia_uvm, or reboot.",
    ),
    Entry(
        "blocking as an argument",
        "unrecognized arguments: cuda_launch_blocking|'cuda_launch_blocking' is not recognized",
        "CUDA_LAUNCH_BLOCKING=1 was passed as an argument or a command, and is an environment variable.",
        "Use `gpuguard run --launch-blocking COMMAND`, which works in any shell.",
    ),
    Entry(
        "unknown fault",
        "cuda error: unknown error|cudaerrorunknown|cuda_error_unknown",
        "The driver failed and does not say why. That follows a GPU reset, a suspend or a driver update.",
        _HARDWARE,
        fatal=True,
        late=True,
    ),
    # Launches that the driver refuses
    Entry(
        "launch too large",
        "invalid configuration argument|too many resources requested for launch",
        "A kernel was launched with an empty grid, or with more blocks, threads or registers than the GPU allows.",
        "Look for an empty tensor or a huge dimension, such as a batch above 65,535, and split it.",
    ),
    Entry(
        "refused call",
        "cuda error: invalid argument|cudaerrorinvalidvalue|invalid resource handle|invalid device function",
        "CUDA refused a call. Usual causes are a size beyond its limits, a stream or event of another device, and "
        "an extension that was built for another GPU or CUDA.",
        "Check the sizes and devices at that line, and rebuild your extensions.",
        near=_CUDA,
    ),
    # Contexts and graphs
    Entry(
        "no context on this thread",
        "invalid device context|cuda_error_invalid_context",
        "A thread called the driver before any CUDA context was current on it, often autograd's thread.",
        "gpuguard.install() covers autograd's. In a thread of your own, call gpuguard.bind_context(device) first.",
    ),
    Entry(
        "context destroyed",
        "context is destroyed",
        "A Triton kernel was probably launched while another GPU than its tensors' was current.",
        "Wrap the call in `with torch.cuda.device(tensor.device):`.",
        near=_CUDA,
    ),
    Entry(
        "wait during graph capture",
        "operation not permitted when stream is capturing",
        "Something waited for the GPU, or allocated, while a CUDA graph was being captured.",
        "Move .item(), .cpu(), printing and data-dependent shapes out of the captured region.",
    ),
    Entry(
        "broken graph capture",
        "operation failed due to a previous error during capture",
        "An earlier call was not allowed during a CUDA graph's capture, and spoiled it.",
        "Look for an earlier error, and for .item() or .cpu() in the captured region.",
        late=True,
        rank=Rank.SYMPTOM,
    ),
    # Libraries
    _mask(
        "cuBLAS failure",
        "cublas_status_not_initialized|cublas_status_alloc_failed|cublas_status_execution_failed"
        "|cublas_status_internal_error|cublas_status_mapping_error|cublas runtime error",
        "cuBLAS could not start or run.",
        "If there is none, the GPU's memory may be full. {checks}",
    ),
    _mask(
        "cuDNN failure",
        "cudnn_status_internal_error|cudnn_status_execution_failed|cudnn_status_not_initialized"
        "|cudnn_status_mapping_error|cudnn_status_alloc_failed|unable to find a valid cudnn algorithm"
        "|unable to find an engine to execute this computation",
        "cuDNN could not start or run.",
        "If there is none, the GPU's memory may be full, or another cuDNN is on LD_LIBRARY_PATH. {checks}",
    ),
    _mask(
        "cuFFT failure",
        "cufft_internal_error|cufft_exec_failed|cufft_alloc_failed|cufft error:",
        "cuFFT could not plan or run.",
        "If there is none, the GPU's memory may be full, or this CUDA is too old for the GPU.",
    ),
    Entry(
        "unsupported by cuDNN",
        "cudnn_status_not_supported|cudnn_status_bad_param",
        "cuDNN refuses this shape or layout. An RNN of more than 65,535 steps is one such case.",
        "Make the input contiguous, split it, or set torch.backends.cudnn.enabled = False for this call.",
        rank=Rank.SYMPTOM,
    ),
    Entry(
        "unsupported by cuBLAS",
        "cublas_status_not_supported|cublas_status_invalid_value|cublas_status_arch_mismatch",
        "cuBLAS refuses these sizes or this dtype on this GPU, or it is not the cuBLAS that torch came with.",
        "Check the shapes, try float32, and take other CUDA versions out of LD_LIBRARY_PATH.",
        rank=Rank.SYMPTOM,
    ),
    Entry(
        "NCCL timeout",
        "watchdog caught collective operation timeout|processgroupnccl's watchdog got stuck",
        "This rank waited too long in a collective. Another rank died, hung, or skipped the step.",
        "Find the rank that failed first. Every rank must make the same collective calls.",
        fatal=True,
        late=True,
        rank=Rank.SYMPTOM,
    ),
    Entry(
        "NCCL failure",
        "nccl error|ncclsystemerror|ncclinternalerror|ncclunhandledcudaerror|ncclremoteerror"
        "|watchdog thread terminated with exception|we are taking the entire process down",
        "Communication between ranks failed, usually because one of them failed first.",
        "Find the rank that failed first. If none did, rerun with NCCL_DEBUG=INFO.",
        fatal=True,
        late=True,
        rank=Rank.SYMPTOM,
    ),
    # Caches
    Entry(
        "jitify cache name",
        "jitify_<unknown>",
        "CuPy 13.0.0 puts angle brackets in a cache file's name, and Windows refuses them (WinError 123).",
        "Call gpuguard.install() before CuPy compiles anything, or upgrade to CuPy 13.1.",
    ),
    Entry(
        "cache race",
        "[winerror 5]|[winerror 183]|[winerror 32]",
        "Two processes filled the same cache at once, and Windows let only one of them finish.",
        "Run again. For CuPy, gpuguard.install() lets both succeed.",
        near=CACHE,
    ),
    Entry(
        "unwritable cache",
        "permission denied|read-only file system|no space left on device|disk quota exceeded|not a directory",
        "A library could not write or read its cache of compiled kernels.",
        _REDIRECT,
        near=CACHE,
    ),
    Entry(
        "noexec cache",
        "failed to map segment from shared object",
        "A library could not be loaded, usually because its cache is on a file system mounted noexec.",
        _REDIRECT,
    ),
    Entry(
        "no temp folder",
        "no usable temporary directory found",
        "No temp folder can be written, and compilers need one.",
        _REDIRECT,
    ),
    Entry(
        "uid without an account",
        "getpwuid(): uid not found|no username set in the environment",
        "This uid has no account, and a library wants the user's name for its cache folder.",
        "Call gpuguard.install() before the other imports, or set LOGNAME to any name.",
    ),
    Entry(
        "damaged cache entry",
        "invalid elf header|file too short|device kernel image is invalid|cuda driver error: invalid argument",
        "A compiled file could not be loaded. A killed job or a full disk may have left it truncated.",
        "`gpuguard doctor` names such files, and the command that removes each.",
        near=f"{CACHE}|cuda error|cuda_error|cuda driver error|triton error",
    ),
    Entry(
        "non-ASCII temp folder",
        "cannot open source file",
        "NVRTC could not open a file. On Windows it cannot read a TEMP whose name is not ASCII.",
        "gpuguard.install() moves TEMP. If the file is a header, install the CUDA headers.",
        near="\\temp\\|.cubin.cu",
    ),
    # Warnings
    Entry(
        "kernel cache unavailable",
        "this disables kernel caching|kernel caching disabled|kernel caching is disabled"
        "|specified kernel cache directory",
        "torch has no folder for the kernels that it compiles on the fly. Results are not affected: each run "
        "only compiles them again.",
        "gpuguard.install() provides one, and so does PYTORCH_KERNEL_CACHE_PATH if it names a folder that exists.",
        rank=Rank.WARNING,
    ),
    Entry(
        "context warning",
        "but there was no current cuda context",
        "A thread, usually autograd's, used the GPU before a context was current on it. torch repairs that "
        "itself, so results are not affected.",
        "gpuguard.install() prevents it in backward. In a thread of your own, call gpuguard.bind_context(device).",
        rank=Rank.WARNING,
    ),
)
