"""The sticky errors other than asserts. Their phrases are the runtime's text, the runtime's name and the driver's."""

from ..._cuda import watchdog
from ..error_evidence import Evidence
from .entry import AT_START_UP, CUDA, OLD_UNKNOWN_ERROR, Entry, Text

_SANITIZE = "compute-sanitizer names the kernel."
_HARDWARE = "look for {system_log}, try another GPU, and tell the administrator."


def _fault(name: str, phrases: str, cause: Text, advice: Text, must_match: str = "", must_not_match: str = "") -> Entry:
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
