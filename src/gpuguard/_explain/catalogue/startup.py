"""CUDA cannot start, or the installed builds do not fit the driver or the GPU."""

from ..cupy_wheels import right_wheel
from .entry import AT_START_UP, CUDA, Entry, Kind

_CUDA_FOR_THIS_GPU = "Install a CUDA that supports this GPU, and the CuPy wheel for it. `gpuguard doctor` names that."
_NO_GPU = Entry(
    "no GPU",
    "found no nvidia driver on your system|no cuda gpus are available|no cuda-capable device is detected"
    "|cudaerrornodevice|cuda_error_no_device|cuda driver is a stub library|cuda_error_stub_library",
    "This process sees no NVIDIA driver, or no GPU.",
    "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the job or container asked for a GPU.",
)
_CANNOT_START = Entry(
    "CUDA cannot start",
    "cuda unknown error|cuda driver initialization failed",
    "The driver would not start. That follows a suspend, a driver update or a GPU fault.",
    "Set CUDA_VISIBLE_DEVICES before the program starts. Then reboot, or on Linux reload nvidia_uvm.",
)

ENTRIES = (
    Entry(
        "no kernel for this GPU",
        "no kernel image is available|cudaerrornokernelimagefordevice|cuda_error_no_binary_for_gpu",
        "This build of the library, or of an extension, has no code for this GPU's architecture.",
        "`gpuguard doctor` says whether torch's build covers this GPU. If not, install one that does. If so, install a "
        "build of the extension that covers it, or build one with TORCH_CUDA_ARCH_LIST set.",
        cupy_advice=_CUDA_FOR_THIS_GPU,
    ),
    Entry(
        "compiler lacks this GPU",
        "invalid value for --gpu-architecture|unsupported gpu architecture",
        "The CUDA compiler does not know the architecture that it was asked for: it is too old for it, or too new.",
        "Use a build of torch or CuPy, and a toolkit, whose CUDA version supports this GPU. Check "
        "TORCH_CUDA_ARCH_LIST, if it is set.",
        cupy_advice=_CUDA_FOR_THIS_GPU,
        must_match="nvrtc|nvcc",
        printed=True,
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
        "driver version is insufficient|cudaerrorinsufficientdriver|nvidia driver on your system is too old"
        "|api call is not supported in the installed cuda driver",
        "The NVIDIA driver is older than this CUDA build needs, or there is none at all.",
        "Run nvidia-smi. Update the driver, or install a build for an older CUDA. A container needs --gpus all.",
        cupy_advice=lambda evidence: f"{right_wheel(evidence)} Check nvidia-smi. A container needs --gpus all.",
    ),
    _NO_GPU,
    _NO_GPU._replace(
        phrases="on a cuda device but torch.cuda.is_available() is false|only supported with gpus, no gpus found",
        advice="`gpuguard doctor` says whether the driver or torch's build is at fault. Check that the job or "
        "container asked for a GPU. To load a checkpoint without one, pass map_location='cpu'.",
        cause="The program needs a GPU, and torch cannot use one.",
        kind=Kind.SYMPTOM,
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
        must_match=f"{CUDA}|error 802",
    ),
    Entry(
        "driver mismatch",
        "unsupported display driver / cuda driver combination|cudaerrorsystemdrivermismatch"
        "|cuda_error_system_driver_mismatch|driver/library version mismatch",
        "libcuda and the kernel's NVIDIA module have different versions, as happens after an update.",
        "Reboot. Take any cuda/compat folder out of {library_path}.",
    ),
    Entry(
        "compatibility driver",
        "forward compatibility was attempted on non supported hw|cudaerrorcompatnotsupportedondevice"
        "|cuda_error_compat_not_supported_on_device",
        "A forward-compatibility libcuda was loaded, and this GPU does not support that.",
        "Update the host's driver and reboot, or remove the cuda-compat package.",
    ),
    Entry(
        "no such device",
        "invalid device ordinal",
        "The program asked for a GPU number beyond those that it can see.",
        "Visible GPUs are numbered from 0, whatever CUDA_VISIBLE_DEVICES lists. Start no more ranks than GPUs.",
        must_not_match="cudagetdevicecount|cuinit",
    ),
    Entry(
        "GPU busy",
        "busy or unavailable|cudaerrordevicesunavailable|cuda_error_device_unavailable",
        "The GPU is in exclusive mode and another process holds it, or it needs a reset.",
        "Look in nvidia-smi for that process and for the compute mode, or choose another GPU.",
        must_match=f"{CUDA}|cuda-capable",
    ),
    Entry(
        "CUDA after fork",
        "cannot re-initialize cuda in forked subprocess|: initialization error|cudaerrorinitializationerror",
        "CUDA could not start, usually because this process was forked from one that had started it.",
        "Use the 'spawn' start method, or keep CUDA out of forked workers.",
        must_match=f"{CUDA}|forked",
    ),
    _CANNOT_START,
    _CANNOT_START._replace(
        phrases="unknown error|cuda_error_unknown|cudaerrorunknown|invalid device ordinal|: out of memory",
        must_match=AT_START_UP,
        must_not_match=r"cuda_error_out_of_memory|(memory|ordinal).*thcgeneral|thcgeneral.*(memory|ordinal)",
    ),
    Entry(
        "blocking as an argument",
        "unrecognized arguments: cuda_launch_blocking|'cuda_launch_blocking' is not recognized",
        "CUDA_LAUNCH_BLOCKING=1 was passed as an argument or a command, and is an environment variable.",
        "Use `gpuguard run --launch-blocking COMMAND`, which works in any shell.",
    ),
)
