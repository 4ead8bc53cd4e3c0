"""Caches of compiled kernels that cannot be written, loaded or trusted."""

import re

from .entry import CUDA, Entry, Rank

#: Parts of a cache's path, or of the path of the code that keeps it. A test holds them in step with the caches.
_FRAGMENTS = """
    .triton triton/runtime/ triton/compiler/ torchinductor _inductor/ precompiled_headers inductor_headers
    torch_extensions cpp_extension.py torch/kernels torch_kernels .cupy kernel_cache jitify_cache cupy/cuda/
    callback_cache cupy_callback computecache .cache/gpuguard
    .cache/numba numba/core/caching numba/cuda/core/caching
    .cache/flashinfer flashinfer/jit/ .cache/vllm .config/vllm vllm/compilation/ torch_compile_cache
    .cache/warp warp/build.py warp/context.py warp/_src/ .tilelang tilelang/cache/ tilelang/env.py
"""
_CACHE = "|".join([*map(re.escape, _FRAGMENTS.split()), r"/\.nv\b|\.nb[ic]\b"])
_REDIRECT = "Call gpuguard.install() before the other imports, and it moves the cache. `gpuguard doctor` says where."

_UNWRITABLE = Entry(
    "unwritable cache",
    "permission denied|read-only file system|no space left on device|disk quota exceeded|not a directory",
    "A library could not write or read its cache of compiled kernels.",
    _REDIRECT,
    near=_CACHE,
    # A program that it cannot run, or the user's own source.
    unless=rf"/dev/shm|[/'](gcc|cc|[gc]\+\+|clang\+*|nvcc|ptxas|ninja)'|^(?!.*({_CACHE})).*\.(cpp|cu|h)'",
    or_raised_in=True,
)
_DAMAGED = Entry(
    "damaged cache entry",
    "invalid elf header|file too short",
    "A compiled file could not be loaded. A killed job or a full disk may have left it truncated.",
    "`gpuguard doctor` names such files, and the command that removes each.",
    near=_CACHE,
    or_raised_in=True,
)

ENTRIES = (
    Entry(
        "jitify cache name",
        "jitify_<unknown>",
        "CuPy 13.0.0 puts angle brackets in a cache file's name, and Windows refuses them (WinError 123).",
        "Call gpuguard.install() before CuPy compiles anything, or upgrade to CuPy 13.1.",
        near="error",
    ),
    Entry(
        "cache race",
        "[winerror 5]|[winerror 183]|[winerror 32]",
        "Two processes filled the same cache at once, and Windows let only one of them finish.",
        "Run again. For CuPy, gpuguard.install() lets both succeed.",
        near=_CACHE,
        unless=r"\[winerror 5\](?!.* -> )",
        or_raised_in=True,
    ),
    _UNWRITABLE,
    _UNWRITABLE._replace(spellings="[winerror 5]", unless=" -> "),  # a race loses at the rename
    _UNWRITABLE._replace(
        spellings="no locator available",
        cause="numba can write its cache neither beside the source file nor in the home folder.",
        near="cannot cache function",
        unless="for file '<",  # code with no file, which no folder cures
    ),
    Entry(
        "noexec cache",
        "failed to map segment from shared object",
        "A library could not be loaded, usually because its cache is on a file system mounted noexec.",
        _REDIRECT,
        unless=r"-packages/|(?<![/\w.+-])lib[\w.+-]+: failed",
    ),
    Entry(
        "library cannot be mapped",
        "failed to map segment from shared object",
        "An installed library could not be loaded: the limit on virtual memory is too low, or it lies on a file "
        "system mounted noexec.",
        "Raise `ulimit -v`, or the job's limit on virtual memory. `findmnt -T PATH` shows a mount's options.",
        near=r"-packages/|(?<![/\w.+-])lib[\w.+-]+: failed",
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
        "Call gpuguard.install() before the other imports, or set LOGNAME to any name.",
    ),
    _DAMAGED,
    _DAMAGED._replace(spellings="jsondecodeerror", near=r"triton/(runtime|compiler)/|_inductor/"),
    _DAMAGED._replace(
        spellings="device kernel image is invalid|cuda driver error: invalid argument",
        cause="The driver refused a compiled kernel or a call. A killed job may have left a cached kernel truncated, "
        "or the driver may be older than the CUDA that built the kernel.",
        advice="`gpuguard doctor` names truncated files, and the command that removes each. If it finds none, update "
        "the driver, and try without expandable segments if you use them.",
        near=f"{CUDA}|{_CACHE}",
    ),
    Entry(
        "non-ASCII temp folder",
        "cannot open source file",
        "NVRTC could not open its own source file. On Windows it cannot read a TEMP whose name is not ASCII.",
        "gpuguard.install() moves TEMP.",
        near=r'source file "?[a-z]:/[^"]*\.cu\b',
    ),
    Entry(
        "kernel cache unavailable",
        "this disables kernel caching|kernel caching disabled|kernel caching is disabled"
        "|specified kernel cache directory",
        "torch has no folder for the kernels that it compiles on the fly. Results are not affected: each run "
        "only compiles them again.",
        "gpuguard.install() provides one, and so does PYTORCH_KERNEL_CACHE_PATH if it names a folder that exists.",
        rank=Rank.WARNING,
    ),
)
