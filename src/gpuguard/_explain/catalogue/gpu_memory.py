"""Running out of GPU memory. The numbers in torch's message show which of five things is to blame."""

import re

from ..error_evidence import Evidence
from .entry import CUDA, Entry

_GIB_PER_UNIT = {"bytes": 2**-30, "kib": 2**-20, "mib": 2**-10, "gib": 1}
_SIZE = rf"(\d+(?:\.\d+)?) ({'|'.join(_GIB_PER_UNIT)})"
#: What a process may hold besides torch's allocations: its context, its kernels and the libraries' workspaces.
_OVERHEAD_GIB = 1.5
_USE_LESS = "use a smaller batch, mixed precision or activation checkpointing."


def _diagnose(evidence: Evidence) -> tuple[str, str]:
    """Return the cause and the advice. A message in other words than those of torch 2 gets the general answer."""

    def gib(wording: str) -> float:
        """Return the size that the message has in place of the N, or 0 if it lacks these words."""
        match = re.search(wording.replace("N", _SIZE), evidence.text)
        return float(match[1]) * _GIB_PER_UNIT[match[2]] if match else 0

    wanted, total, free = gib("tried to allocate N"), gib("total capaci?ty of N"), gib("N is free")
    allocated, idle = gib("N is allocated by pytorch"), gib("N is reserved by pytorch")
    if 0 < total < wanted or "more than 1eb" in evidence.text:
        return (
            "One allocation is larger than the whole GPU.",
            "Check the shapes at that line for a broadcast or a length that you did not intend, or work in chunks.",
        )
    if not (total and "reserved by pytorch" in evidence.text):
        return (
            "The GPU, or this process's share of it, has no room for another allocation.",
            f"Look in nvidia-smi for other processes, or {_USE_LESS}",
        )
    if 0 < gib("N allowed;") < total and wanted <= free:
        return (
            "A memory fraction limits this process. The GPU itself has enough free for this allocation.",
            "Raise or remove the limit. It comes from torch.cuda.set_per_process_memory_fraction, or from "
            "per_process_memory_fraction in PYTORCH_CUDA_ALLOC_CONF.",
        )
    elsewhere = total - free - (gib("this process has N") or allocated + idle)
    if elsewhere > max(_OVERHEAD_GIB, total / 10):
        holder = "Another process" if gib("this process has N") else "Another process, or another library in this one,"
        return (
            f"{holder} holds {elsewhere:.1f} of the GPU's {total:.1f} GiB, and too little is left.",
            "Find it in nvidia-smi. If it is yours, end it, or else choose another GPU. Each rank needs its own GPU.",
        )
    if idle > max(wanted, total / 20):
        return (
            f"torch's memory is fragmented: {idle:.1f} GiB is reserved but unallocated, and no piece is large enough.",
            "First try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, except on WSL2. "
            f"To leave more room, {_USE_LESS}",
        )
    return (
        f"The job needs more than the GPU has: its tensors take {allocated:.1f} of {total:.1f} GiB.",
        f"If it fails in the first steps, {_USE_LESS} If it fails much later, look for tensors that are kept with "
        "their graph, as in `total += loss`, and for an unusually long sample.",
    )


_EXHAUSTED = Entry(
    "GPU memory exhausted",
    "out of memory|cudaerrormemoryallocation|cuda_error_out_of_memory",
    lambda evidence: _diagnose(evidence)[0],
    lambda evidence: _diagnose(evidence)[1],
    cupy_advice="Look in nvidia-smi for other processes. Check the shapes at that line for a broadcast that you did "
    "not intend. Delete the arrays that you no longer need, use a smaller dtype, or work in chunks.",
    must_match=f"{CUDA}|(cuda|hip):? out of memory|allocated so far|allocation on device",
    must_not_match="cudagetdevicecount|limit set to: ",
)

ENTRIES = (
    _EXHAUSTED,
    # These are NCCL's words.
    _EXHAUSTED._replace(phrases="failed to cuda calloc|failed to cuda malloc", must_match="", printed=True),
    Entry(
        _EXHAUSTED.name,
        "out of memory allocating",
        "CuPy's memory pool has a limit, and could not make the allocation within it.",
        "Raise or remove the limit. It comes from CUPY_GPU_MEMORY_LIMIT, or from the pool's set_limit().",
        must_match="limit set to: ",
    ),
)
