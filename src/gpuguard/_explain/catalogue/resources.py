"""The GPU's memory, the host's, its shared memory or its disk is full, or a DataLoader's worker crashes."""

import re

from ..error_evidence import Evidence
from .entry import CUDA, Entry, Kind

_GIB_PER_UNIT = {"bytes": 2**-30, "kib": 2**-20, "mib": 2**-10, "gib": 1}
_SIZE = rf"(\d+(?:\.\d+)?) ({'|'.join(_GIB_PER_UNIT)})"
#: What a process may hold besides torch's allocations: its context, its kernels and the libraries' workspaces.
_OVERHEAD_GIB = 1.5
_USE_LESS = "use a smaller batch, mixed precision or activation checkpointing."


def _diagnose(evidence: Evidence) -> tuple[str, str]:
    """Return the cause and the advice that the numbers in torch 2's message show. Any other gets a general answer."""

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

_SHARED = Entry(
    "shared memory too small",
    "insufficient shared memory|out of shared memory|unable to allocate shared memory(shm)"
    "|call to posix_fallocate failed|failed to extend /dev/shm|error while creating shared memory segment",
    "/dev/shm is probably too small or full. NCCL and worker processes pass data through it, and a container gets "
    "only 64 MB by default.",
    "See `df -h /dev/shm`. Start Docker with --shm-size=8g or --ipc=host. In Kubernetes, mount an emptyDir with "
    "medium: Memory there. Until then, a DataLoader with num_workers=0 does without it, and is slower. So does NCCL "
    "with NCCL_SHM_DISABLE=1.",
    cupy_advice="See `df -h /dev/shm`. Start Docker with --shm-size=8g or --ipc=host.",
    must_not_match="max_locks|postgres|psycopg|triton|hardware limit|too many open files",
    printed=True,
)
_HOST = Entry(
    "host memory exhausted",
    "oom-kill|oom_kill|oomkilled|exceeded job memory limit|defaultcpuallocator: can't allocate memory"
    "|defaultcpuallocator: not enough memory",
    "The job used more of the host's memory (RAM) than it may. The GPU's memory is not the cause.",
    "Ask for more, as with Slurm's --mem, or use fewer worker processes and hold less data in memory.",
    must_not_match=r"oom.kill(.disable|_adj|_step| 0\b)|oomkilled\W+false",
    printed=True,
)
_NOT_WRITTEN = Entry(
    "checkpoint not written",
    "pytorchstreamwriter failed writing file|unexpected pos",
    "A checkpoint could not be written to its end. Usually the disk or your quota is full, or a network file system "
    "has failed. The file that it left cannot be loaded.",
    "Check `df -h` and your quota for that folder, and keep fewer checkpoints. Resume from an earlier one. Save under "
    "another name and then rename, so that a failure cannot destroy the last good checkpoint.",
    must_match=r"pytorchstreamwriter|inline_container|unexpected pos \d+ vs \d",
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
    Entry(
        "worker crashed",
        "segmentation fault encountered in worker|floating-point exception encountered in worker"
        "|is killed by signal: segmentation fault|is killed by signal: floating point exception"
        "|is killed by signal: aborted|is killed by signal: illegal instruction",
        "A DataLoader's worker crashed in native code, such as an image or a video decoder. Usual causes are a corrupt "
        "file, and a library whose threads or open files do not survive a fork, such as OpenCV or HDF5.",
        "Run again with num_workers=0. Set PYTHONFAULTHANDLER=1 too, so that a crash prints its line. If it no longer "
        "crashes, open files inside the worker, or pass multiprocessing_context='spawn'.",
        printed=True,
    ),
    _HOST,
    _HOST._replace(phrases="out of memory", must_match=r"tasks? [\d,-]+: out of memory|out of memory: kill"),
    _HOST._replace(
        phrases="is killed by signal: killed",
        cause="A DataLoader worker was killed, which is most often the system's answer when the host's memory (RAM) "
        "runs out.",
        kind=Kind.SYMPTOM,
    ),
    _SHARED,
    _SHARED._replace(phrases="no space left on device", must_match="</torch_|/dev/shm|shared memory segment"),
    _SHARED._replace(phrases="is killed by signal: bus error|unable to write to file </torch_"),
    _NOT_WRITTEN,
    _NOT_WRITTEN._replace(
        # Newer versions of torch give only the last of these, from the C++ stream that failed.
        phrases="no space left on device|disk quota exceeded|not enough space on the disk|file too large|"
        "iostream error",
        must_match=r"error while serializing|/torch/(serialization\.py|distributed/checkpoint/)",
        or_raised_in=True,
    ),
    Entry(
        "damaged checkpoint",
        "pytorchstreamreader failed reading zip archive",
        "The checkpoint is not whole. A full disk or a killed job cut it off, or it is still being written or copied.",
        "Compare its size with that of an earlier checkpoint, and resume from that one.",
    ),
)
