"""The files that each library writes in its cache. No other file is ever called damaged.

A healthy job needs none of this, which is why it is not in the libraries' own files.
"""

from pathlib import Path

from . import damage, paths
from .cache import Cache
from .damage import Kind, Rule

# An entry of Triton's is a folder that is named after a SHA-256 hash.
# Older releases spell it in hexadecimal or base 64.
TRITON_KEY = "[A-Z2-7]{52}"
ANY_TRITON_KEY = rf"(?:{TRITON_KEY}|[0-9a-f]{{64}}|[\w-]{{43}})"
_GROUP = "__grp__"


def _group_file(file: Path) -> Path:
    """Return the file in which Triton lists all the files of this kernel."""
    return file.with_name(f"{_GROUP}{file.stem.removeprefix(_GROUP)}.json")


def _is_in_a_group(file: Path) -> bool:
    """Return True if the file is part of a finished entry. Triton writes the group file last."""
    return _group_file(file).is_file()


def _with_its_group(file: Path) -> list[Path]:
    """Triton fails on a group that lacks one of its files. Without the group file, it compiles the kernel again."""
    return sorted({file, _group_file(file)})


#: Inductor and vLLM keep Triton's entries inside their own caches too.
_TRITON = (
    Rule(rf"{TRITON_KEY}/[^/]+\.autotune\.json", damage.json_is_whole, damage.TRUNCATED_TUNING),
    Rule(
        rf"{ANY_TRITON_KEY}/[^/]+\.json",
        damage.json_is_whole,
        damage.TRUNCATED_METADATA,
        _is_in_a_group,
        _with_its_group,
    ),
    Rule(
        rf"{ANY_TRITON_KEY}/[^/]+\.cubin", damage.elf_is_whole, damage.TRUNCATED_KERNEL, _is_in_a_group, _with_its_group
    ),
    Rule(
        rf"{ANY_TRITON_KEY}/[^/]+\.ptx", damage.ptx_is_whole, damage.TRUNCATED_KERNEL, _is_in_a_group, _with_its_group
    ),
    Rule(
        rf"({TRITON_KEY}/[^/]+|{ANY_TRITON_KEY}/(__triton_launcher|cuda_utils|hip_utils)[^/]*)\.(so|pyd)",
        damage.library_is_whole,
        damage.BROKEN_LIBRARY,
    ),
)


# A file of Inductor's is named after the hash of its source.
# Its folder has two letters of such a hash, or under AOTInductor all.
INDUCTOR_KEY = "c[a-z2-7]{51}"
_INDUCTOR_FOLDER = f"(?:[a-z2-7]{{2}}|{INDUCTOR_KEY})"
#: vLLM keeps Inductor's entries inside its own cache too.
_INDUCTOR = (
    Rule(rf"{_INDUCTOR_FOLDER}/{INDUCTOR_KEY}(\.\w+)?\.(so|pyd)", damage.library_is_whole, damage.BROKEN_LIBRARY),
    Rule(rf"{_INDUCTOR_FOLDER}/{INDUCTOR_KEY}\.cubin", damage.elf_is_whole, damage.TRUNCATED_KERNEL),
    Rule(
        rf"{_INDUCTOR_FOLDER}/({INDUCTOR_KEY}|[0-9a-f]{{64}})\.best_config",
        damage.json_is_whole,
        damage.TRUNCATED_TUNING,
    ),
    *damage.below(r"triton/(?:\d+/)?", _TRITON),
)


# A Warp module's folder and its files have the same name. The folder lies below one for Warp's version.
_WARP_MODULE = r"(?:[^/]+/)?(wp_[^/]+_[0-9a-f]{7})/\1"
_TILELANG_ENTRY = "(.+/kernels/)?[0-9a-f]{64}"


_TRUNCATED_PICKLE = Kind("truncated kernel", ("eoferror", "unpicklingerror"))


def _pickle_is_whole(file: Path) -> bool:
    """Return True if the file ends with a pickle's STOP opcode. Loading it instead would run its code."""
    return file.read_bytes().endswith(b".")


_LEFTOVER_LOCK = Kind("leftover build lock, unless a build is running")
_NINJA_START = [b"ninja_required_version", b"=", b"1.3", b"cxx", b"="]


