"""The statuses by which cuDNN 9 refuses a call. Each one's name is its category and then its reason."""

from .entry import Entry, Kind

_REFUSED = "cuDNN refuses the call. The name of its status gives the reason."
_WITHOUT_CUDNN = "To do without cuDNN, set torch.backends.cudnn.enabled = False for this call."
_FOR_CUPY = "Check the arguments and the free memory, and that cuDNN fits CuPy, the driver and this GPU."


def _entry(name: str, statuses: str, advice: str, kind: Kind = Kind.CAUSE) -> Entry:
    """`statuses` are given without CUDNN_STATUS_, and include their former names."""
    phrases = "|".join(f"cudnn_status_{status}" for status in statuses.split())
    return Entry(name, phrases, _REFUSED, advice, cupy_advice=_FOR_CUPY, kind=kind)


ENTRIES = (
    _entry(
        "mixed cuDNN installs",
        "sublibrary_version_mismatch version_mismatch sublibrary_loading_failed not_supported_sublibrary_unavailable",
        "Two installs may be mixed, so take any other cuDNN out of {library_path}. Keep only the nvidia-cudnn package "
        "that torch requires, and reinstall it (`pip list` shows them).",
    ),
    _entry(
        "cuDNN lacks this GPU",
        "not_supported_arch_mismatch arch_mismatch",
        f"Install a newer or an older build of torch, whose cuDNN supports this GPU. {_WITHOUT_CUDNN}",
    ),
    _entry(
        "driver too old for cuDNN",
        "not_supported_incompatible_cuda_driver",
        "Update the NVIDIA driver, or install a build for the CUDA version that nvidia-smi shows.",
    ),
    _entry(
        "cuDNN does not fit CUDA",
        "not_supported_incompatible_cudart not_supported_runtime_prerequisite_missing runtime_prerequisite_missing "
        "internal_error_compilation_failed",
        "Reinstall torch with its dependencies, and take other CUDA versions out of {library_path}.",
    ),
    _entry(
        "wrong stream for cuDNN",
        "bad_param_stream_mismatch",
        "Check that the current device and stream are those of the arguments. Look for an earlier error too.",
        Kind.SYMPTOM,
    ),
    _entry(
        "GPU memory exhausted",
        "internal_error_device_allocation_failed",
        "cuDNN allocates outside torch's cache. Call torch.cuda.empty_cache() before it, or use a smaller batch.",
        Kind.SYMPTOM,
    ),
    _entry(
        "host memory exhausted",
        "internal_error_host_allocation_failed",
        "Ask for more RAM, as with Slurm's --mem, or use fewer worker processes.",
        Kind.SYMPTOM,
    ),
    _entry(
        "unsupported by cuDNN",
        "not_supported bad_param",
        "Check the shapes and dtypes at that line. Make the input contiguous, and split a very large one: an RNN "
        f"takes at most 65,535 steps. {_WITHOUT_CUDNN}",
        Kind.SYMPTOM,
    ),
)
