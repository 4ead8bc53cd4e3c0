"""The files that each library writes in its cache. No other file is ever called damaged.

A cache's variable may name a folder that also holds the user's files, as in `TRITON_CACHE_DIR=$SCRATCH`. So a suffix
proves nothing: `.ptx` is also a format for point clouds. A file is judged only if its library would have written a
file of that name at that place. A healthy job needs none of this, which is why it is not in the libraries' own files.
"""

import re
from pathlib import Path

from .cache import Cache
from .damage import HEADERS, KERNEL, LIBRARY, LOCK, METADATA, TUNING, Rule

# An entry of Triton's is a folder that is named after a SHA-256 hash.
# Older releases spell it in hexadecimal or base 64.
_TRITON_KEY = "[A-Z2-7]{52}"
ANY_TRITON_KEY = rf"(?:{_TRITON_KEY}|[0-9a-f]{{64}}|[\w-]{{43}})"
# A file of Inductor's is named after the hash of its source.
# Its folder has two letters of such a hash, or under AOTInductor all.
INDUCTOR_KEY = "c[a-z2-7]{51}"
_INDUCTOR_FOLDER = f"(?:[a-z2-7]{{2}}|{INDUCTOR_KEY})"
# A Warp module's folder and its files have the same name. The folder lies below one for Warp's version.
_WARP_MODULE = r"(?:[^/]+/)?(wp_[^/]+_[0-9a-f]{7})/\1"
_TILELANG_ENTRY = "(.+/kernels/)?[0-9a-f]{64}"
_NINJA_START = [b"ninja_required_version", b"=", b"1.3", b"cxx", b"="]


def _group_file(file: Path) -> Path:
    """Return the file in which Triton lists all the files of this kernel."""
    return file.with_name(f"__grp__{file.stem.removeprefix('__grp__')}.json")


def _is_in_a_group(file: Path) -> bool:
    """Return True if the file is part of a finished entry. Triton writes the group file last."""
    return _group_file(file).is_file()


def _with_its_group(file: Path) -> list[Path]:
    """Triton fails on a group that lacks one of its files. Without the group file, it compiles the kernel again."""
    return sorted({file, _group_file(file)})


def _is_in_a_build_folder(file: Path) -> bool:
    """Return True if the build.ninja beside the file begins as torch's does, and not as CMake's or Meson's."""
    with file.with_name("build.ninja").open("rb") as ninja:
        return ninja.read(64).split()[: len(_NINJA_START)] == _NINJA_START


def _below(prefix: str, *rules: Rule) -> tuple[Rule, ...]:
    """Return the rules for a cache that another cache keeps in a subfolder. The prefix must have no capturing group."""
    return tuple(rule._replace(pattern=f"{prefix}(?:{rule.pattern})") for rule in rules)


_TRITON = (
    Rule(rf"{_TRITON_KEY}/[^/]+\.autotune\.json", TUNING),
    Rule(rf"{ANY_TRITON_KEY}/[^/]+\.json", METADATA, _is_in_a_group, _with_its_group),
    Rule(rf"{ANY_TRITON_KEY}/[^/]+\.(cubin|ptx)", KERNEL, _is_in_a_group, _with_its_group),
    Rule(rf"({_TRITON_KEY}/[^/]+|{ANY_TRITON_KEY}/(__triton_launcher|cuda_utils|hip_utils)[^/]*)\.(so|pyd)", LIBRARY),
)
_INDUCTOR = (
    Rule(rf"{_INDUCTOR_FOLDER}/{INDUCTOR_KEY}(\.\w+)?\.(so|pyd)", LIBRARY),
    Rule(rf"{_INDUCTOR_FOLDER}/{INDUCTOR_KEY}\.cubin", KERNEL),
    Rule(rf"{_INDUCTOR_FOLDER}/({INDUCTOR_KEY}|[0-9a-f]{{64}})\.best_config", TUNING),
    *_below(r"triton/(?:\d+/)?", *_TRITON),
)
#: By the cache's name.
_LAYOUTS: dict[str, tuple[Rule, ...]] = {
    # CuPy tests its own kernels, and compiles a truncated one again.
    "cupy": (
        Rule(r"jitify_[^/]+_[0-9a-f]{32,}\.json", HEADERS),
        Rule(r"cupy_callback_[0-9a-f]{32,}\.[^/]*so", LIBRARY),
    ),
    "flashinfer": (Rule(r".+/cached_ops/([^/]+)/\1\.so", LIBRARY), Rule(r"cubins/[0-9a-f]{40}/.+\.cubin", KERNEL)),
    "inductor": _INDUCTOR,
    "tilelang": (
        Rule(rf"{_TILELANG_ENTRY}/(kernel_lib|launcher_lib|executable)\.so", LIBRARY),
        Rule(rf"{_TILELANG_ENTRY}/kernel\.cubin", KERNEL),
    ),
    # Each extension has a folder of its own name. A rebuild in the same process adds _v1, _v2 and so on to the library.
    "torch_extensions": (
        Rule("[^/]+/lock", LOCK, _is_in_a_build_folder),
        Rule(r"([^/]+?)(_v\d+)?/\1(_v\d+)*\.(so|pyd)", LIBRARY, _is_in_a_build_folder),
    ),
    # The name ends with the source's length and hash. A file that is still being written has _tmp_PID after those.
    # torch does not check that its write succeeded.
    "torch_kernels": (Rule(r"[^/]+_arch[^/]+_nvrtc[\d.]+_(sass|ptx)(_[0-9a-f]+)+", KERNEL),),
    "triton": _TRITON,
    "vllm": _below("torch_compile_cache/(?:.+/)?", *_INDUCTOR, *_TRITON),
    "warp": (Rule(rf"{_WARP_MODULE}\.meta", METADATA), Rule(rf"{_WARP_MODULE}\.sm\w+\.cubin", KERNEL)),
}


def of(cache: Cache) -> tuple[Rule, ...]:
    """Return the rules for all the files that the cache's library writes."""
    return _LAYOUTS.get(cache.name, ())


def rule_for(cache: Cache, file: Path, folder: str) -> Rule | None:
    """Return the first rule whose pattern matches the path of a file that lies below this folder of the cache."""
    relative = file.relative_to(folder).as_posix()
    return next((rule for rule in of(cache) if re.fullmatch(rule.pattern, relative)), None)