def _is_in_a_build_folder(file: Path) -> bool:
    """Return True if the build.ninja beside the file begins as torch's does, and not as CMake's or Meson's."""
    with file.with_name("build.ninja").open("rb") as ninja:
        return ninja.read(64).split()[: len(_NINJA_START)] == _NINJA_START


def _lock_is_harmless(lock: Path) -> bool:
    """Return True if a lock file cannot block the next build.

    Before torch 2.14 the file's existence is the lock, so one that a killed build left makes every later build wait
    for ever. Since then the file stays after every build, and is reported only if that build did not finish.
    """
    libraries = [file for file in lock.parent.iterdir() if file.suffix in (".so", ".pyd")]
    return paths.torch_version() >= (2, 14) and any(map(damage.library_is_whole, libraries))


def _torch_kernel_is_whole(file: Path) -> bool:
    """Return True if a kernel, which is a cubin or PTX, is whole. torch does not check that its write succeeded."""
    return damage.elf_is_whole(file) if file.read_bytes().startswith(b"\x7fELF") else damage.ptx_is_whole(file)


#: By the cache's name.
_LAYOUTS: dict[str, tuple[Rule, ...]] = {
    # CuPy tests its own kernels, and compiles a truncated one again.
    "cupy": (
        Rule(r"jitify_[^/]+_[0-9a-f]{32,}\.json", damage.json_is_whole, damage.TRUNCATED_HEADERS),
        Rule(r"cupy_callback_[0-9a-f]{32,}\.[^/]*so", damage.library_is_whole, damage.BROKEN_LIBRARY),
    ),
    "flashinfer": (
        Rule(r".+/cached_ops/([^/]+)/\1\.so", damage.library_is_whole, damage.BROKEN_LIBRARY),
        Rule(r"cubins/[0-9a-f]{40}/.+\.cubin", damage.elf_is_whole, damage.TRUNCATED_KERNEL),
    ),
    "inductor": _INDUCTOR,
    # An index is named like module.function-12.py311.nbi, and its entries like module.function-12.py311.1.nbc.
    "numba": (Rule(r".+-\w+\.py3\w+\.(nbi|\d+\.nbc)", _pickle_is_whole, _TRUNCATED_PICKLE),),
    "tilelang": (
        Rule(
            rf"{_TILELANG_ENTRY}/(kernel_lib|launcher_lib|executable)\.so",
            damage.library_is_whole,
            damage.BROKEN_LIBRARY,
        ),
        Rule(rf"{_TILELANG_ENTRY}/kernel\.cubin", damage.elf_is_whole, damage.TRUNCATED_KERNEL),
    ),
    # Each extension has a folder of its own name. A rebuild in the same process adds _v1, _v2 and so on to the library.
    "torch_extensions": (
        Rule("[^/]+/lock", _lock_is_harmless, _LEFTOVER_LOCK, _is_in_a_build_folder),
        Rule(
            r"([^/]+?)(_v\d+)?/\1(_v\d+)*\.(so|pyd)",
            damage.library_is_whole,
            damage.BROKEN_LIBRARY,
            _is_in_a_build_folder,
        ),
    ),
    # The name ends with the source's length and hash. A file that is still being written has _tmp_PID after those.
    "torch_kernels": (
        Rule(r"[^/]+_arch[^/]+_nvrtc[\d.]+_(sass|ptx)(_[0-9a-f]+)+", _torch_kernel_is_whole, damage.TRUNCATED_KERNEL),
    ),
    "triton": _TRITON,
    "vllm": damage.below("torch_compile_cache/(?:.+/)?", (*_INDUCTOR, *_TRITON)),
    "warp": (
        Rule(rf"{_WARP_MODULE}\.meta", damage.json_is_whole, damage.TRUNCATED_METADATA),
        Rule(rf"{_WARP_MODULE}\.sm\w+\.cubin", damage.elf_is_whole, damage.TRUNCATED_KERNEL),
    ),
}


def of(cache: Cache) -> tuple[Rule, ...]:
    """Return the rules for all the files that the cache's library writes."""
    return _LAYOUTS.get(cache.name, ())
