"""Caches of compiled kernels that cannot be written, loaded or trusted."""

import re

from ..._settings import CACHES
from ..error_evidence import Evidence
from .entry import CUDA, Entry, Kind, Text

#: Parts of a cache's path, or of the path of the code that keeps it. A test holds them in step with the caches.
_FRAGMENTS = """
    .triton triton/runtime/ triton/compiler/ torchinductor _inductor/ precompiled_headers inductor_headers
    torch_extensions cpp_extension.py torch/kernels torch_kernels .cupy kernel_cache jitify_cache cupy/cuda/
    callback_cache cupy_callback computecache .cache/gpuguard
    .cache/numba numba/core/caching numba/cuda/core/caching
    .cache/flashinfer flashinfer/jit/ flashinfer_cubin
    .cache/vllm .config/vllm vllm/compilation/ torch_compile_cache
    .cache/warp warp/build.py warp/context.py warp/_src/ .tilelang tilelang/cache/ tilelang/env.py
"""
_CACHE = "|".join([*map(re.escape, _FRAGMENTS.split()), r"/\.nv\b|\.nb[ic]\b"])


def _remedy(cure: str, otherwise: str) -> Text:
    """Return the advice on a failure that `install()` prevents. A process that repairs every cache gets `otherwise`."""

    def advice(evidence: Evidence) -> str:
        if evidence.settings and evidence.settings.caches == CACHES:
            return f"gpuguard's cache repairs were on, and did not prevent this. So {otherwise}."
        step = 'Pass caches="all"' if evidence.settings else "Call gpuguard.install() before the other imports"
        return f"{step}: {cure}. If that does not help, {otherwise}."

    return advice


_REDIRECT = _remedy(
    "it moves a cache that cannot work",
    "run `gpuguard doctor`, and point that cache's variable at a folder that works before the program starts",
)
_UNWRITABLE = Entry(
    "unwritable cache",
    "permission denied|read-only file system|no space left on device|disk quota exceeded|not a directory",
    "A library could not write or read its cache of compiled kernels.",
    _REDIRECT,
    must_match=_CACHE,
    # The same words are used of a compiler that cannot be run, and of the user's own source file.
    must_not_match=r"/dev/shm|/flashinfer_cubin"
    rf"|[/'](gcc|cc|[gc]\+\+|clang\+*|nvcc|ptxas|ninja)'|^(?!.*({_CACHE})).*\.(cpp|cu|h)'",
    or_raised_in=True,
)
_DAMAGED = Entry(
    "damaged cache entry",
    "invalid elf header|file too short",
    "A compiled file could not be loaded. A killed job or a full disk may have left it truncated.",
    "`gpuguard doctor` names such files, and the command that removes each.",
    must_match=_CACHE,
    or_raised_in=True,
)

ENTRIES = (
    Entry(
        "jitify cache name",
        "jitify_<unknown>",
        "CuPy 13.0.0 puts angle brackets in a cache file's name, and Windows refuses them (WinError 123).",
        _remedy("it gives the file a valid name", "upgrade to CuPy 13.1"),
        must_match="error",
    ),
    Entry(
        "cache race",
        "[winerror 5]|[winerror 183]|[winerror 32]",
        "Two processes filled the same cache at once, and Windows let only one of them finish.",
        _remedy("in CuPy's cache, both processes succeed", "run again, since the entry is there by now"),
        must_match=_CACHE,
        must_not_match=r"\[winerror 5\](?!.* -> )",
        or_raised_in=True,
    ),
    _UNWRITABLE,
    Entry(
        _UNWRITABLE.name,
        _UNWRITABLE.phrases,
        "FlashInfer writes into the installed flashinfer_cubin package, and this user cannot.",
        # Older releases prefer the package to the variable: https://github.com/flashinfer-ai/flashinfer/issues/2976
        _remedy(
            "it gives FlashInfer a writable folder that links to the packaged kernels",
            "make the package's `cubins` folder writable. Or name a copy in FLASHINFER_CUBIN_DIR. Before 0.6.16, "
            "FlashInfer ignores FLASHINFER_CUBIN_DIR. A spawned worker needs gpuguard too, as under `gpuguard run`",
        ),
        must_match="/flashinfer_cubin",
    ),
    # With an arrow in the line, it is a rename that lost a race.
    _UNWRITABLE._replace(phrases="[winerror 5]", must_not_match=" -> "),
    _UNWRITABLE._replace(
        phrases="no locator available",
        cause="numba can write its cache neither beside the source file nor in the home folder.",
        must_match="cannot cache function",
        must_not_match="for file '<",  # No folder helps code that has no source file.
    ),
    Entry(
        "noexec cache",
        "failed to map segment from shared object",
        "A library could not be loaded, usually because its cache is on a file system mounted noexec.",
        _REDIRECT,
        must_not_match=r"-packages/|(?<![/\w.+-])lib[\w.+-]+: failed",
    ),
    Entry(
        "library cannot be mapped",
        "failed to map segment from shared object",
        "An installed library could not be loaded: the limit on virtual memory is too low, or it lies on a file "
        "system mounted noexec.",
        "Raise `ulimit -v`, or the job's limit on virtual memory. `findmnt -T PATH` shows a mount's options.",
        must_match=r"-packages/|(?<![/\w.+-])lib[\w.+-]+: failed",
    ),
    Entry(
        "no temp folder",
        "no usable temporary directory found",
        "No temp folder can be written, and compilers need one.",
        _REDIRECT,
    ),
    Entry(
        "uid without an account",
        "getpwuid(): uid not found|no username set in the environment",
        "This uid has no account, and a library wants the user's name for its cache folder.",
        _remedy("it supplies a name", "give the uid an entry in /etc/passwd, or start the program with LOGNAME set"),
    ),
    _DAMAGED,
    _DAMAGED._replace(phrases="jsondecodeerror", must_match=r"triton/(runtime|compiler)/|_inductor/"),
    _DAMAGED._replace(
        phrases="device kernel image is invalid|cuda driver error: invalid argument",
        cause="The driver refused a compiled kernel or a call. A killed job may have left a cached kernel truncated, "
        "or the driver may be older than the CUDA that built the kernel.",
        advice="`gpuguard doctor` names truncated files, and the command that removes each. If it finds none, update "
        "the driver, and try without expandable segments if you use them.",
        cupy_advice="Update the driver. If that does not help, point CUPY_CACHE_DIR at an empty folder.",
        must_match=f"{CUDA}|{_CACHE}",
    ),
    Entry(
        "non-ASCII temp folder",
        "cannot open source file",
        "NVRTC could not open its own source file. On Windows it cannot read a TEMP whose name is not ASCII.",
        _remedy("it moves TEMP", "point TEMP and TMP at a folder whose path is ASCII"),
        must_match=r'source file "?[a-z]:/[^"]*\.cu\b',
    ),
    Entry(
        "kernel cache unavailable",
        "this disables kernel caching|kernel caching disabled|kernel caching is disabled"
        "|specified kernel cache directory",
        "torch has no folder for the kernels that it compiles on the fly. Results are not affected: each run "
        "only compiles them again.",
        _remedy("it provides one", "point PYTORCH_KERNEL_CACHE_PATH at a folder that exists"),
        kind=Kind.HARMLESS,
    ),
)
