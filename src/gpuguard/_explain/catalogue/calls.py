"""Calls that CUDA refuses, and that leave its context alive."""

from .entry import CUDA, Entry, Kind

_BIND_THE_CONTEXT = (
    "In a thread of your own, call gpuguard.bind_context(device) first. In the thread of a backward pass, "
    "gpuguard.install prevents it with context=True, which is its default."
)
# It counts as a symptom, since libraries also print it while a process that has failed shuts down.
_CONTEXT_DESTROYED = Entry(
    "context destroyed",
    "context is destroyed|cudaerrorcontextisdestroyed|cuda_error_context_is_destroyed",
    "This thread's CUDA context has not been initialised, or something has closed it, as numba.cuda.close() and "
    "PyCUDA do. In that case, the arrays that were in it are gone.",
    "Leave the context open until the process ends.",
    kind=Kind.SYMPTOM,
    must_match=CUDA,
    must_not_match="triton error",
)

ENTRIES = (
    _CONTEXT_DESTROYED,
    _CONTEXT_DESTROYED._replace(
        cause="A Triton kernel was probably launched while the current GPU was not the one that holds its tensors.",
        advice="Wrap the call in `with torch.cuda.device(tensor.device):`.",
        must_match="triton error",
        must_not_match="",
    ),
    Entry(
        "launch too large",
        "invalid configuration argument|too many resources requested for launch|cuda_error_launch_out_of_resources",
        "A kernel was launched with an empty grid, or with more blocks, threads or registers than the GPU allows.",
        "Look for an empty input, or for a dimension above 65,535, and split that.",
    ),
    Entry(
        "refused call",
        "cuda error: invalid argument|) : invalid argument|cudaerrorinvalidvalue|invalid resource handle"
        "|invalid device function",
        "CUDA refused a call. Usual causes are a size beyond its limits, a stream or event of another device, and "
        "an extension that was built for another GPU or CUDA.",
        "Check the sizes and devices at that line, and rebuild your extensions.",
        must_match=CUDA,
    ),
    Entry(
        "driver call failed",
        "cuda driver error: unknown error|cuda driver error: device not ready"
        "|cuda driver error: operation not supported",
        "The driver failed one of torch's direct calls. Those that map memory for expandable segments are known to "
        "fail on WSL2 and on virtual GPUs.",
        "Turn expandable segments off if the job uses them. Otherwise, update the driver, and look for {system_log}.",
        must_not_match="global/shared",
    ),
    Entry(
        "no context on this thread",
        "invalid device context|cuda_error_invalid_context",
        "A thread called the driver before any CUDA context was current on it.",
        _BIND_THE_CONTEXT,
    ),
    Entry(
        "context warning",
        "but there was no current cuda context",
        "A thread, usually autograd's, used the GPU before a context was current on it. torch repairs that "
        "itself, so results are not affected.",
        _BIND_THE_CONTEXT,
        kind=Kind.HARMLESS,
    ),
    Entry(
        "wait during graph capture",
        "operation not permitted when stream is capturing",
        "Something waited for the GPU, or allocated, while a CUDA graph was being captured.",
        "Move .item(), other copies to the host, printing and data-dependent shapes out of the captured region.",
    ),
    Entry(
        "broken graph capture",
        "operation failed due to a previous error during capture",
        "An earlier call was not allowed during a CUDA graph's capture, and spoiled it.",
        "Look for an earlier error, and for .item() or another copy to the host in the captured region.",
        asynchronous=True,
        kind=Kind.SYMPTOM,
    ),
)
