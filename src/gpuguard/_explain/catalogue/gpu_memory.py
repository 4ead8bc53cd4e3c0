"""Running out of GPU memory. The numbers in torch's message show which of five things is to blame."""

import re
from typing import NamedTuple

from ..error_evidence import Evidence, normalize
from .entry import CUDA, Entry

_GIB_PER_UNIT = {"bytes": 2**-30, "kib": 2**-20, "mib": 2**-10, "gib": 1, "eb": 1e18 / 2**30}
_SIZE = rf"(\d+(?:\.\d+)?) ?({'|'.join(_GIB_PER_UNIT)})"
#: What a process may hold besides torch's allocations: its context, its kernels and the libraries' workspaces.
_OVERHEAD_GIB = 1.5
_USE_LESS = "use a smaller batch, mixed precision or activation checkpointing."


class _Sizes(NamedTuple):
    """The numbers of torch's message, in GiB. One that it does not give is 0."""

    wanted: float
    total: float
    free: float
    allocated: float
    #: Reserved by torch, but not allocated.
    idle: float
    #: The limit that a memory fraction sets.
    allowed: float
    #: In use, but not by this process's torch.
    elsewhere: float


def _read_sizes(evidence: Evidence) -> _Sizes:
    """Read the wordings of torch 2, of torch 1, and of the cudaMallocAsync backend, in that order."""
    text = normalize(f"{evidence.line} {evidence.after[:600]}").split(" if reserved")[0]

    def size(*wordings: str) -> float:
        matches = (re.search(wording.replace("N", _SIZE), text) for wording in wordings)
        match = next(filter(None, matches), None)
        return float(match[1]) * _GIB_PER_UNIT[match[2]] if match else 0

    wanted = size("tried to allocate (?:more than )?N", "requested : N")
    total = size("total capaci?ty of N", "N total capacity", "device limit : N")
    free = size("N is free", "N free;", r"\(according to cuda\): N")
    allocated = size("N is allocated by pytorch", "N already allocated", "currently allocated : N")
    idle = size("N is reserved by pytorch") or max(0, size("N reserved in total") - allocated)
    allowed = size("N allowed;", r"memory fraction\).{0,40}?: N")
    own = size("this process has N") or allocated + idle
    is_complete = " free" in text and " allocated" in text
    return _Sizes(wanted, total, free, allocated, idle, allowed, total - free - own if is_complete else 0)


def _amount(gib: float) -> str:
    return f"{gib:,.1f} GiB" if gib >= 1 else f"{gib * 1024:.0f} MiB"


def _is_fragmented(sizes: _Sizes) -> bool:
    return sizes.idle > max(sizes.wanted, sizes.total / 20)


def _defragment(evidence: Evidence, sizes: _Sizes) -> str:
    """Return the advice on expandable segments if they could help, and else ""."""
    if not _is_fragmented(sizes):
        return ""
    # Windows lacks expandable segments, and on WSL they can fail.
    if evidence.on_windows or evidence.on_wsl or evidence.expandable_segments:
        return ""
    exception = "" if evidence.process else ", except on WSL2"
    return f"Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True{exception}."


def _diagnose(evidence: Evidence) -> tuple[str, str]:
    """Return the cause and the advice."""
    sizes = _read_sizes(evidence)
    if sizes.wanted > (sizes.total or 2**20):
        return (
            f"One allocation of {_amount(sizes.wanted)} is larger than the whole GPU.",
            "Check the shapes at that line for a broadcast or a length that you did not intend, or work in chunks.",
        )
    if 0 < sizes.allowed < sizes.total and sizes.wanted <= sizes.free:
        return (
            f"A memory fraction limits this process to {_amount(sizes.allowed)}. The GPU itself has "
            f"{_amount(sizes.free)} free, which is enough for this allocation.",
            "Raise or remove the limit. It comes from torch.cuda.set_per_process_memory_fraction, or from "
            f"per_process_memory_fraction in PYTORCH_CUDA_ALLOC_CONF. {_defragment(evidence, sizes)}".strip(),
        )
    if sizes.elsewhere > max(_OVERHEAD_GIB, sizes.total / 10):
        holder = "Another process"
        if "this process has" not in evidence.text:
            holder += ", or another library in this one,"
        return (
            f"{holder} holds {sizes.elsewhere:.1f} of the GPU's {sizes.total:.1f} GiB, and too little is left.",
            "Find it in nvidia-smi. If it is yours, end it, or else choose another GPU. Each rank needs its own GPU.",
        )
    if _is_fragmented(sizes):
        cure = _defragment(evidence, sizes)
        return (
            f"torch's memory is fragmented: {_amount(sizes.idle)} is reserved but unallocated, and no piece of it "
            f"can hold {_amount(sizes.wanted)}.",
            f"{cure} If that is not enough, {_USE_LESS}" if cure else f"To leave more room, {_USE_LESS}",
        )
    if sizes.total and sizes.allocated:
        return (
            f"The job needs more than the GPU has: its tensors take {sizes.allocated:.1f} of {sizes.total:.1f} GiB.",
            f"If it fails in the first steps, {_USE_LESS} If it fails much later, look for tensors that are kept with "
            "their graph, as in `total += loss`, and for an unusually long sample.",
        )
    return "The GPU has no room for another allocation.", f"Look in nvidia-smi for other processes, or {_USE_LESS}"


_LIMITS = r"exceed per_process_memory_fraction|limit set to: "
_EXHAUSTED = Entry(
    "GPU memory exhausted",
    "out of memory|cudaerrormemoryallocation|cuda_error_out_of_memory",
    lambda evidence: _diagnose(evidence)[0],
    lambda evidence: _diagnose(evidence)[1],
    must_match=f"{CUDA}|(cuda|hip):? out of memory|allocated so far|allocation on device",
    must_not_match=f"cudagetdevicecount|{_LIMITS}",
)

ENTRIES = (
    _EXHAUSTED,
    # These are NCCL's words.
    _EXHAUSTED._replace(phrases="failed to cuda calloc|failed to cuda malloc", must_match="", printed=True),
    Entry(
        _EXHAUSTED.name,
        "exceed per_process_memory_fraction",
        "torch refused the allocation, because the process would have more than its memory fraction allows.",
        f"If the fraction in PYTORCH_CUDA_ALLOC_CONF is below 1, raise it. Otherwise, {_USE_LESS}",
    ),
)
