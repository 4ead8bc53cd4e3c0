"""The statuses of cuBLAS, cuDNN, cuFFT and NCCL. Many only follow from something else."""

from .entry import Entry, Kind

_REFUSED = "cuDNN refuses the call. The name of its status gives the reason."
_WITHOUT_CUDNN = "To do without cuDNN, set torch.backends.cudnn.enabled = False for this call."
_FOR_CUPY = "Check the arguments and the free memory, and that cuDNN fits CuPy, the driver and this GPU."


def _may_hide_an_assert(name: str, phrases: str, cause: str, advice: str) -> Entry:
    """Return the entry for a status that a library also returns when the context was lost before the call."""
    cause += " It often hides an earlier device-side assert, such as that of a bad index."
    advice = f"Look for an earlier Assertion line, or synchronize the device to see the real error. {advice}"
    return Entry(name, phrases, cause, advice, asynchronous=True, kind=Kind.SYMPTOM, from_a_bad_value=True)


def _between_ranks(name: str, phrases: str, cause: str, advice: str) -> Entry:
    """Return the entry for an error that one rank raises when another has failed."""
    return Entry(name, phrases, cause, advice, asynchronous=True, kind=Kind.SYMPTOM, between_ranks=True)


def _cudnn_refuses(name: str, statuses: str, advice: str, kind: Kind = Kind.CAUSE) -> Entry:
    """`statuses` are those of cuDNN 9 without CUDNN_STATUS_, and their former names."""
    phrases = "|".join(f"cudnn_status_{status}" for status in statuses.split())
    return Entry(name, phrases, _REFUSED, advice, cupy_advice=_FOR_CUPY, kind=kind)


ENTRIES = (
    _may_hide_an_assert(
        "cuBLAS failure",
        "cublas_status_not_initialized|cublas_status_alloc_failed|cublas_status_execution_failed"
        "|cublas_status_internal_error|cublas_status_mapping_error|cublas runtime error",
        "cuBLAS could not start or run.",
        "If there is none, the GPU's memory may be full.",
    ),
    _may_hide_an_assert(
        "cuDNN failure",
        "cudnn_status_internal_error|cudnn_status_execution_failed|cudnn_status_not_initialized"
        "|cudnn_status_mapping_error|cudnn_status_alloc_failed|unable to find a valid cudnn algorithm"
        "|unable to find an engine to execute this computation",
        "cuDNN could not start or run.",
        "If there is none, the GPU's memory may be full. Take any other cuDNN out of {library_path}.",
    ),
    _may_hide_an_assert(
        "cuFFT failure",
        "cufft_internal_error|cufft_exec_failed|cufft_alloc_failed|cufft error:",
        "cuFFT could not plan or run.",
        "If there is none, the GPU's memory may be full, or this CUDA is too old for the GPU.",
    ),
    Entry(
        "unsupported by cuBLAS",
        "cublas_status_not_supported|cublas_status_invalid_value|cublas_status_arch_mismatch",
        "cuBLAS refuses these sizes or this dtype on this GPU, or it is not the cuBLAS that its caller was built for.",
        "Check the shapes, and try float32. Take other CUDA versions out of {library_path}.",
        kind=Kind.SYMPTOM,
    ),
    _cudnn_refuses(
        "mixed cuDNN installs",
        "sublibrary_version_mismatch version_mismatch sublibrary_loading_failed not_supported_sublibrary_unavailable",
        "Two installs may be mixed. Take any other cuDNN out of {library_path}. Keep only the nvidia-cudnn package "
        "that torch requires, and reinstall it (`pip list` shows them).",
    ),
    _cudnn_refuses(
        "cuDNN lacks this GPU",
        "not_supported_arch_mismatch arch_mismatch",
        f"Install a newer or an older build of torch, whose cuDNN supports this GPU. {_WITHOUT_CUDNN}",
    ),
    _cudnn_refuses(
        "driver too old for cuDNN",
        "not_supported_incompatible_cuda_driver",
        "Update the NVIDIA driver, or install a build for the CUDA version that nvidia-smi shows.",
    ),
    _cudnn_refuses(
        "cuDNN does not fit CUDA",
        "not_supported_incompatible_cudart not_supported_runtime_prerequisite_missing runtime_prerequisite_missing "
        "internal_error_compilation_failed",
        "Reinstall torch with its dependencies. Take other CUDA versions out of {library_path}.",
    ),
    _cudnn_refuses(
        "wrong stream for cuDNN",
        "bad_param_stream_mismatch",
        "Check that the current device and stream are those of the arguments. Look for an earlier error too.",
        Kind.SYMPTOM,
    ),
    _cudnn_refuses(
        "GPU memory exhausted",
        "internal_error_device_allocation_failed",
        "cuDNN allocates outside torch's cache. Call torch.cuda.empty_cache() before it, or use a smaller batch.",
        Kind.SYMPTOM,
    ),
    _cudnn_refuses(
        "host memory exhausted",
        "internal_error_host_allocation_failed",
        "Ask for more RAM, as with Slurm's --mem, or use fewer worker processes.",
        Kind.SYMPTOM,
    ),
    _cudnn_refuses(
        "unsupported by cuDNN",
        "not_supported bad_param",
        "Check the shapes and dtypes at that line. Make the input contiguous, and split a very large one: an RNN "
        f"takes at most 65,535 steps. {_WITHOUT_CUDNN}",
        Kind.SYMPTOM,
    ),
    _between_ranks(
        "NCCL timeout",
        "watchdog caught collective operation timeout|processgroupnccl's watchdog got stuck",
        "This rank waited too long in a collective. Another rank died, skipped the call, or is only slow.",
        "If a rank failed first, its error is the cause. If one works alone for long, as in evaluating, saving or "
        "preparing data, pass a longer timeout to init_process_group. Otherwise, check that every rank makes the "
        "same collective calls, and has as many batches.",
    ),
    _between_ranks(
        "NCCL failure",
        "nccl error|ncclsystemerror|ncclinternalerror|ncclunhandledcudaerror|ncclremoteerror"
        "|watchdog thread terminated with exception|we are taking the entire process down",
        "Communication between ranks failed: one of them failed first, or NCCL cannot use the network or a GPU.",
        "Find the rank that failed first. If none did, read the first warning in NCCL's own output. To get that, "
        "rerun with NCCL_DEBUG=INFO.",
    )._replace(must_not_match="collective operation timeout"),
    Entry(
        "no network for NCCL",
        "no socket interface found",
        "NCCL found no network interface over which the ranks could reach each other.",
        "Set NCCL_SOCKET_IFNAME to an interface that `ip address` lists on every node, or correct it if it is set.",
        printed=True,
    ),
    Entry(
        "ranks share a GPU",
        "duplicate gpu detected|multiple ranks are using the same gpu|multiple ranks using the same nvml device",
        "Two ranks used the same GPU, and NCCL needs one for each.",
        "Call torch.cuda.set_device(local_rank) before the first collective. Start no more ranks than GPUs. "
        "Letting NCCL share the GPU would only hide the mistake.",
        cupy_advice="Call cupy.cuda.Device(local_rank).use() first. Start no more ranks than GPUs.",
        printed=True,
    ),
)
