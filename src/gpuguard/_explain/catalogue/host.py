"""Failures on the host: its memory, its shared memory or its disk is full, or a DataLoader's worker crashes."""

from .entry import Entry, Kind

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
