"""Calls that CUDA refuses, and that leave its context alive."""

from ..._notes import host
from ..error_evidence import Evidence
from .entry import CUDA, Entry, Rank


def _after_a_driver_call(evidence: Evidence) -> str:
    if not evidence.in_this_process:
        return (
            "If PYTORCH_CUDA_ALLOC_CONF or PYTORCH_ALLOC_CONF holds expandable_segments:True, unset it. If not, or to "
            "keep it, update the NVIDIA driver."
        )
    if variable := host.expandable_segments():
        return f"{variable} holds expandable_segments:True here: unset it, or update the NVIDIA driver."
    return "Unless your code turns expandable segments on, update the NVIDIA driver, and look for {system_log}."


ENTRIES = (
    Entry(
        "launch too large",
        "invalid configuration argument|too many resources requested for launch|cuda_error_launch_out_of_resources",
        "A kernel was launched with an empty grid, or with more blocks, threads or registers than the GPU allows.",
        "Look for an empty tensor or a huge dimension, such as a batch above 65,535, and split it.",
    ),
    Entry(
        "refused call",
        "cuda error: invalid argument|cudaerrorinvalidvalue|invalid resource handle|invalid device function",
        "CUDA refused a call. Usual causes are a size beyond its limits, a stream or event of another device, and "
        "an extension that was built for another GPU or CUDA.",
        "Check the sizes and devices at that line, and rebuild your extensions.",
        near=CUDA,
    ),
    Entry(
        "driver call failed",
        "cuda driver error: unknown error|cuda driver error: device not ready"
        "|cuda driver error: operation not supported",
        "The driver failed one of torch's direct calls. Those that map memory for expandable segments are known to "
        "fail on WSL2 and on virtual GPUs.",
        _after_a_driver_call,
        unless="global/shared",
    ),
    Entry(
        "no context on this thread",
        "invalid device context|cuda_error_invalid_context",
        "A thread called the driver before any CUDA context was current on it, often autograd's thread.",
        "gpuguard.install() covers autograd's. In a thread of your own, call gpuguard.bind_context(device) first.",
    ),
    Entry(
        "context warning",
        "but there was no current cuda context",
        "A thread, usually autograd's, used the GPU before a context was current on it. torch repairs that "
        "itself, so results are not affected.",
        "gpuguard.install() prevents it in backward. In a thread of your own, call gpuguard.bind_context(device).",
        rank=Rank.WARNING,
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
        rerun=lambda evidence: "",
    ),
)
