"""Running out of memory: the GPU's, the host's, or shared memory."""

import re
from typing import NamedTuple

from ..._notes import host
from ..error_evidence import Evidence, plain
from .entry import CUDA, Entry, Rank

_SIZE = r"([\d.]+) (bytes|kib|mib|gib)"
_GIB = {"bytes": 2**-30, "kib": 2**-20, "mib": 2**-10, "gib": 1}
_CONTEXT_GIB = 1.5  # what a process may hold besides torch's allocations


class _Sizes(NamedTuple):
    """In GiB, from torch's message. What it does not say is 0."""

    wanted: float
    total: float
    elsewhere: float  # in use, but not by this process's torch
    idle: float  # reserved, but not allocated

    @classmethod
    def of(cls, evidence: Evidence) -> "_Sizes":
        text = plain(evidence.line + evidence.after[:600]).split(" if reserved")[0]

        def size(*forms: str) -> float:
            found = next(filter(None, (re.search(form.replace("N", _SIZE), text) for form in forms)), None)
            return float(found[1]) * _GIB[found[2]] if found and found[1].count(".") < 2 else 0

        total, free = size("total capaci?ty of N", "N total capacity"), size("N is free", "N free")
        allocated = size("N is allocated by pytorch", "N already allocated")
        idle = size("N is reserved by pytorch") or max(0, size("N reserved in total") - allocated)
        own = size("this process has N") or allocated + idle
        complete = " free" in text and " allocated" in text
        return cls(size("tried to allocate N"), total, (total - free - own) * complete, idle)

    @property
    def too_large(self) -> bool:
        return self.wanted > self.total > 0

    @property
    def shared(self) -> bool:
        return not self.too_large and self.elsewhere > max(_CONTEXT_GIB, self.total / 10)


def _why_full(evidence: Evidence) -> str:
    sizes = _Sizes.of(evidence)
    if sizes.too_large:
        return f"One allocation of {sizes.wanted:,.1f} GiB is larger than the whole GPU."
    if sizes.shared:
        holder = "Another process" + (
            "" if "this process has" in evidence.text else ", or another library in this one,"
        )
        return f"{holder} holds {sizes.elsewhere:.1f} of the GPU's {sizes.total:.1f} GiB, and too little is left."
    return "The GPU has no room for another allocation."


def _make_room(evidence: Evidence) -> str:
    sizes = _Sizes.of(evidence)
    if sizes.too_large:
        return "Check the shapes at that line for a broadcast or a length that you did not intend, or work in chunks."
    if sizes.shared:
        return "Find it in nvidia-smi and end it, or choose another GPU. Each rank needs a GPU of its own."
    advice = "Use a smaller batch, mixed precision or checkpointing."
    if not sizes.total:
        return f"{advice} Look in nvidia-smi for other processes."
    # Windows lacks expandable segments, and on WSL they can fail.
    cannot_expand = evidence.on_windows or evidence.on_wsl or (evidence.in_this_process and host.expandable_segments())
    if sizes.idle > max(sizes.wanted, sizes.total / 20) and not cannot_expand:
        advice = (
            f"{sizes.idle:.1f} GiB is reserved but unallocated, so try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
            f"{'' if evidence.in_this_process else ', except on WSL2'}. Or else: {advice[0].lower()}{advice[1:]}"
        )
    return advice


_SHARED = Entry(
    "shared memory too small",
    "insufficient shared memory|out of shared memory|unable to allocate shared memory(shm)"
    "|call to posix_fallocate failed|failed to extend /dev/shm",
    "/dev/shm is too small or full. NCCL and DataLoader workers pass data through it, and a container gets only "
    "64 MB by default.",
    "See `df -h /dev/shm`. Start Docker with --shm-size=8g or --ipc=host; in Kubernetes, mount an emptyDir with "
    "medium: Memory there. Until then, num_workers=0 and NCCL_SHM_DISABLE=1 avoid it, and are slower.",
    unless="max_locks|postgres|psycopg|triton|hardware limit|too many open files",
    printed=True,
)
_HOST = Entry(
    "host memory exhausted",
    "oom-kill|oom_kill|oomkilled|exceeded job memory limit|defaultcpuallocator: can't allocate memory"
    "|defaultcpuallocator: not enough memory",
    "The job used more of the host's memory (RAM) than it may. The GPU's memory is not the cause.",
    "Ask for more, as with Slurm's --mem, or use fewer DataLoader workers and hold less of the dataset in memory.",
    unless=r"oom.kill(.disable|_adj|_step| 0\b)|oomkilled\W+false",
    printed=True,
)

ENTRIES = (
    Entry(
        "GPU memory exhausted",
        "out of memory|cudaerrormemoryallocation|cuda_error_out_of_memory",
        _why_full,
        _make_room,
        near=f"{CUDA}|(cuda|hip):? out of memory|allocated so far|outofmemoryerror: allocation on device",
        unless="cudagetdevicecount",
    ),
    _HOST,
    _HOST._replace(spellings="out of memory", near=r"tasks? [\d,-]+: out of memory|out of memory: kill"),
    _HOST._replace(
        spellings="is killed by signal: killed",
        cause="A DataLoader worker was killed, which is most often the system's answer when the host's memory (RAM) "
        "runs out.",
        rank=Rank.SYMPTOM,
        printed=False,
    ),
    _SHARED,
    _SHARED._replace(spellings="no space left on device", near="</torch_|/dev/shm|shared memory segment"),
    _SHARED._replace(spellings="is killed by signal: bus error|unable to write to file </torch_"),
    _SHARED._replace(
        spellings="error while creating shared memory segment",
        cause="NCCL could not create a segment in /dev/shm, most often because that is too small or full.",
    ),
)
