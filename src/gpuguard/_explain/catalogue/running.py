"""CUDA's errors in a running job: calls that it refuses, which leave its context alive, and faults, which end it."""

from ..._cuda import watchdog
from ..error_evidence import Evidence
from .entry import AT_START_UP, CUDA, OLD_UNKNOWN_ERROR, Entry, Kind, Text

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

_SANITIZE = "compute-sanitizer names the kernel."
_HARDWARE = "look for {system_log}, try another GPU, and tell the administrator."


def _fault(name: str, phrases: str, cause: Text, advice: Text, must_match: str = "", must_not_match: str = "") -> Entry:
    """Return a sticky error's entry. Its phrases are the runtime's text, the runtime's name and the driver's."""
    entry = Entry(name, phrases, cause, advice, must_match=must_match, must_not_match=must_not_match)
    return entry._replace(fatal=True, asynchronous=True)


def _watchdog(evidence: Evidence) -> str:
    watched = watchdog.watched_devices() if evidence.process else None
    if watched is not None:
        return f"The display watchdog is {watchdog.describe(watched)}."
    return "`gpuguard doctor`, on that machine, says whether a display watchdog is on."


def _after_a_launch_failure(evidence: Evidence) -> str:
    opening = f"{_watchdog(evidence)} No cure is certain."
    if evidence.on_windows or evidence.on_wsl:
        return (
            f"{opening} These have helped others, best evidence first. Update the NVIDIA driver, since Windows "
            "drivers from about 441 to 460 crashed in LSTMs. Set torch.backends.cudnn.enabled = False. Set "
            "CUDA_LAUNCH_BLOCKING=1, which hid it at a large slowdown. Raise TdrDelay, which had mixed results. "
            "Display resets in the Windows event log point to the driver or the hardware."
        )
    return (
        f"{opening} If it always comes at the same point, suspect a custom kernel: {_SANITIZE} If it comes at random, "
        "look for Xid lines in dmesg, update the NVIDIA driver, and try another GPU. For an RNN, set "
        "torch.backends.cudnn.enabled = False."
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
    _fault(
        "illegal memory access",
        "an illegal memory access was encountered|cudaerrorillegaladdress|cuda_error_illegal_address",
        "A kernel read or wrote outside its memory. Usual causes are a custom or Triton kernel, an argument on "
        "another GPU than the current one, and one too large for 32-bit indices.",
        f"Check the devices and the kernel's bounds, and try a smaller input. {_SANITIZE}",
    ),
    _fault(
        "launch failure",
        "unspecified launch failure|cudaerrorlaunchfailure|cuda_error_launch_failed",
        "Error 719: a kernel crashed while it ran, and the driver does not know why. It may be a bad pointer, "
        "the driver or the hardware. The file named in the message only noticed it.",
        _after_a_launch_failure,
    ),
    _fault(
        "launch timeout",
        "the launch timed out and was terminated|cudaerrorlaunchtimeout|cuda_error_launch_timeout",
        "A kernel ran for so long that the display watchdog killed it.",
        lambda evidence: f"{_watchdog(evidence)} Do less work in each call, or use a GPU that drives no display.",
    ),
    _fault(
        "misaligned access",
        "misaligned address|cudaerrormisalignedaddress|cuda_error_misaligned_address",
        "A kernel loaded several values at once from an address that does not allow it, often in a sliced view.",
        f"Pass a copy of the view. {_SANITIZE}",
        CUDA,
    ),
    _fault(
        "illegal instruction",
        "an illegal instruction was encountered|cudaerrorillegalinstruction|cuda_error_illegal_instruction",
        "A kernel used an instruction that this GPU lacks, or the hardware is failing.",
        f"Rebuild your extensions for this GPU. If it comes at random, {_HARDWARE}",
    ),
    _fault(
        "kernel fault",
        "hardware stack error|cudaerrorhardwarestackerror|cuda_error_hardware_stack_error"
        "|operation not supported on global/shared address space|cudaerrorinvalidaddressspace"
        "|cuda_error_invalid_address_space|invalid program counter|cudaerrorinvalidpc|cuda_error_invalid_pc"
        "|tensor memory not completely freed|cudaerrortensormemoryleak|cuda_error_tensor_memory_leak",
        "A kernel overflowed its stack, or misused a pointer or its memory. That is a bug in the kernel.",
        f"Update the library that supplies it. {_SANITIZE}",
        CUDA,
    ),
    _fault(
        "memory hardware error",
        "uncorrectable ecc error encountered|cudaerroreccuncorrectable|cuda_error_ecc_uncorrectable",
        "The GPU's memory returned corrupt data (ECC). This is the hardware, not your code.",
        f"Run `nvidia-smi -q -d ECC`, {_HARDWARE}",
    ),
    _fault(
        "NVLink error",
        "uncorrectable nvlink error|cudaerrornvlinkuncorrectable|cuda_error_nvlink_uncorrectable"
        "|invalid access of peer gpu memory over nvlink|cudaerrorcontained|cuda_error_contained",
        "A transfer between GPUs failed: a bad access to another GPU's memory, or the hardware.",
        f"If no other rank failed first, {_HARDWARE}",
    ),
    _fault(
        "stopped from outside",
        "the client process has been terminated|mps client has been terminated|cudaerrormpsclientterminated"
        "|cuda_error_mps_client_terminated|an async error has occured in external entity|cudaerrorexternaldevice"
        "|cuda_error_external_device",
        "The MPS server ended this process's GPU work, or a device outside CUDA failed.",
        "Read the MPS server's log, or that device's.",
        CUDA,
    ),
    _fault(
        "unknown fault",
        f"cuda error: unknown error|cudaerrorunknown|cuda_error_unknown|{OLD_UNKNOWN_ERROR}",
        "The driver failed and does not say why. That follows a GPU reset, a suspend or a driver update.",
        f"If it comes again, {_HARDWARE}",
        must_not_match=AT_START_UP,
    ),
)
