"""The specific statuses of cuDNN 9, with the meanings that cudnn_graph.h gives them.

A status that is not here gets the entry of its category, such as CUDNN_STATUS_INTERNAL_ERROR, in `libraries`.
"""

from ..error_evidence import Evidence
from .entry import Entry, Kind, Text
from .remedies import is_set

_WITHOUT_CUDNN = "To do without cuDNN, set torch.backends.cudnn.enabled = False for this call."


def _keep_one_cudnn(evidence: Evidence) -> str:
    reinstall = "Keep only the nvidia-cudnn package that torch requires, and reinstall it (`pip list` shows them)."
    if evidence.process and not evidence.on_windows and not is_set(evidence, "LD_LIBRARY_PATH"):
        return f"{reinstall} `ldconfig -p` shows whether the system has another cuDNN."
    return f"Take any other cuDNN out of {{library_path}}. {reinstall}"


def _statuses(
    name: str, meanings: dict[str, str], advice: Text, remark: str = "", kind: Kind = Kind.CAUSE
) -> list[Entry]:
    """Return an entry for each status. A key lists the status and its former name, without CUDNN_STATUS_."""
    entries = []
    for statuses, meaning in meanings.items():
        phrases = "|".join(f"cudnn_status_{status}" for status in statuses.split())
        entries.append(Entry(name, phrases, f"cuDNN reports {meaning}. {remark}".strip(), advice, kind=kind))
    return entries


ENTRIES = (
    *_statuses(
        "mixed cuDNN installs",
        {
            "sublibrary_version_mismatch version_mismatch": "that its sub-libraries have different versions",
            "sublibrary_loading_failed": "that loading one of its sub-libraries failed",
            "not_supported_sublibrary_unavailable": "that one of its sub-libraries is unavailable",
        },
        _keep_one_cudnn,
        "Usually the libraries of two cuDNN installs are mixed, or one install is incomplete.",
    ),
    *_statuses(
        "cuDNN lacks this GPU",
        {"not_supported_arch_mismatch arch_mismatch": "that it does not support this GPU's architecture for this call"},
        f"Install a newer or an older build of torch, whose cuDNN supports this GPU. {_WITHOUT_CUDNN}",
    ),
    *_statuses(
        "driver too old for cuDNN",
        {"not_supported_incompatible_cuda_driver": "that the CUDA driver is incompatible with it"},
        "Update the NVIDIA driver, or install a build of torch for the CUDA version that nvidia-smi shows.",
    ),
    *_statuses(
        "cuDNN does not fit CUDA",
        {
            "not_supported_incompatible_cudart": "that the CUDA runtime is incompatible with it",
            "not_supported_runtime_prerequisite_missing runtime_prerequisite_missing": (
                "that a runtime prerequisite is missing, such as NVRTC or cuBLAS"
            ),
            "internal_error_compilation_failed": "that the compilation of a kernel failed",
        },
        "Reinstall torch with its dependencies, and take other CUDA versions out of {library_path}.",
    ),
    *_statuses(
        "wrong stream for cuDNN",
        {"bad_param_stream_mismatch": "a CUDA stream that does not match its handle"},
        "Check that the current device and stream are those of the tensors, as with `with torch.cuda.device(x.device):`"
        ". Look for an earlier error too.",
        kind=Kind.SYMPTOM,
    ),
    *_statuses(
        "cuDNN in a CUDA graph",
        {
            "bad_param_cuda_graph_mismatch": "a CUDA graph that does not match the call",
            "not_supported_cuda_graph_native_api": "that it does not support the native CUDA graph API for this call",
        },
        "Capture the graph again with these shapes, or keep this call out of it.",
    ),
    *_statuses(
        "GPU memory exhausted",
        {"internal_error_device_allocation_failed": "that it could not allocate device memory"},
        "cuDNN allocates outside torch's cache. Call torch.cuda.empty_cache() before it, or use a smaller batch.",
        kind=Kind.SYMPTOM,
    ),
    *_statuses(
        "host memory exhausted",
        {"internal_error_host_allocation_failed": "that it could not allocate host memory (RAM)"},
        "Ask for more, as with Slurm's --mem, or use fewer DataLoader workers.",
        kind=Kind.SYMPTOM,
    ),
    *_statuses(
        "unsupported by cuDNN",
        {"not_supported_data_type": "that it does not support this data type here"},
        f"Run this call in float32, outside autocast. {_WITHOUT_CUDNN}",
        kind=Kind.SYMPTOM,
    ),
    *_statuses(
        "unsupported by cuDNN",
        {
            "not_supported_layout": "that it does not support this memory layout",
            "bad_param_misaligned_pointer": "a misaligned pointer, as a sliced view can have",
        },
        f"Pass `x.clone(memory_format=torch.contiguous_format)`. {_WITHOUT_CUDNN}",
        kind=Kind.SYMPTOM,
    ),
    *_statuses(
        "unsupported by cuDNN",
        {
            "not_supported_shape": "that it does not support this shape",
            "not_supported_invalid_dynamic_shape": "an invalid dynamic shape",
            "not_supported_padding": "that it does not support this padding mode",
            "not_supported_graph_pattern": "that it does not support this graph pattern of operations",
            "not_supported_shared_memory_insufficient": "that the GPU has too little shared memory for this call",
            "not_supported_bad_launch_param": "launch parameters that the GPU does not accept",
            "bad_param_shape_mismatch": "a mismatch between the shapes of its arguments",
            "bad_param_out_of_bound": "a parameter that is out of bounds",
        },
        f"Check the shapes and arguments at that line, and split a very large input. {_WITHOUT_CUDNN}",
        kind=Kind.SYMPTOM,
    ),
    *_statuses(
        "cuDNN called wrongly",
        {
            "bad_param_null_pointer": "a null pointer",
            "bad_param_not_finalized": "a descriptor that was not finalized",
            "bad_param_size_insufficient": "a buffer that is too small",
            "bad_param_duplicated_entries": "duplicated entries",
            "bad_param_attribute_type": "a wrong attribute type",
            "bad_param_descriptor_type": "a wrong descriptor type",
        },
        f"Look for an empty tensor. If there is none, update the library that made the call. {_WITHOUT_CUDNN}",
        kind=Kind.SYMPTOM,
    ),
)
